#include "provider/check/memory/range_index.h"

#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <random>
#include <set>

namespace urnic::provider::check {
namespace {

/// Draws ranges of many size classes around one address, so that they often overlap or touch.
class RandomRanges {
 public:
  RandomRanges(uint64_t seed, uint64_t base) : random_(seed), base_(base) {}

  uint64_t below(uint64_t limit) { return random_() % limit; }

  Range next() {
    const uint64_t start = base_ + below(uint64_t{1} << below(10));
    // Lengths around a power of two are at the edges of the classes.
    const uint64_t power = uint64_t{1} << (below(16) == 0 ? below(63) : below(8));
    const uint64_t length = std::max<uint64_t>(1, power + below(3) - 1);
    return {start, start + std::min(length, ~start)};
  }

 private:
  std::mt19937_64 random_;
  uint64_t base_;
};

/// Two indexes, and a plain list of what each should hold.
class RangeIndexTest : public testing::TestWithParam<uint64_t> {
 protected:
  using Found = std::multiset<const IndexedRange*>;
  struct Slot {
    std::optional<IndexedRange> element;
    size_t index = 0;
  };

  /// Adds, destroys or moves an element. Half of the time the indexes drain, so that classes empty.
  void change_one(RandomRanges& random, bool is_draining) {
    Slot& slot = slots_[random.below(slots_.size())];
    if (is_draining) return slot.element.reset();
    if (!slot.element || random.below(2) == 0) slot.element.emplace(random.next());
    slot.index = random.below(indexes_.size());
    indexes_[slot.index].add(*slot.element);
  }

  [[nodiscard]] Found search_linearly(size_t index, Range bytes) const {
    Found found;
    for (const Slot& slot : slots_) {
      if (slot.element && slot.index == index && slot.element->bytes.overlaps(bytes))
        found.insert(&*slot.element);
    }
    return found;
  }

  std::array<RangeIndex<IndexedRange>, 2> indexes_;
  std::array<Slot, 32> slots_;
};

TEST_P(RangeIndexTest, FindsWhatALinearSearchFinds) {
  constexpr int kSteps = 10'000;
  constexpr int kStepsOfPhase = 100;
  RandomRanges random(GetParam(), GetParam());
  for (int step = 0; step < kSteps; ++step) {
    change_one(random, step / kStepsOfPhase % 2 != 0);
    const size_t number = random.below(indexes_.size());
    RangeIndex<IndexedRange>& index = indexes_[number];
    Range bytes = random.next();
    if (random.below(32) == 0) bytes.end = bytes.start;
    const Found expected = search_linearly(number, bytes);

    Found visited;
    index.for_each(bytes, [&](const IndexedRange& element) { visited.insert(&element); });
    ASSERT_EQ(visited, expected) << "step " << step;
    const IndexedRange* any = index.find(bytes);
    ASSERT_TRUE(expected.empty() ? any == nullptr : expected.contains(any)) << "step " << step;
    for (const IndexedRange* wanted : expected) {
      ASSERT_EQ(index.find_if(bytes, [&](const IndexedRange& other) { return &other == wanted; }),
                wanted);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(AroundAnAddress, RangeIndexTest,
                         testing::Values(0, 0x7f12'3456'7000, UINT64_MAX - 1024));

}  // namespace
}  // namespace urnic::provider::check
