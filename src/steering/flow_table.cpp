#include "steering/flow_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <memory_resource>
#include <set>
#include <tuple>

namespace urnic::steering {

namespace {

/// The same packets as the rule's match. No header is both TCP and UDP, so a rule that asks for one
/// can as well deny the other. TCP and UDP rules of one shape then share a mask, and so a probe.
Match classified_match(const Rule& rule) {
  Match match = effective_match(rule);
  for (const Layer layer : {Layer::kOuter, Layer::kInner}) {
    const Field tcp = field("tcp").in(layer);
    const Field udp = field("udp").in(layer);
    if (match.value().get(tcp) == 1) match.require(udp, 0);
    if (match.value().get(udp) == 1) match.require(tcp, 0);
  }
  return match;
}

}  // namespace

/// What a set of equal rules does. The first of them fixes the tag and the fate for all.
struct FlowTable::Entry : Classifier::Node, std::enable_shared_from_this<Entry> {
  explicit Entry(const Rule& rule)
      : tag(rule.actions.tag.value_or(0)),
        stage(stage_of(rule)),
        ends_search(steering::ends_search(rule)),
        drop(rule.actions.drop),
        pass(rule.actions.pass) {}

  void join(const Rule& rule, uint64_t serial) {
    serials.insert(serial);
    count_uses(rule.actions, +1);
  }

  void leave(const Rule& rule, uint64_t serial) {
    serials.erase(serial);
    count_uses(rule.actions, -1);
  }

  void count_uses(const Actions& actions, int change) {
    if (actions.qp) count_use({*actions.qp, tag, actions.decapsulate}, change);
    if (actions.mirror) count_use({*actions.mirror, tag, false}, change);
    if (!actions.qp || actions.pass) transport_uses += change;
    if (!serials.empty()) oldest = *serials.begin();
    delivers_once = deliveries.size() == 1;
    if (delivers_once) only_delivery = deliveries.front();
  }

  /// A queue pair gets one copy, however many of the rules name it.
  void count_use(const Delivery& delivery, int change) {
    const auto index = std::ranges::find(deliveries, delivery) - deliveries.begin();
    if (index == std::ssize(deliveries)) {
      deliveries.push_back(delivery);
      delivery_uses.push_back(0);
    }
    delivery_uses[index] += change;
    if (delivery_uses[index] == 0) {
      deliveries.erase(deliveries.begin() + index);
      delivery_uses.erase(delivery_uses.begin() + index);
    }
  }

  void check_admits(const Rule& rule) const {
    const auto other = static_cast<RuleId>(oldest);
    if (rule.actions.tag.value_or(tag) != tag) {
      throw RuleError(EEXIST, fmt::format("rule {} has the same match and priority with tag {}, "
                                          "not {}; use that tag or another priority",
                                          other, tag, rule.actions.tag.value_or(0)));
    }
    if (rule.actions.drop != drop || rule.actions.pass != pass) {
      throw RuleError(EEXIST, fmt::format("rule {} has the same match and priority, and only one "
                                          "of the two {}; remove it or use another priority",
                                          other, rule.actions.drop != drop ? "drops" : "passes"));
    }
  }

  // A lookup reads the node and the members from here to `only_delivery`: two cache lines.
  Hits hits;
  uint64_t oldest = 0;  ///< the least of `serials`
  uint32_t tag;
  int transport_uses = 0;  ///< how many of the rules mean the tag for the transport
  uint8_t stage;
  bool ends_search;
  bool drop;
  bool pass;
  bool delivers_once = false;
  Delivery only_delivery{};

