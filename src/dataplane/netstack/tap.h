// A kernel interface that stands in for a port which the kernel cannot see. It has the device's MAC
// and gets whatever is not RoCE, so that programs' TCP connections use the same addresses.
#pragma once

#include <optional>
#include <vector>

#include "abi/fd.h"
#include "config/settings.h"
#include "wire/packet.h"

namespace urnic::dataplane {

class Tap {
 public:
  /// Makes the interface, which goes when this does. Throws abi::Error.
  explicit Tap(const config::DeviceSettings& settings);

  [[nodiscard]] int fd() const { return file_.get(); }
  /// Whether someone has deleted the interface, after which the descriptor is always ready.
  [[nodiscard]] bool is_gone() const { return is_gone_; }

  /// Gives the kernel a frame, without its VLAN tag. False if the kernel refuses it.
  bool write(const wire::Headers& headers) const;
  /// The kernel's next frame, if it has one. It is valid until the next call.
  std::optional<wire::Bytes> read();

 private:
  abi::Fd file_;
  std::vector<uint8_t> frame_;
  bool is_gone_ = false;
};

}  // namespace urnic::dataplane
