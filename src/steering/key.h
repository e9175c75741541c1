// The lookup key: a packet's fields packed into words, so that matching is an AND and a compare.
#pragma once

#include <array>
#include <cstdint>

#include "steering/fields.h"

namespace urnic::steering {

/// One bit for each word of a key.
using WordSet = uint32_t;
inline constexpr WordSet kAllWords = (WordSet{1} << kKeyWords) - 1;

struct Key {
  std::array<uint64_t, kKeyWords> words;

  /// Fills in the words in `wanted` and leaves the others as they are.
  void extract(const wire::Packet& packet, WordSet wanted);

  [[nodiscard]] Value get(Field field) const;
  /// ORs `bits`, which fit the field, into it.
  void merge(Field field, Value bits);

  bool operator==(const Key&) const = default;
};

}  // namespace urnic::steering
