// Hands out the 24-bit numbers by which packets name objects, and finds the objects by them.
#pragma once

#include <cstdint>

#include "transport/slot_table.h"
#include "wire/psn.h"

namespace urnic::transport {

template <typename Object>
class NumberTable : public SlotTable<Object> {
 public:
  /// Lower numbers are kept for the management QPs.
  static constexpr uint32_t kLowest = 0x11;

  explicit NumberTable(uint32_t first) : next_(first) {}

  /// A number is not used again until the count has gone all the way round, so late packets find
  /// nothing.
  uint32_t add(Object& object) {
    for (;; ++next_) {
      if (next_ < kLowest || next_ >= wire::kMask24) next_ = kLowest;
      if (this->try_add(next_, object)) return next_++;
    }
  }

 private:
  uint32_t next_;
};

}  // namespace urnic::transport
