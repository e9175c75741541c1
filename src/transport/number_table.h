// Hands out the 24-bit numbers by which packets name objects, and finds the objects by them.
#pragma once

#include <bit>
#include <cstdint>

#include "transport/slot_table.h"
#include "wire/psn.h"

namespace urnic::transport {

/// A number's top bits are the index of the engine that it was made for, so that a port can steer a
/// packet to that engine without a table. This is how many bits lie below them.
constexpr unsigned serial_bits_for(unsigned engines) { return 24 - std::bit_width(engines - 1); }

template <typename Object>
class NumberTable : public SlotTable<Object> {
 public:
  /// Lower numbers are kept for the management QPs.
  static constexpr uint32_t kLowest = 0x11;

  NumberTable(uint32_t first, unsigned engines)
      : serial_bits_(serial_bits_for(engines)), next_(first % (1U << serial_bits_)) {}

  /// A number is not used again until the count has gone all the way round, so late packets find
  /// nothing.
  uint32_t add(Object& object, uint8_t owner) {
    for (;;) {
      // The highest number stands for multicast.
      if (next_ < kLowest || next_ >= (1U << serial_bits_) - 1) next_ = kLowest;
      const uint32_t number = uint32_t{owner} << serial_bits_ | next_++;
      if (this->try_add(number, object, owner)) return number;
    }
  }

 private:
  unsigned serial_bits_;
  uint32_t next_;
};

}  // namespace urnic::transport
