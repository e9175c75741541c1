// The memory of one context's shadows, which the daemon maps too.
#pragma once

#include <memory_resource>
#include <unordered_map>
#include <vector>

#include "abi/shadow.h"
#include "provider/daemon/connection.h"

namespace urnic::provider::check {

struct Shadow {
  [[nodiscard]] uint8_t* bytes() const { return reinterpret_cast<uint8_t*>(header + 1); }

  abi::ShadowHeader* header = nullptr;  ///< null for no shadow
  abi::ShadowPosition position = 0;
  uint32_t units = 0;
};

class ShadowPool {
 public:
  ShadowPool(Connection& connection, std::pmr::memory_resource* heap)
      : connection_(connection), free_(heap) {}
  ShadowPool(const ShadowPool&) = delete;
  ShadowPool& operator=(const ShadowPool&) = delete;
  ~ShadowPool();

  /// The header is zeroed. If there is no memory, it says so once and gives no shadow.
  Shadow take(uint32_t length);
  /// The daemon must have finished with the shadow.
  void give_back(const Shadow& shadow);

 private:
  struct Segment {
    abi::ShadowHeader* start = nullptr;
    uint32_t used_units = 0;
  };

  abi::ShadowPosition extend(uint32_t units);
  bool add_segment(uint32_t index);

  Connection& connection_;
  std::array<Segment, abi::kShadowSegments> segments_;
  std::pmr::unordered_map<uint32_t, std::pmr::vector<abi::ShadowPosition>> free_;  ///< by units
  bool has_failed_ = false;
};

}  // namespace urnic::provider::check
