// How many bytes of a region, or of all a device's regions, are reached in each way.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "abi/memory_commands.h"

namespace urnic::transport {

using ExtentKind = abi::RegionExtent::Kind;

struct RegionBytes {
  [[nodiscard]] uint64_t copied() const {
    return std::accumulate(copied_because.begin(), copied_because.end(), uint64_t{0});
  }

  RegionBytes& operator+=(const RegionBytes& other) {
    shared += other.shared;
    lost += other.lost;
    for (size_t i = 0; i < abi::kCopyReasons; ++i) copied_because[i] += other.copied_because[i];
    return *this;
  }
  RegionBytes& operator-=(const RegionBytes& other) {
    shared -= other.shared;
    lost -= other.lost;
    for (size_t i = 0; i < abi::kCopyReasons; ++i) copied_because[i] -= other.copied_because[i];
    return *this;
  }
  bool operator==(const RegionBytes&) const = default;

  uint64_t shared = 0;
  uint64_t lost = 0;
  std::array<uint64_t, abi::kCopyReasons> copied_because{};  ///< by abi::CopyReason
};

}  // namespace urnic::transport
