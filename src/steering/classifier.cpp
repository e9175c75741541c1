#include "steering/classifier.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace urnic::steering {
namespace {

constexpr unsigned kInitialBucketBits = 13;
constexpr unsigned kHashBits = 32;
constexpr size_t kBucketsPerNode = 4;
constexpr unsigned kSummaryShift = 3;  // a summary covers eight buckets
constexpr uint32_t kGoldenRatio = 0x9e3779b1;

using Vector [[gnu::vector_size(32)]] = uint32_t;

/// Hashes are keyed at random, so that rules share a bucket only by chance.
uint32_t random_word() {
  thread_local std::mt19937 generator{std::random_device()()};
  return generator();
}

uint32_t half_word(const Key& key, size_t offset) {
  uint32_t half = 0;
  std::memcpy(&half, wire::bytes_of(key).data() + offset, sizeof(half));
  return half;
}

/// The bits that a hash sets in its summary, for one hash or a vector of them.
template <typename Hash>
[[gnu::always_inline]] inline void summary_bits(const Hash& hash, Hash& bits) {
  const Hash one = Hash{} + 1;
  bits = one << (hash & 31) | one << (hash >> 5 & 31) | one << (hash >> 10 & 31);
}

template <typename Group>
[[gnu::always_inline]] inline void hash_lanes(const Group& group, const Key& key, Vector& hashes) {
  std::memcpy(&hashes, group.seeds.data(), sizeof(hashes));
  for (const auto& column : group.columns) {
    Vector masks;
    Vector multipliers;
    std::memcpy(&masks, column.masks.data(), sizeof(masks));
    std::memcpy(&multipliers, column.multipliers.data(), sizeof(multipliers));
    const Vector product = (masks & half_word(key, column.offset)) * multipliers;
    hashes += product ^ product >> 15;  // a product's low bits know nothing of the high ones
  }
  hashes *= kGoldenRatio;
}

/// Sets each lane of `hits` to all ones if its summary admits its hash, and to zero if not.
template <typename Group>
[[gnu::always_inline]] inline void probe_lanes(const Group& group, Classifier::Lookup& lookup,
                                               const uint32_t* summaries, unsigned shift,
                                               Vector& hits) {
  Vector hashes;
  hash_lanes(group, lookup.key, hashes);
  std::memcpy(lookup.hashes.data(), &hashes, sizeof(hashes));
  Vector bits;
  summary_bits(hashes, bits);
  // Plain loads, because microcode makes a gather several times slower on many processors.
  const Vector at = hashes >> shift;
  const Vector found = {summaries[at[0]], summaries[at[1]], summaries[at[2]], summaries[at[3]],
                        summaries[at[4]], summaries[at[5]], summaries[at[6]], summaries[at[7]]};
  hits = reinterpret_cast<Vector>((found & bits) == bits);
}

#if defined(__x86_64__)
const bool kHasAvx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));

template <typename Group>
[[gnu::target("avx2")]] void probe_avx2(const Group& group, std::span<Classifier::Lookup> lookups,
                                        const uint32_t* summaries, unsigned shift) {
  for (Classifier::Lookup& lookup : lookups) {
    Vector hits;
    probe_lanes(group, lookup, summaries, shift, hits);
    lookup.lanes = _mm256_movemask_ps(reinterpret_cast<__m256>(hits)) & group.live_lanes;
  }
}
#endif

template <typename Group>
[[gnu::noinline]] void probe_portable(const Group& group, std::span<Classifier::Lookup> lookups,
                                      const uint32_t* summaries, unsigned shift) {
  for (Classifier::Lookup& lookup : lookups) {
    Vector hits;
    probe_lanes(group, lookup, summaries, shift, hits);
    unsigned lanes = 0;
    for (size_t lane = 0; lane < group.seeds.size(); ++lane) lanes |= hits[lane] & 1U << lane;
    lookup.lanes = lanes & group.live_lanes;
  }
}

}  // namespace

Classifier::Classifier() {
  for (uint32_t& multiplier : multipliers_) multiplier = random_word() | 1;
  resize(kInitialBucketBits);
}

void Classifier::insert(Node& node, const Match& match) {
  if (kBucketsPerNode * size_ >= buckets_.size()) resize(kHashBits - bucket_shift_ + 1);
  node.tuple_ = find_tuple(match.mask());
  if (node.tuple_ == tuples_.size()) node.tuple_ = add_tuple(match.mask());
  Tuple& tuple = tuples_[node.tuple_];
  if (tuple.nodes++ == 0) rebuild_group(node.tuple_ / kLanes);

  const Key& value = match.value();
  for (size_t i = 0; i < Node::kInlineWords; ++i) {
    node.first_words_[i] = value.words[tuple.first_places[i]] & tuple.first_masks[i];
  }
  if (tuple.is_long) node.long_value_ = std::make_unique<Key>(value);
  node.hash_ = hash_of(node.tuple_, value);
  link(node);
  ++size_;
}

void Classifier::erase(Node& node) {
  const size_t summary = bucket_of(node.hash_) >> kSummaryShift;
  summaries_[summary] = 0;
  for (size_t bucket = summary << kSummaryShift; bucket >> kSummaryShift == summary; ++bucket) {
    for (Node* chain = std::exchange(buckets_[bucket], nullptr); chain != nullptr;) {
      Node* other = std::exchange(chain, chain->next_);
      if (other != &node) link(*other);
    }
  }
  --size_;
  // Shrinking waits until few nodes are left, so that a table near one size is not rebuilt often.
  if (bucket_shift_ < kHashBits - kInitialBucketBits &&
      size_ * kBucketsPerNode * 16 < buckets_.size()) {
    resize(kHashBits - bucket_shift_ - 1);
  }
  if (--tuples_[node.tuple_].nodes != 0) return;
  rebuild_group(node.tuple_ / kLanes);
  while (!groups_.empty() && groups_.back().live_lanes == 0) groups_.pop_back();
  tuples_.resize(groups_.size() * kLanes);
}

