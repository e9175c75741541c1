// Tuple-space search. Matches with the same mask form a tuple, and within a tuple matching is an
// exact lookup of the masked key. So a lookup costs one hash for each distinct mask, however many
// matches there are, and adding or removing a match touches one bucket.
//
// All tuples share one hash table. Most probes miss, so each run of buckets has a summary, a
// 32-bit Bloom filter of the hashes in it; these are dense enough to stay in cache. Tuples are
// probed eight at a time in vector lanes, with no branch, because which of them will hit cannot be
// predicted.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "steering/rule.h"

namespace urnic::steering {

class Classifier {
  static constexpr size_t kCacheLineBytes = 64;
  static constexpr size_t kLanes = 8;
  using Lanes = std::array<uint32_t, kLanes>;

 public:
  static constexpr size_t kMaxMasks = 4096;

  /// The base of what is classified. The caller owns it and keeps it in place while it is inserted.
  /// It fills one cache line; a burst prefetches the line after it too, for the derived class.
  class alignas(kCacheLineBytes) Node {
    friend Classifier;
    static constexpr size_t kInlineWords = 4;

    Node* next_ = nullptr;
    uint32_t hash_ = 0;
    uint32_t tuple_ = 0;
    std::array<uint64_t, kInlineWords> first_words_{};  // the value's first masked words
    std::unique_ptr<Key> long_value_;                   // all of it, if it has more than those
  };

  /// One packet's search. It goes in steps so that a burst's cache misses can overlap. The
  /// classifier must not change between the steps.
  struct Lookup {
    Key key;
    Lanes hashes;
    size_t group;
    unsigned lanes;  // the group's tuples that may have a match; 0 when the search is over
  };

  Classifier();

  /// Several nodes may have the same match. Throws ENOSPC if this would be one mask too many.
  void insert(Node& node, const Match& match);
  void erase(Node& node);

  [[nodiscard]] bool empty() const { return size_ == 0; }

  /// Calls `visit(Node&)` for each node whose match is `match`.
  template <typename Visit>
  void for_each_equal(const Match& match, Visit visit) const {
    if (const size_t tuple = find_tuple(match.mask()); tuple != tuples_.size()) {
      search_bucket(tuple, hash_of(tuple, match.value()), match.value(), visit);
    }
  }

  void start(Lookup& lookup, const wire::Packet& packet) const {
    extract(lookup, packet);
    probe_from(0, lookup);
  }
  /// Starts a lookup for each packet, a step at a time, and fetches what `finish` will read.
  void start(std::span<Lookup> lookups, std::span<const wire::Packet> packets) const;

  /// Calls `visit(Node&)` for each node that matches the packet, in no particular order.
  template <typename Visit>
  [[gnu::always_inline]] void finish(Lookup& lookup, Visit visit) const {
    while (lookup.lanes != 0) {
      const unsigned lane = std::countr_zero(lookup.lanes);
      search_bucket(lookup.group * kLanes + lane, lookup.hashes[lane], lookup.key, visit);
      lookup.lanes &= lookup.lanes - 1;
      if (lookup.lanes == 0) probe_from(lookup.group + 1, lookup);
    }
  }

 private:
  struct Tuple {
    // The mask's first words that are not zero, and where they are in a key.
    std::array<uint64_t, Node::kInlineWords> first_masks{};
    std::array<uint8_t, Node::kInlineWords> first_places{};
    bool is_long = false;
    size_t nodes = 0;  ///< 0 in a free slot
    Key mask{};
  };

  /// One 32-bit half of a word of the masks of a group's tuples.
  struct alignas(sizeof(Lanes)) Column {
    Lanes masks;
    Lanes multipliers;
    size_t offset;  ///< in bytes from the start of a key
  };

  /// kLanes neighbouring tuples, transposed.
  struct Group {
    Lanes seeds{};
    std::vector<Column> columns;
    unsigned live_lanes = 0;
  };

  /// Hashes each key for each of the group's tuples, and notes the lanes that may have a match.
  void probe(size_t group, std::span<Lookup> lookups) const;
  [[nodiscard]] uint32_t hash_of(size_t tuple, const Key& key) const;
  [[nodiscard]] size_t bucket_of(uint32_t hash) const { return hash >> bucket_shift_; }

  void extract(Lookup& lookup, const wire::Packet& packet) const {
    lookup.key.words[0] = 0;  // what a tuple's unused terms read
    lookup.key.extract(packet, used_words_);
  }
  void prefetch(std::span<const Lookup> lookups) const;

  /// Moves on to the next group that may have a match.
  void probe_from(size_t group, Lookup& lookup) const {
    lookup.lanes = 0;
    for (; group < groups_.size() && lookup.lanes == 0; ++group) probe(group, {&lookup, 1});
  }

  static bool matches(const Tuple& tuple, const Node& node, const Key& key) {
    uint64_t difference = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < Node::kInlineWords; ++i) {
      difference |=
          (key.words[tuple.first_places[i]] & tuple.first_masks[i]) ^ node.first_words_[i];
    }
    return difference == 0 && (!tuple.is_long || matches_long(tuple, node, key));
  }
  static bool matches_long(const Tuple& tuple, const Node& node, const Key& key);

  template <typename Visit>
  void search_bucket(size_t tuple, uint32_t hash, const Key& key, Visit& visit) const {
    for (Node* node = buckets_[bucket_of(hash)]; node != nullptr; node = node->next_) {
      if (node->hash_ == hash && node->tuple_ == tuple && matches(tuples_[tuple], *node, key)) {
        visit(*node);
      }
    }
  }

  /// `tuples_.size()` if there is none.
  [[nodiscard]] size_t find_tuple(const Key& mask) const;
  size_t add_tuple(const Key& mask);
  void rebuild_group(size_t index);
  void link(Node& node);
  void resize(unsigned bucket_bits);

  std::vector<Tuple> tuples_;
  std::vector<Group> groups_;
  std::vector<uint32_t> summaries_;
  std::vector<Node*> buckets_;
  std::array<uint32_t, sizeof(Key) / sizeof(uint32_t)> multipliers_{};
  unsigned bucket_shift_ = 0;
  WordSet used_words_ = 0;
  size_t size_ = 0;
};

}  // namespace urnic::steering
