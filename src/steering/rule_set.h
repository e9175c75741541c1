// One copy of a device's rules, in the form in which frames are looked up. flow_table.h says how it
// is kept up to date, and stage.h has the lookup order.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <memory_resource>
#include <span>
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

/// Valid until its reader's next lookup.
struct Verdict {
  std::span<const Delivery> deliveries;  ///< to be made even if the frame is dropped
  bool claimed;            ///< the frame does not go on to the transport or, on egress, the wire
  bool dropped;            ///< claimed by a drop action
  uint32_t transport_tag;  ///< for the completion, if the transport takes the frame
};

struct RuleSet {
  /// What a set of equal rules does. With its node, it fills two cache lines.
  struct Entry : Classifier::Node {
    void* equal_rules = nullptr;  ///< the flow table's record of them
    uint64_t oldest = 0;          ///< the serial number of the oldest
    std::unique_ptr<Delivery[]> deliveries;
    Delivery first_delivery{};  ///< spares most lookups the list
    uint32_t delivery_count = 0;
    uint32_t counter = 0;  ///< its place among each reader's hits
    uint32_t tag = 0;
    uint8_t stage = 0;
    bool ends_search = false;
    bool drop = false;
    bool pass = false;
    bool tags_for_transport = false;
  };

  /// All that one thread writes as it looks frames up.
  struct alignas(64) ReaderState {
    std::vector<HitCounter> hits;
    std::vector<Delivery> deliveries;  ///< always long enough for any verdict
    Verdict verdict{};
  };

  explicit RuleSet(unsigned reader_count) : readers(reader_count) {}

  Classifier& chain(Chain which) { return chains[static_cast<size_t>(which)]; }

  std::array<Classifier, kChainCount> chains;
  FaultRules faults;
  bool has_rules = false;  ///< other than fault rules
  std::vector<ReaderState> readers;
  /// Keeps the entries on few pages, which spares lookups TLB misses.
  std::pmr::unsynchronized_pool_resource entry_pool;
};

/// One thread's use of a rule set. Its calls do not allocate, lock or throw.
class RuleReader {
 public:
  RuleReader(RuleSet& rules, unsigned index) : rules_(rules), state_(rules.readers[index]) {}

  /// If false, no frame would get more than an empty verdict.
  [[nodiscard]] bool has_rules() const { return rules_.has_rules; }
  /// If false, `steer_egress` would do nothing.
  [[nodiscard]] bool watches_egress() const {
    return !rules_.chain(Chain::kSniffer).empty() || !rules_.chain(Chain::kEgress).empty();
  }
  /// These come before the other rules, both ways.
  [[nodiscard]] const FaultRules& faults() const { return rules_.faults; }

  /// For a received frame: sniffers, then the priorities, then multicast-only rules.
  const Verdict& steer(const wire::Packet& packet);
  /// The same for each of a burst's frames in turn, but faster once the rules outgrow the cache.
  /// Calls `visit(const wire::Packet&, const Verdict&)`, which may steer other frames.
  template <typename Visit>
  void steer_burst(std::span<const wire::Packet> packets, Visit visit) {
    std::array<Classifier::Lookup, 32> lookups;
    while (!packets.empty()) {
      const size_t count = std::min(packets.size(), lookups.size());
      rules_.chain(Chain::kIngress).start({lookups.data(), count}, packets);
      for (size_t i = 0; i < count; ++i) visit(packets[i], finish_steering(lookups[i], packets[i]));
      packets = packets.subspan(count);
    }
  }
  /// For a received frame that neither a rule nor the device itself took: default rules.
  const Verdict& steer_unclaimed(const wire::Packet& packet);
  /// For a frame about to be sent: sniffers, then egress rules.
  const Verdict& steer_egress(const wire::Packet& packet);

 private:
  void start_verdict();
  void search(Chain which, const wire::Packet& packet);
  void apply_hits(Chain which, Classifier::Lookup& lookup, const wire::Packet& packet);
  const Verdict& finish_steering(Classifier::Lookup& lookup, const wire::Packet& packet);

  RuleSet& rules_;
  RuleSet::ReaderState& state_;
};

}  // namespace urnic::steering
