// A device's flow rules, and what they decide for each frame. Equal rules share one entry in the
// classifier, as they do on mlx5; stage.h has the lookup order.
//
// All calls on a table come from one thread, so a frame never sees half a change. The steer calls
// do not allocate, lock or throw.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "steering/classifier.h"
#include "steering/fault_rules.h"
#include "steering/stage.h"

namespace urnic::steering {

struct Delivery {
  wire::Qpn qpn;
  uint32_t tag;
  bool decapsulate;  ///< deliver the packet's `tunnel_payload`, not its `frame`

  bool operator==(const Delivery&) const = default;
};

/// Valid until the next call on its table.
struct Verdict {
  std::span<const Delivery> deliveries;  ///< to be made even if the frame is dropped
  bool claimed;            ///< the frame does not go on to the transport or, on egress, the wire
  bool dropped;            ///< claimed by a drop action
  uint32_t transport_tag;  ///< for the completion, if the transport takes the frame
};

struct ListedRule {
  RuleId id;
  const Rule* rule;  ///< valid until the rule is removed
  Hits hits;
};

class FlowTable {
 public:
  static constexpr size_t kMaxRules = 131072;

  FlowTable();
  FlowTable(FlowTable&&) noexcept;
  FlowTable& operator=(FlowTable&&) noexcept;
  ~FlowTable();

  /// Throws RuleError and changes nothing if the rule is invalid, conflicts with an equal one
  /// (EEXIST) or does not fit (ENOSPC).
  RuleId add(const Rule& rule);
  /// Replaces all of `owner`'s rules by `rules`, which become that owner's, and returns their ids.
  /// If one is refused, throws RefusedRule and changes nothing.
  std::vector<RuleId> replace(uint64_t owner, std::span<const Rule> rules);

  // These three throw ENOENT for an unknown id.
  void remove(RuleId id);
  [[nodiscard]] const Rule& rule(RuleId id) const;
  [[nodiscard]] Hits hits(RuleId id) const;

  [[nodiscard]] bool empty() const { return records_.empty(); }
  [[nodiscard]] size_t size() const { return records_.size(); }
  /// In lookup order: by chain, then stage, then age.
  [[nodiscard]] std::vector<ListedRule> list() const;

  /// These come before the other rules, both ways.
  FaultRules& faults() { return faults_; }

  /// For a received frame: sniffers, then the priorities, then multicast-only rules.
  const Verdict& steer(const wire::Packet& packet);
  /// The same for each of a burst's frames in turn, but faster once the rules outgrow the cache.
  /// Calls `visit(const wire::Packet&, const Verdict&)`, which may steer but not change the rules.
  template <typename Visit>
  void steer_burst(std::span<const wire::Packet> packets, Visit visit) {
    std::array<Classifier::Lookup, 32> lookups;
    while (!packets.empty()) {
      const size_t count = std::min(packets.size(), lookups.size());
      chain(Chain::kIngress).start({lookups.data(), count}, packets);
      for (size_t i = 0; i < count; ++i) visit(packets[i], finish_steering(lookups[i], packets[i]));
      packets = packets.subspan(count);
    }
  }
  /// For a received frame that neither a rule nor the device itself took: default rules.
  const Verdict& steer_unclaimed(const wire::Packet& packet);
  /// For a frame about to be sent: sniffers, then egress rules.
  const Verdict& steer_egress(const wire::Packet& packet);
  /// If false, `steer_egress` would do nothing.
  [[nodiscard]] bool watches_egress() const {
    return !chain(Chain::kSniffer).empty() || !chain(Chain::kEgress).empty();
  }

 private:
  struct Entry;

  struct Record {
    Rule rule;
    uint64_t serial;  ///< its place in the order of arrival
    std::shared_ptr<Entry> entry;
    Hits before;                              ///< the entry's hits that are not this rule's
    std::shared_ptr<FaultRules::Item> fault;  ///< in place of the entry
  };

  [[nodiscard]] const Classifier& chain(Chain which) const {
    return chains_[static_cast<size_t>(which)];
  }
  Classifier& chain(Chain which) { return chains_[static_cast<size_t>(which)]; }
  [[nodiscard]] const Record& record(RuleId id) const;
  [[nodiscard]] std::shared_ptr<Entry> entry_for(const Rule& rule) const;
  void attach(RuleId id, Record record);
  Record detach(RuleId id);
  void start_verdict();
  void search(Chain which, const wire::Packet& packet);
  void apply_hits(Chain which, Classifier::Lookup& lookup, const wire::Packet& packet);
  const Verdict& finish_steering(Classifier::Lookup& lookup, const wire::Packet& packet);

  std::array<Classifier, kChainCount> chains_;
  FaultRules faults_;
  std::unordered_map<RuleId, Record> records_;
  uint64_t last_serial_ = 0;
  std::vector<Delivery> deliveries_;  // always long enough for every rule to be hit
  Verdict verdict_{};
};

/// Why `FlowTable::replace` changed nothing.
class RefusedRule : public RuleError {
 public:
  RefusedRule(const RuleError& cause, size_t index) : RuleError(cause), index_(index) {}

  /// The rule's place among those given.
  [[nodiscard]] size_t index() const { return index_; }

 private:
  size_t index_;
};

}  // namespace urnic::steering
