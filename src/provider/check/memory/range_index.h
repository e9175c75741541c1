// Finds, among ranges that may overlap or be equal, those that overlap another range.
#pragma once

#include <bit>
#include <boost/intrusive/set.hpp>

#include "provider/bare/range.h"

namespace urnic::provider::check {

/// The base of what an index holds. It leaves its index when it is destroyed.
struct IndexedRange
    : boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
  explicit IndexedRange(Range range) : bytes(range) {}

  Range bytes;  ///< not empty, and fixed while it is in an index
};

/// The ranges are ordered by size class and then by start. A range that reaches an address starts
/// no further before it than its class allows, so a search passes few that do not overlap.
template <typename Element>
class RangeIndex {
 public:
  /// The element leaves the index that it was in.
  void add(Element& element) {
    element.IndexedRange::unlink();
    ranges_.insert(element);
    classes_ |= uint64_t{1} << class_of(element.bytes);
  }

  /// Some element that overlaps `bytes` and for which `is_wanted` holds, or null. `is_wanted` must
  /// leave the index as it is.
  template <typename Predicate>
  Element* find_if(Range bytes, const Predicate& is_wanted) {
    for (uint64_t left = bytes.is_empty() ? 0 : classes_; left != 0; left &= left - 1) {
      const unsigned size_class = std::countr_zero(left);
      const uint64_t longest = uint64_t{1} << size_class;
      const auto after = ranges_.lower_bound(Key(size_class, bytes.end));
      typename Ranges::reverse_iterator next(after);
      const auto is_in_class = [&](auto position, auto end) {
        return position != end && class_of(position->bytes) == size_class;
      };
      if (!is_in_class(after, ranges_.end()) && !is_in_class(next, ranges_.rend()))
        classes_ &= ~longest;
      for (; is_in_class(next, ranges_.rend()); ++next) {
        if (bytes.start >= longest && next->bytes.start <= bytes.start - longest) break;
        auto& element = static_cast<Element&>(*next);
        if (element.bytes.end > bytes.start && is_wanted(element)) return &element;
      }
    }
    return nullptr;
  }

  Element* find(Range bytes) {
    return find_if(bytes, [](const Element& /*any*/) { return true; });
  }

  template <typename Visit>
  void for_each(Range bytes, const Visit& visit) {
    find_if(bytes, [&](Element& element) { return visit(element), false; });
  }

 private:
  using Key = std::pair<unsigned, uint64_t>;
  struct KeyOf {
    using type = Key;
    Key operator()(const IndexedRange& range) const {
      return {class_of(range.bytes), range.bytes.start};
    }
  };

  /// No range of class N is longer than 2^N. None is longer than 2^63, as no address space is.
  static unsigned class_of(Range bytes) { return std::bit_width(bytes.length() - 1); }

  using Ranges = boost::intrusive::multiset<IndexedRange, boost::intrusive::key_of_value<KeyOf>,
                                            boost::intrusive::constant_time_size<false>>;

  Ranges ranges_;
  uint64_t classes_ = 0;  ///< a bit for each class that may have elements
};

}  // namespace urnic::provider::check
