// Finds what in a modelled fabric may have kept two NICs from hearing each other.
#pragma once

#include <string>

#include "fabric/routes.h"
#include "fabric/status.h"

namespace urnic::ctrl {

class FabricTrouble {
 public:
  /// The layout must outlive it.
  FabricTrouble(const fabric::Layout& layout, fabric::Status status);

  /// A clause about the paths between two devices. Empty if nothing is amiss there, or if either
  /// is not on the fabric.
  [[nodiscard]] std::string between(const std::string& one, const std::string& other) const;

 private:
  [[nodiscard]] std::string list_what_is_down() const;
  [[nodiscard]] std::string worst_drops(std::span<const fabric::PortId> ports) const;

  const fabric::Layout& layout_;
  fabric::Status status_;
  fabric::Routes routes_{layout_};
};

}  // namespace urnic::ctrl
