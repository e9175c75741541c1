#include "steering/flow_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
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

/// Rules with the same match and stage, and their entry in each rule set. The first of them fixes
/// the tag and the fate for all.
class FlowTable::EqualRules : public std::enable_shared_from_this<EqualRules> {
 public:
  EqualRules(FlowTable& table, const Rule& rule)
      : table_(table),
        tag_(rule.actions.tag.value_or(0)),
        chain_(chain_of(rule)),
        stage_(stage_of(rule)),
        ends_search_(ends_search(rule)),
        drop_(rule.actions.drop),
        pass_(rule.actions.pass) {
    if (table_.free_counters_.empty()) table_.free_counters_.push_back(table_.counters_++);
    counter_ = table_.free_counters_.back();
    table_.free_counters_.pop_back();
  }
  EqualRules(const EqualRules&) = delete;
  EqualRules& operator=(const EqualRules&) = delete;
  ~EqualRules() {
    for (unsigned set = 0; set < entries_.size(); ++set) free_entry(set);
    table_.free_counters_.push_back(counter_);
  }

  [[nodiscard]] uint32_t counter() const { return counter_; }
  [[nodiscard]] bool empty() const { return serials_.empty(); }
  [[nodiscard]] RuleId oldest() const { return static_cast<RuleId>(*serials_.begin()); }

  void join(const Rule& rule, uint64_t serial) {
    serials_.insert(serial);
    count_uses(rule.actions, +1);
    table_.most_deliveries_ = std::max(table_.most_deliveries_, deliveries_.size());
  }

  void leave(const Rule& rule, uint64_t serial) {
    serials_.erase(serial);
    count_uses(rule.actions, -1);
  }

  /// Gives it an entry in that set, if it has none. Throws RuleError if the mask does not fit.
  void enter(unsigned set, const Rule& rule) {
    if (entries_[set] != nullptr) return;
    entries_[set] = allocator(set).new_object<RuleSet::Entry>();
    entries_[set]->equal_rules = this;
    entries_[set]->stage = stage_;
    try {
      table_.sets_[set].chain(chain_).insert(*entries_[set], classified_match(rule));
    } catch (const RuleError&) {
      free_entry(set);
      throw;
    }
  }

  /// Takes its entry out of that set, if it has one.
  void withdraw(unsigned set) {
    if (entries_[set] == nullptr) return;
    table_.sets_[set].chain(chain_).erase(*entries_[set]);
    free_entry(set);
  }

  /// Writes what the rules now do into their entry in that set.
  void describe_in(unsigned set) const {
    RuleSet::Entry& entry = *entries_[set];
    entry.oldest = *serials_.begin();
    entry.delivery_count = deliveries_.size();
    entry.deliveries.reset(deliveries_.size() > 1 ? new Delivery[deliveries_.size()] : nullptr);
    std::ranges::copy(deliveries_,
                      entry.deliveries ? entry.deliveries.get() : &entry.first_delivery);
    entry.counter = counter_;
    entry.tag = tag_;
    entry.ends_search = ends_search_;
    entry.drop = drop_;
    entry.pass = pass_;
    entry.tags_for_transport = transport_uses_ != 0;
  }

  void check_admits(const Rule& rule) const {
    if (empty()) return;
    const RuleId other = oldest();
    if (rule.actions.tag.value_or(tag_) != tag_) {
      throw RuleError(EEXIST, fmt::format("rule {} has the same match and priority with tag {}, "
                                          "not {}; use that tag or another priority",
                                          other, tag_, rule.actions.tag.value_or(0)));
    }
    if (rule.actions.drop != drop_ || rule.actions.pass != pass_) {
      throw RuleError(EEXIST, fmt::format("rule {} has the same match and priority, and only one "
                                          "of the two {}; remove it or use another priority",
                                          other, rule.actions.drop != drop_ ? "drops" : "passes"));
    }
  }

  bool is_listed_as_changed = false;

 private:
  [[nodiscard]] std::pmr::polymorphic_allocator<> allocator(unsigned set) const {
    return &table_.sets_[set].entry_pool;
  }

  void free_entry(unsigned set) {
    if (entries_[set] != nullptr)
      allocator(set).delete_object(std::exchange(entries_[set], nullptr));
  }

  void count_uses(const Actions& actions, int change) {
    if (actions.qp) count_use({*actions.qp, tag_, actions.decapsulate}, change);
    if (actions.mirror) count_use({*actions.mirror, tag_, false}, change);
    if (!actions.qp || actions.pass) transport_uses_ += change;
  }

  /// A queue pair gets one copy, however many of the rules name it.
  void count_use(const Delivery& delivery, int change) {
    const auto index = std::ranges::find(deliveries_, delivery) - deliveries_.begin();
    if (index == std::ssize(deliveries_)) {
      deliveries_.push_back(delivery);
      delivery_uses_.push_back(0);
    }
    delivery_uses_[index] += change;
    if (delivery_uses_[index] == 0) {
      deliveries_.erase(deliveries_.begin() + index);
      delivery_uses_.erase(delivery_uses_.begin() + index);
    }
  }

  FlowTable& table_;
  uint32_t tag_;
  Chain chain_;
  uint8_t stage_;
  bool ends_search_;
  bool drop_;
  bool pass_;
  uint32_t counter_ = 0;
  int transport_uses_ = 0;  ///< how many of the rules mean the tag for the transport
  std::vector<Delivery> deliveries_;
  std::vector<int> delivery_uses_;
  std::set<uint64_t> serials_;
  std::array<RuleSet::Entry*, 2> entries_{};
};

