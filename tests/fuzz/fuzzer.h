// What the fuzzers share. Most read their input as a script, which drives sound traffic and then
// damages it. Zeros always mean the plain choice, so they get deep without a corpus.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "wire/address.h"
#include "wire/bytes.h"

namespace urnic::fuzz {

using Data = std::vector<uint8_t>;

/// Read from the front. Past the end it gives zeros.
class Input {
 public:
  explicit Input(wire::Bytes bytes) : rest_(bytes) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  [[nodiscard]] wire::Bytes rest() const { return rest_; }
  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(rest_.data()), rest_.size()};
  }

  /// At most that many.
  wire::Bytes bytes(size_t count) {
    const wire::Bytes taken = rest_.first(std::min(count, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  template <typename Plain>
  Plain take() {
    Plain value{};
    std::ranges::copy(bytes(sizeof(value)), reinterpret_cast<uint8_t*>(&value));
    return value;
  }
  uint8_t byte() { return take<uint8_t>(); }
  bool flag() { return (byte() & 1) != 0; }
  uint32_t below(size_t limit) { return (limit <= 256 ? byte() : take<uint16_t>()) % limit; }
  template <typename Choice>
  Choice pick(std::initializer_list<Choice> choices) {
    return choices.begin()[below(choices.size())];
  }

  /// Overwrites up to three short runs. Half of all inputs leave the target as it is.
  void damage(wire::MutableBytes target) {
    for (int runs = pick({0, 0, 0, 0, 1, 1, 2, 3}); runs != 0 && !target.empty(); --runs) {
      const wire::MutableBytes place = target.subspan(below(target.size()));
      const size_t length = std::min<size_t>(pick({1, 2, 4, 8, 3, 16}), place.size());
      std::ranges::copy(bytes(length), place.begin());
    }
  }
  template <typename Plain>
  void damage_object(Plain& object) {
    damage({reinterpret_cast<uint8_t*>(&object), sizeof(object)});
  }

 private:
  wire::Bytes rest_;
};

/// Ends the run as a crash does, unless the promise holds.
void require(bool holds, std::string_view promise);

inline wire::IpAddress address(std::string_view text) {
  return wire::IpAddress::parse(text).value();
}

/// Damages a frame, and may change its length. Most times it then mends the lengths and checksums.
void mangle(Input& input, Data& frame);
/// Sets the lengths and checksums of the outer headers.
void mend(Data& frame);
/// An ibv_flow_attr with its specs.
Data make_flow_attr(Input& input, uint32_t counters);

void fuzz_control(Input input);
void fuzz_frames(Input input);
void fuzz_mads(Input input);
void fuzz_queues(Input input);
void fuzz_rules(Input input);

}  // namespace urnic::fuzz
