// Memory that belongs to the device: a memfd that the daemon keeps, and that programs map to copy
// to and from it. So it can be imported, and outlives the program that allocated it.
#pragma once

#include <memory>

#include "ctrl/adapter.h"
#include "transport/memory/extent_map.h"

namespace urnic::ctrl {

/// All throw abi::Error.
class DeviceMemory {
 public:
  DeviceMemory(Adapter& adapter, uint64_t length);

  [[nodiscard]] std::span<uint8_t> bytes() const { return mapping_->bytes(); }
  [[nodiscard]] abi::Fd copy_of_file() const;
  /// The one extent of a region of those bytes, whose address is their offset.
  [[nodiscard]] transport::ExtentMap::Entry extent(uint64_t offset, uint64_t length) const;

 private:
  /// However small it is, it takes a mapping, as a segment of queue memory does.
  Adapter::Lease mapping_lease_;
  abi::Fd file_;
  std::shared_ptr<abi::Mapping> mapping_;
};

}  // namespace urnic::ctrl