  std::vector<Delivery> deliveries;
  std::vector<int> delivery_uses;
  std::set<uint64_t> serials;
};

FlowTable::FlowTable() = default;
FlowTable::FlowTable(FlowTable&&) noexcept = default;
FlowTable& FlowTable::operator=(FlowTable&&) noexcept = default;
FlowTable::~FlowTable() = default;

RuleId FlowTable::add(const Rule& rule) {
  validate(rule);
  if (records_.size() == kMaxRules) {
    throw RuleError(ENOSPC, fmt::format("the flow table already has its limit of {} rules; "
                                        "remove some first",
                                        kMaxRules));
  }
  if (rule.is_fault() && faults_.size() == FaultRules::kMaxRules) {
    throw RuleError(ENOSPC, fmt::format("the flow table already has its limit of {} fault rules; "
                                        "remove some first",
                                        FaultRules::kMaxRules));
  }
  Record record{rule};
  if (!rule.is_fault()) {
    record.entry = entry_for(rule);
    record.entry->check_admits(rule);
    record.before = record.entry->hits;
  }

  // An id is the low half of a serial number, so ids come round again after 2^32 rules.
  RuleId id = 0;
  while (id == 0 || records_.contains(id)) id = static_cast<RuleId>(++last_serial_);
  record.serial = last_serial_;
  if (rule.is_fault())
    record.fault = std::make_shared<FaultRules::Item>(FaultRules::Item{rule, last_serial_});
  attach(id, std::move(record));
  return id;
}

void FlowTable::remove(RuleId id) { detach(id); }

std::vector<RuleId> FlowTable::replace(uint64_t owner, std::span<const Rule> rules) {
  std::vector<RuleId> old_ids;
  for (const auto& [id, record] : records_) {
    if (record.rule.owner == owner) old_ids.push_back(id);
  }
  // A detached record keeps its entry alive, counters and all, so putting it back undoes this.
  std::vector<Record> old_records;
  old_records.reserve(old_ids.size());
  for (const RuleId id : old_ids) old_records.push_back(detach(id));

  std::vector<RuleId> ids;
  try {
    for (Rule rule : rules) {
      rule.owner = owner;
      ids.push_back(add(rule));
    }
  } catch (const RuleError& error) {
    for (const RuleId id : ids) detach(id);
    for (size_t i = 0; i < old_ids.size(); ++i) attach(old_ids[i], std::move(old_records[i]));
    throw RefusedRule(error, ids.size());
  }
  return ids;
}

const Rule& FlowTable::rule(RuleId id) const { return record(id).rule; }

Hits FlowTable::hits(RuleId id) const {
  const Record& found = record(id);
  if (found.fault) return found.fault->hits;
  return {found.entry->hits.packets - found.before.packets,
          found.entry->hits.bytes - found.before.bytes};
}

std::vector<ListedRule> FlowTable::list() const {
  std::vector<std::tuple<Chain, unsigned, uint64_t>> order;
  order.reserve(records_.size());
  for (const auto& [id, record] : records_) {
    order.emplace_back(chain_of(record.rule), stage_of(record.rule), record.serial);
  }
  std::ranges::sort(order);
  std::vector<ListedRule> listed;
  listed.reserve(order.size());
  for (const auto& place : order) {
    const auto id = static_cast<RuleId>(std::get<uint64_t>(place));
    listed.push_back({id, &rule(id), hits(id)});
  }
  return listed;
}

const FlowTable::Record& FlowTable::record(RuleId id) const {
  const auto found = records_.find(id);
  if (found == records_.end()) throw RuleError(ENOENT, fmt::format("there is no rule {}", id));
  return found->second;
}

std::shared_ptr<FlowTable::Entry> FlowTable::entry_for(const Rule& rule) const {
  std::shared_ptr<Entry> found;
  chain(chain_of(rule)).for_each_equal(classified_match(rule), [&](Classifier::Node& node) {
    auto& entry = static_cast<Entry&>(node);
    if (entry.stage != stage_of(rule)) return;
    // Rules are equal as they were written, and two spellings can give one classified match.
    const Rule& oldest = record(static_cast<RuleId>(entry.oldest)).rule;
    if (oldest.match == rule.match) found = entry.shared_from_this();
  });
  if (found) return found;
  // A pool keeps entries on few pages, which spares lookups TLB misses. Tables move between threads
  // and may outlive main, so it is shared and never destroyed.
  static auto* const pool = new std::pmr::synchronized_pool_resource;
  return std::allocate_shared<Entry>(std::pmr::polymorphic_allocator<Entry>(pool), rule);
}

void FlowTable::attach(RuleId id, Record record) {
  const Rule& rule = record.rule;
  if (record.fault) {
    faults_.insert(record.fault);
  } else {
    Entry& entry = *record.entry;
    if (entry.serials.empty()) chain(chain_of(rule)).insert(entry, classified_match(rule));
    entry.join(rule, record.serial);
  }
  records_.emplace(id, std::move(record));
  constexpr size_t kDeliveriesPerRule = 2;  // qp and mirror
  deliveries_.resize(std::max(deliveries_.size(), kDeliveriesPerRule * records_.size()));
}

FlowTable::Record FlowTable::detach(RuleId id) {
  Record detached = record(id);
  records_.erase(id);
  if (detached.fault) {
    faults_.erase(*detached.fault);
    return detached;
  }
  Entry& entry = *detached.entry;
  entry.leave(detached.rule, detached.serial);
  if (entry.serials.empty()) chain(chain_of(detached.rule)).erase(entry);
  return detached;
}

void FlowTable::start_verdict() { verdict_ = {.deliveries = {deliveries_.data(), 0}}; }

[[gnu::always_inline]] inline void FlowTable::apply_hits(Chain which, Classifier::Lookup& lookup,
                                                         const wire::Packet& packet) {
  std::array<Entry*, kStageCount> winners;  // set only for the stages in `stages`
  uint64_t stages = 0;
  chain(which).finish(lookup, [&](Classifier::Node& node) {
    auto& entry = static_cast<Entry&>(node);
    const uint64_t stage = uint64_t{1} << entry.stage;
    if ((stages & stage) == 0 || entry.oldest < winners[entry.stage]->oldest) {
      winners[entry.stage] = &entry;
    }
    stages |= stage;
  });

  size_t count = verdict_.deliveries.size();
  for (; stages != 0; stages &= stages - 1) {
    Entry& entry = *winners[std::countr_zero(stages)];
    ++entry.hits.packets;
    entry.hits.bytes += packet.frame.size();
    if (entry.delivers_once) {
      deliveries_[count++] = entry.only_delivery;
    } else {
      for (const Delivery& delivery : entry.deliveries) deliveries_[count++] = delivery;
    }
    if (entry.transport_uses != 0 && verdict_.transport_tag == 0) {
      verdict_.transport_tag = entry.tag;
    }
    if (entry.ends_search) {
      verdict_.claimed = !entry.pass;
      verdict_.dropped = entry.drop;
      break;
    }
  }
  verdict_.deliveries = {deliveries_.data(), count};
}

void FlowTable::search(Chain which, const wire::Packet& packet) {
  Classifier::Lookup lookup;
  chain(which).start(lookup, packet);
  apply_hits(which, lookup, packet);
}

const Verdict& FlowTable::finish_steering(Classifier::Lookup& lookup, const wire::Packet& packet) {
  start_verdict();
  if (!chain(Chain::kSniffer).empty()) search(Chain::kSniffer, packet);
  apply_hits(Chain::kIngress, lookup, packet);
  return verdict_;
}

const Verdict& FlowTable::steer(const wire::Packet& packet) {
  Classifier::Lookup lookup;
  chain(Chain::kIngress).start(lookup, packet);
  return finish_steering(lookup, packet);
}

const Verdict& FlowTable::steer_egress(const wire::Packet& packet) {
  start_verdict();
  if (!chain(Chain::kSniffer).empty()) search(Chain::kSniffer, packet);
  search(Chain::kEgress, packet);
  return verdict_;
}

const Verdict& FlowTable::steer_unclaimed(const wire::Packet& packet) {
  start_verdict();
  search(Chain::kDefault, packet);
  // A queue pair that has both kinds of default rule gets one copy of a multicast frame.
  const std::span copies(deliveries_.data(), verdict_.deliveries.size());
  std::ranges::sort(copies, {}, &Delivery::qpn);
  const size_t distinct = std::unique(copies.begin(), copies.end()) - copies.begin();
  verdict_.deliveries = copies.first(distinct);
  verdict_.claimed = distinct != 0;
  return verdict_;
}

}  // namespace urnic::steering
