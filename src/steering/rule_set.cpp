#include "steering/rule_set.h"

#include <bit>

namespace urnic::steering {

static_assert(sizeof(RuleSet::Entry) == 2 * sizeof(Classifier::Node));

void RuleReader::start_verdict() { state_.verdict = {.deliveries = {state_.deliveries.data(), 0}}; }

[[gnu::always_inline]] inline void RuleReader::apply_hits(Chain which, Classifier::Lookup& lookup,
                                                          const wire::Packet& packet) {
  std::array<const RuleSet::Entry*, kStageCount> winners;  // set only for the stages in `stages`
  uint64_t stages = 0;
  rules_.chain(which).finish(lookup, [&](Classifier::Node& node) {
    const auto& entry = static_cast<RuleSet::Entry&>(node);
    const uint64_t stage = uint64_t{1} << entry.stage;
    if ((stages & stage) == 0 || entry.oldest < winners[entry.stage]->oldest) {
      winners[entry.stage] = &entry;
    }
    stages |= stage;
  });

  size_t count = state_.verdict.deliveries.size();
  for (; stages != 0; stages &= stages - 1) {
    const RuleSet::Entry& entry = *winners[std::countr_zero(stages)];
    state_.hits[entry.counter].count(packet.frame.size());
    if (entry.delivery_count == 1) {
      state_.deliveries[count++] = entry.first_delivery;
    } else {
      std::copy_n(entry.deliveries.get(), entry.delivery_count, state_.deliveries.data() + count);
      count += entry.delivery_count;
    }
    if (entry.tags_for_transport && state_.verdict.transport_tag == 0) {
      state_.verdict.transport_tag = entry.tag;
    }
    if (entry.ends_search) {
      state_.verdict.claimed = !entry.pass;
      state_.verdict.dropped = entry.drop;
      break;
    }
  }
  state_.verdict.deliveries = {state_.deliveries.data(), count};
}

void RuleReader::search(Chain which, const wire::Packet& packet) {
  Classifier::Lookup lookup;
  rules_.chain(which).start(lookup, packet);
  apply_hits(which, lookup, packet);
}

const Verdict& RuleReader::finish_steering(Classifier::Lookup& lookup, const wire::Packet& packet) {
  start_verdict();
  if (!rules_.chain(Chain::kSniffer).empty()) search(Chain::kSniffer, packet);
  apply_hits(Chain::kIngress, lookup, packet);
  return state_.verdict;
}

const Verdict& RuleReader::steer(const wire::Packet& packet) {
  Classifier::Lookup lookup;
  rules_.chain(Chain::kIngress).start(lookup, packet);
  return finish_steering(lookup, packet);
}

const Verdict& RuleReader::steer_egress(const wire::Packet& packet) {
  start_verdict();
  if (!rules_.chain(Chain::kSniffer).empty()) search(Chain::kSniffer, packet);
  search(Chain::kEgress, packet);
  return state_.verdict;
}

const Verdict& RuleReader::steer_unclaimed(const wire::Packet& packet) {
  start_verdict();
  search(Chain::kDefault, packet);
  // A queue pair that has both kinds of default rule gets one copy of a multicast frame.
  const std::span copies(state_.deliveries.data(), state_.verdict.deliveries.size());
  std::ranges::sort(copies, {}, &Delivery::qpn);
  const size_t distinct = std::unique(copies.begin(), copies.end()) - copies.begin();
  state_.verdict.deliveries = copies.first(distinct);
  state_.verdict.claimed = distinct != 0;
  return state_.verdict;
}

}  // namespace urnic::steering
