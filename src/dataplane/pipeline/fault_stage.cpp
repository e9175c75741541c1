// What fault rules do to a device's frames. Only a device that has such rules, or a capture, sends
// its frames through here.

#include <rte_mbuf.h>

#include "dataplane/device.h"
#include "dataplane/pipeline/offloads.h"

namespace urnic::dataplane {
namespace {

using transport::Counter;

/// A RoCE packet keeps its BTH, so that it reaches its queue pair and is refused for its ICRC.
void flip_a_bit(wire::MutableBytes frame, const wire::Headers& headers, uint64_t noise) {
  wire::Bytes part = !headers.ip_payload.empty() ? headers.ip_payload : frame;
  if (headers.is_roce()) {
    part = {wire::bytes_of(*headers.roce.bth).end(), headers.roce.datagram.end()};
  }
  frame[part.data() - frame.data() + noise / 8 % part.size()] ^= 1U << noise % 8;
}

rte_mbuf* copy_frame(const Mempool& pool, const rte_mbuf* frame) {
  rte_mbuf* copy = pool.make_frame({bytes_in(frame)});
  if (copy != nullptr) set_sender(copy, sender_of(frame));
  return copy;
}

}  // namespace

std::optional<steering::FaultRules::Place> Device::place_of(const rte_mbuf* frame,
                                                            const wire::Headers& headers,
                                                            bool is_sent) const {
  if (!headers.is_roce() || headers.roce.info->service == wire::Service::kCnp) return std::nullopt;
  const transport::QueuePair* qp =
      engine_.qps().find(is_sent ? sender_of(frame) : value_of(headers.roce.destination_qp()));
  if (qp == nullptr || qp->type() == IBV_QPT_RAW_PACKET || (qp->type() == IBV_QPT_UD && !is_sent)) {
    return std::nullopt;
  }
  const bool is_own_request = is_sent != headers.roce.info->is_response();
  const wire::Psn first =
      is_own_request ? qp->first_send_psn() : wire::Psn(qp->attributes().rq_psn);
  return {{qp->number(), qp->incarnation(), headers.roce.psn().since(first)}};
}

void Device::run_gauntlet(Traveller traveller, bool is_sent) {
  if (!flows_.faults().watch(is_sent)) return pass_on(traveller, is_sent);
  const wire::Packet packet = wire::parse(bytes_in(traveller.frame));
  const steering::FaultRules::Outcome outcome = flows_.faults().judge(
      packet, is_sent, place_of(traveller.frame, packet.outer, is_sent), engine_.now());
  if (outcome.drop) return drop(traveller, is_sent, Counter::kDropByFault);
  if (outcome.mark || outcome.corrupt) damage(traveller, outcome);

  Traveller twin = traveller;
  twin.frame = outcome.duplicate ? copy_frame(pool_, traveller.frame) : nullptr;
  hold_or_pass_on(traveller, is_sent, outcome);
  if (twin.frame == nullptr) return;
  twin.scars = 0;
  scar(twin, Counter::kFaultDuplicated);
  hold_or_pass_on(twin, is_sent, outcome);
}

void Device::scar(Traveller& traveller, Counter fault) {
  count(fault);
  traveller.scars |= scar_for(fault);
}

void Device::damage(Traveller& traveller, const steering::FaultRules::Outcome& outcome) {
  // Other devices may be reading the same buffer.
  rte_mbuf* copy = copy_frame(pool_, traveller.frame);
  if (copy == nullptr) return;
  rte_pktmbuf_free(std::exchange(traveller.frame, copy));
  const wire::Headers headers = wire::parse(bytes_in(copy)).outer;
  if (outcome.mark && mark_congestion(bytes_in(copy), headers))
    scar(traveller, Counter::kFaultMarked);
  if (outcome.corrupt) {
    flip_a_bit(bytes_in(copy), headers, outcome.noise);
    scar(traveller, Counter::kFaultCorrupted);
  }
}

void Device::hold_or_pass_on(Traveller traveller, bool is_sent,
                             const steering::FaultRules::Outcome& outcome) {
  DelayLine& line = is_sent ? held_sent_ : held_received_;
  const bool is_delayed = outcome.delay != Time{};
  if (!is_delayed && outcome.reorder == 0) {
    pass_on(traveller, is_sent);
    line.note_passing();
    release_held(is_sent);
    return;
  }
  scar(traveller, is_delayed ? Counter::kFaultDelayed : Counter::kFaultReordered);
  const Time due = engine_.now() + (is_delayed ? outcome.delay : DelayLine::kReorderPatience);
  if (!line.hold(traveller, due, is_delayed ? 0 : outcome.reorder)) {
    drop(traveller, is_sent, Counter::kDropByFault);
  }
}

bool Device::release_held(bool is_sent) {
  DelayLine& line = is_sent ? held_sent_ : held_received_;
  unsigned released = 0;
  for (; is_sent ? std::max(outgoing_.size(), looped_.size()) < kMaxOutgoing : released < kBurst;
       ++released) {
    const std::optional<Traveller> traveller = line.take_due(engine_.now());
    if (!traveller) break;
    pass_on(*traveller, is_sent);
  }
  return released != 0;
}

void Device::pass_on(const Traveller& traveller, bool is_sent) {
  return is_sent ? depart(traveller) : admit(traveller);
}

void Device::drop(const Traveller& traveller, bool is_sent, Counter reason) {
  count(reason);
  if (!captures_.empty()) {
    captures_.record(wire::parse(bytes_in(traveller.frame)),
                     {.is_sent = is_sent, .scars = traveller.scars, .drop = reason});
  }
  rte_pktmbuf_free(traveller.frame);
}

}  // namespace urnic::dataplane