// Insertion always hashes with the portable code, so any test of a lookup compares the two.
uint32_t Classifier::hash_of(size_t tuple, const Key& key) const {
  Vector hashes;
  hash_lanes(groups_[tuple / kLanes], key, hashes);
  return hashes[tuple % kLanes];
}

void Classifier::probe(size_t group, std::span<Lookup> lookups) const {
  const unsigned shift = bucket_shift_ + kSummaryShift;
  for (Lookup& lookup : lookups) lookup.group = group;
#if defined(__x86_64__)
  if (kHasAvx2) return probe_avx2(groups_[group], lookups, summaries_.data(), shift);
#endif
  probe_portable(groups_[group], lookups, summaries_.data(), shift);
}

void Classifier::start(std::span<Lookup> lookups, std::span<const wire::Packet> packets) const {
  for (size_t i = 0; i < lookups.size(); ++i) extract(lookups[i], packets[i]);
  if (groups_.size() == 1) {
    probe(0, lookups);
  } else {
    for (Lookup& lookup : lookups) probe_from(0, lookup);
  }
  prefetch(lookups);
}

void Classifier::prefetch(std::span<const Lookup> lookups) const {
  constexpr size_t kNodesThatStayCached = 256;
  if (size_ <= kNodesThatStayCached) return;
  // A lookup with no candidate fetches the last lane's bucket, which costs less than a branch.
  const auto first_bucket = [&](const Lookup& lookup) {
    const unsigned lane = std::countr_zero(lookup.lanes | 1U << (kLanes - 1));
    return &buckets_[bucket_of(lookup.hashes[lane])];
  };
  const auto fetch = [](const Node* node) {
    __builtin_prefetch(node);
    __builtin_prefetch(node + 1);
  };
  static const std::array<Node, 2> kStandIn{};
  const auto or_stand_in = [](const Node* node) {
    return node != nullptr ? node : kStandIn.data();
  };
  for (const Lookup& lookup : lookups) __builtin_prefetch(first_bucket(lookup));
  for (const Lookup& lookup : lookups) fetch(or_stand_in(*first_bucket(lookup)));
  for (const Lookup& lookup : lookups)
    fetch(or_stand_in(or_stand_in(*first_bucket(lookup))->next_));
}

bool Classifier::matches_long(const Tuple& tuple, const Node& node, const Key& key) {
  for (size_t word = 0; word < kKeyWords; ++word) {
    const uint64_t mask = tuple.mask.words[word];
    if (mask != 0 && (key.words[word] & mask) != node.long_value_->words[word]) return false;
  }
  return true;
}

size_t Classifier::find_tuple(const Key& mask) const {
  const auto found = std::ranges::find_if(
      tuples_, [&](const Tuple& tuple) { return tuple.nodes != 0 && tuple.mask == mask; });
  return found - tuples_.begin();
}

size_t Classifier::add_tuple(const Key& mask) {
  const size_t index = std::ranges::find(tuples_, size_t{0}, &Tuple::nodes) - tuples_.begin();
  if (index == kMaxMasks) {
    throw RuleError(ENOSPC, fmt::format("the flow table already has its limit of {} distinct "
                                        "masks; remove rules or reuse a mask",
                                        kMaxMasks));
  }
  if (index == tuples_.size()) {
    tuples_.resize(index + kLanes);
    std::ranges::generate(groups_.emplace_back().seeds, random_word);
  }
  Tuple& tuple = tuples_[index] = {.mask = mask};
  size_t count = 0;
  for (unsigned word = 0; word < kKeyWords; ++word) {
    if (mask.words[word] == 0) continue;
    tuple.is_long = count == Node::kInlineWords;
    if (tuple.is_long) break;
    tuple.first_masks[count] = mask.words[word];
    tuple.first_places[count++] = word;
  }
  return index;
}

void Classifier::rebuild_group(size_t index) {
  Group& group = groups_[index];
  group.columns.clear();
  group.live_lanes = 0;
  for (size_t offset = 0; offset < sizeof(Key); offset += sizeof(uint32_t)) {
    Column column{.offset = offset};
    column.multipliers.fill(multipliers_[offset / sizeof(uint32_t)]);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const Tuple& tuple = tuples_[index * kLanes + lane];
      if (tuple.nodes == 0) continue;
      column.masks[lane] = half_word(tuple.mask, offset);
      group.live_lanes |= 1U << lane;
    }
    if (column.masks != Lanes{}) group.columns.push_back(column);
  }
  used_words_ = 0;
  for (const Group& each : groups_) {
    for (const Column& column : each.columns) {
      used_words_ |= WordSet{1} << column.offset / sizeof(uint64_t);
    }
  }
}

void Classifier::link(Node& node) {
  const size_t bucket = bucket_of(node.hash_);
  node.next_ = std::exchange(buckets_[bucket], &node);
  uint32_t bits = 0;
  summary_bits(node.hash_, bits);
  summaries_[bucket >> kSummaryShift] |= bits;
}

void Classifier::resize(unsigned bucket_bits) {
  std::vector<Node*> chains(size_t{1} << bucket_bits);
  summaries_ = std::vector<uint32_t>(chains.size() >> kSummaryShift);
  buckets_.swap(chains);
  bucket_shift_ = kHashBits - bucket_bits;
  for (Node* chain : chains) {
    while (chain != nullptr) link(*std::exchange(chain, chain->next_));
  }
}

}  // namespace urnic::steering
