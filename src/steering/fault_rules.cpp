#include "steering/fault_rules.h"

#include <algorithm>

namespace urnic::steering {
namespace {

/// A packet whose count is forgotten meets the fate of its first round again, so the sets hold far
/// more than can be in flight.
constexpr size_t kPassCountSets = size_t{1} << 15;

uint64_t mix(std::initializer_list<uint64_t> values) {
  uint64_t state = 0;
  for (const uint64_t value : values) {
    state = (state ^ value) + 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    state ^= state >> 31;
  }
  return state;
}

/// Rules that do different things with the same seed must not pick the same packets.
uint64_t hash_seed_of(const Rule& rule) {
  const Impairments& m = rule.impairments;
  return mix({rule.trigger.seed, m.delay_us, m.reorder, m.duplicate, m.corrupt, m.mark});
}

void act(FaultRules::Item& item, size_t bytes, uint64_t noise, FaultRules::Time now,
         FaultRules::Outcome& outcome) {
  using std::chrono::microseconds;
  const Impairments& impairments = item.rule.impairments;
  item.hits.count(bytes);
  outcome.noise = mix({noise});
  outcome.drop |= item.rule.actions.drop;
  outcome.duplicate |= impairments.duplicate;
  outcome.corrupt |= impairments.corrupt;
  outcome.mark |= impairments.mark;
  outcome.reorder = std::max(outcome.reorder, impairments.reorder);
  outcome.delay += microseconds(impairments.delay_us - impairments.jitter_us +
                                outcome.noise % (2 * impairments.jitter_us + 1));
  if (impairments.bits_per_second == 0) return;
  const FaultRules::Time start = std::max(item.busy_until, now);
  if (start - now > FaultRules::kMaxBacklog) {
    outcome.drop = true;
    return;
  }
  item.busy_until =
      start + FaultRules::Time(bytes * 8 * 1'000'000'000 / impairments.bits_per_second);
  outcome.delay += item.busy_until - now;
}

}  // namespace

void FaultRules::insert(std::shared_ptr<Item> item) {
  if (!history_) {
    history_ = std::make_shared<History>();
    history_->pass_counts.resize(kPassCountSets);
  }
  // An item that is put back may be in use.
  if (item->hash_seed == 0) item->hash_seed = hash_seed_of(item->rule);
  for (unsigned word = 0; word < kKeyWords; ++word) {
    if (item->rule.match.mask().words[word] != 0) words_ |= WordSet{1} << word;
  }
  ++counts_[item->rule.flags.egress ? 1 : 0];
  const auto place = std::ranges::lower_bound(items_, item->serial, {}, &Item::serial);
  items_.insert(place, std::move(item));
}

void FaultRules::erase(const Item& item) {
  --counts_[item.rule.flags.egress ? 1 : 0];
  std::erase_if(items_, [&](const auto& held) { return held.get() == &item; });
  // It is large, and the next rule starts afresh.
  if (items_.empty()) history_.reset();
}

uint32_t FaultRules::count_round(uint64_t stream, const Place& place) const {
  const uint64_t life = mix({stream, place.incarnation});
  PassCountSet& set = history_->pass_counts[(life + place.psn) % kPassCountSets];
  const auto fingerprint = static_cast<uint32_t>(mix({life, place.psn}));
  auto* slot = std::ranges::find(set.begin(), set.end() - 1, fingerprint, &PassCount::fingerprint);
  if (slot->fingerprint != fingerprint) *slot = {fingerprint, 0};
  std::rotate(set.begin(), slot, slot + 1);
  return ++set.front().times;
}

FaultRules::Outcome FaultRules::judge(const wire::Packet& packet, bool egress,
                                      std::optional<Place> place, Time now) const {
  if (items_.empty()) return {};
  Key key{};
  key.extract(packet, words_);
  const wire::OpcodeInfo* info = place ? packet.outer.roce.info : nullptr;
  const bool is_ack = info != nullptr && info->operation == wire::Operation::kAck;
  const uint64_t stream =
      place ? mix({value_of(place->qp), egress, is_ack, info->is_response()}) : 0;
  const std::scoped_lock lock(history_->mutex);
  const uint32_t round = place ? count_round(stream, *place) : 0;

  Outcome outcome;
  for (const auto& item : items_) {
    const Rule& rule = item->rule;
    const Trigger& trigger = rule.trigger;
    if (rule.flags.egress != egress || !rule.match.admits(key)) continue;
    // An ACK has the PSN of the packet that it answers, and is seldom the one that is meant.
    if ((trigger.psn || trigger.round) &&
        (!place || (is_ack && !rule.match.uses(field("bth.opcode"))) ||
         (trigger.psn && !trigger.psn->holds(place->psn)) ||
         (trigger.round && !trigger.round->holds(round)))) {
      continue;
    }
    ++item->matches;
    const uint64_t noise = place ? mix({salt_, item->hash_seed, stream, place->psn, round})
                                 : mix({salt_, item->hash_seed, egress, ++item->unplaced_matches});
    if ((trigger.nth && !trigger.nth->holds(item->matches)) ||
        noise % Trigger::kCertain >= trigger.chance.value_or(Trigger::kCertain)) {
      continue;
    }
    act(*item, packet.frame.size(), noise, now, outcome);
    if (outcome.drop) break;
  }
  return outcome;
}

}  // namespace urnic::steering