FlowTable::FlowTable(Setup setup)
    : setup_(std::move(setup)),
      sets_{RuleSet(setup_.readers), RuleSet(setup_.readers)},
      faults_(setup_.fault_salt) {}

FlowTable::~FlowTable() = default;

RuleId FlowTable::add(const Rule& rule) {
  const RuleId id = add_unpublished(rule);
  publish();
  return id;
}

RuleId FlowTable::add_unpublished(const Rule& rule) {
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
    record.equals = equals_of(rule);
    record.equals->check_admits(rule);
    record.before = hits_at(record.equals->counter());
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

void FlowTable::remove(std::span<const RuleId> ids) {
  for (const RuleId id : ids) std::ignore = record(id);
  for (const RuleId id : ids) detach(id);
  publish();
}

std::vector<RuleId> FlowTable::replace(uint64_t owner, std::span<const Rule> rules) {
  std::vector<RuleId> old_ids;
  for (const auto& [id, record] : records_) {
    if (record.rule.owner == owner) old_ids.push_back(id);
  }
  // A detached record keeps its equals alive, counters and all, so putting it back undoes this.
  std::vector<Record> old_records;
  old_records.reserve(old_ids.size());
  for (const RuleId id : old_ids) old_records.push_back(detach(id));

  std::vector<RuleId> ids;
  try {
    for (Rule rule : rules) {
      rule.owner = owner;
      ids.push_back(add_unpublished(rule));
    }
  } catch (const RuleError& error) {
    for (const RuleId id : ids) detach(id);
    for (size_t i = 0; i < old_ids.size(); ++i) attach(old_ids[i], std::move(old_records[i]));
    publish();
    throw RefusedRule(error, ids.size());
  }
  publish();
  return ids;
}

const Rule& FlowTable::rule(RuleId id) const { return record(id).rule; }

Hits FlowTable::hits(RuleId id) const {
  const Record& found = record(id);
  if (found.fault) return found.fault->hits.read();
  return hits_at(found.equals->counter()) - found.before;
}

Hits FlowTable::hits_at(uint32_t counter) const {
  Hits sum;
  for (const RuleSet& set : sets_) {
    for (const RuleSet::ReaderState& reader : set.readers) {
      if (counter < reader.hits.size()) sum = sum + reader.hits[counter].read();
    }
  }
  return sum;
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

std::shared_ptr<FlowTable::EqualRules> FlowTable::equals_of(const Rule& rule) {
  std::shared_ptr<EqualRules> found;
  const Classifier& chain = sets_[draft_].chain(chain_of(rule));
  chain.for_each_equal(classified_match(rule), [&](Classifier::Node& node) {
    const auto& entry = static_cast<RuleSet::Entry&>(node);
    if (entry.stage != stage_of(rule)) return;
    auto& equals = *static_cast<EqualRules*>(entry.equal_rules);
    // Rules are equal as they were written, and two spellings can give one classified match.
    if (record(equals.oldest()).rule.match == rule.match) found = equals.shared_from_this();
  });
  return found ? found : std::make_shared<EqualRules>(*this, rule);
}

void FlowTable::attach(RuleId id, Record record) {
  if (record.fault) {
    faults_.insert(record.fault);
  } else {
    record.equals->enter(draft_, record.rule);
    record.equals->join(record.rule, record.serial);
    note_change(record.equals);
  }
  records_.emplace(id, std::move(record));
}

FlowTable::Record FlowTable::detach(RuleId id) {
  Record detached = record(id);
  records_.erase(id);
  if (detached.fault) {
    faults_.erase(*detached.fault);
    return detached;
  }
  detached.equals->leave(detached.rule, detached.serial);
  if (detached.equals->empty()) detached.equals->withdraw(draft_);
  note_change(detached.equals);
  return detached;
}

void FlowTable::note_change(const std::shared_ptr<EqualRules>& equals) {
  if (!std::exchange(equals->is_listed_as_changed, true)) changed_.push_back(equals);
}

void FlowTable::update_draft() {
  // Those that go come first, since they may make room for another's mask.
  for (const auto& equals : changed_) {
    if (equals->empty()) equals->withdraw(draft_);
  }
  for (const auto& equals : changed_) {
    if (equals->empty()) continue;
    equals->enter(draft_, record(equals->oldest()).rule);
    equals->describe_in(draft_);
  }
  RuleSet& set = sets_[draft_];
  set.faults = faults_;
  set.has_rules = records_.size() > faults_.size();
  if (!set.has_rules) set.entry_pool.release();
  // A frame hits at most one entry in each stage, and one among the sniffers.
  const size_t longest_verdict = (kStageCount + 1) * most_deliveries_;
  for (RuleSet::ReaderState& reader : set.readers) {
    reader.hits.resize(counters_);
    reader.deliveries.resize(longest_verdict);
  }
}

void FlowTable::publish() {
  update_draft();
  // Release: pairs with the acquire in reader().
  published_.store(&sets_[draft_], std::memory_order_release);
  draft_ = 1 - draft_;
  if (setup_.wait_for_readers) setup_.wait_for_readers();
  update_draft();
  for (const auto& equals : changed_) equals->is_listed_as_changed = false;
  changed_ = {};
}

}  // namespace urnic::steering
