#include "dataplane/pipeline/fault_stage.h"

#include <rte_mbuf.h>

#include "dataplane/links/offloads.h"
#include "dataplane/links/unfinished_frame.h"
#include "transport/queue_pair.h"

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

}  // namespace

std::optional<steering::FaultRules::Place> FaultStage::place_of(
    const Frame& frame, const wire::Headers& headers) const {
  if (!headers.is_roce() || headers.roce.info->service == wire::Service::kCnp) return std::nullopt;
  const transport::QueuePair* qp = lane_.engine.find_qp(
      is_sent_ ? wire::Qpn{source_of(frame.buffer).qp_number} : headers.roce.destination_qp());
  if (qp == nullptr || qp->type() == IBV_QPT_RAW_PACKET ||
      (qp->type() == IBV_QPT_UD && !is_sent_)) {
    return std::nullopt;
  }
  const bool is_own_request = is_sent_ != headers.roce.info->is_response();
  const wire::Psn first =
      is_own_request ? qp->first_send_psn() : wire::Psn(qp->attributes().rq_psn);
  return {{qp->number(), qp->incarnation(), headers.roce.psn().since(first)}};
}

rte_mbuf* FaultStage::copy_of(const Frame& frame) const {
  rte_mbuf* copy = lane_.wiring.pool.make_frame({bytes_in(frame.buffer)});
  if (copy != nullptr) source_of(copy) = source_of(frame.buffer);
  return copy;
}

void FaultStage::apply(const steering::FaultRules& rules, Frame frame, std::vector<Frame>& passed) {
  const wire::Packet packet = wire::parse(bytes_in(frame.buffer));
  const Outcome outcome =
      rules.judge(packet, is_sent_, place_of(frame, packet.outer), lane_.engine.now());
  if (outcome.drop) return lane_.drop(frame, is_sent_, Counter::kDropByFault);
  if (!outcome.is_plain_pass()) finish_frame(frame.buffer);
  if (outcome.mark || outcome.corrupt) damage(frame, outcome);

  Frame duplicate = frame;
  duplicate.buffer = outcome.duplicate ? copy_of(frame) : nullptr;
  delay_or_pass(frame, outcome, passed);
  if (duplicate.buffer == nullptr) return;
  duplicate.impairments = 0;
  note(duplicate, Counter::kFaultDuplicated);
  delay_or_pass(duplicate, outcome, passed);
}

void FaultStage::note(Frame& frame, Counter impairment) {
  lane_.count(impairment);
  frame.impairments |= info_of(impairment).mark;
}

void FaultStage::damage(Frame& frame, const Outcome& outcome) {
  // Other devices may be reading the same buffer.
  rte_mbuf* copy = copy_of(frame);
  if (copy == nullptr) return;
  rte_pktmbuf_free(std::exchange(frame.buffer, copy));
  const wire::Headers headers = wire::parse(bytes_in(copy)).outer;
  if (outcome.mark && mark_congestion(bytes_in(copy), headers)) note(frame, Counter::kFaultMarked);
  if (outcome.corrupt) {
    flip_a_bit(bytes_in(copy), headers, outcome.noise);
    note(frame, Counter::kFaultCorrupted);
  }
}

void FaultStage::delay_or_pass(Frame frame, const Outcome& outcome, std::vector<Frame>& passed) {
  const bool is_delayed = outcome.delay != Time{};
  if (!is_delayed && outcome.reorder == 0) {
    passed.push_back(frame);
    delayed_.note_passing();
    return release_due(passed);
  }
  note(frame, is_delayed ? Counter::kFaultDelayed : Counter::kFaultReordered);
  const Time due = lane_.engine.now() + (is_delayed ? outcome.delay : DelayLine::kReorderPatience);
  if (!delayed_.hold(frame, due, is_delayed ? 0 : outcome.reorder)) {
    lane_.drop(frame, is_sent_, Counter::kDropByFault);
  }
}

void FaultStage::release_due(std::vector<Frame>& passed) {
  for (unsigned released = 0; released < kBurst; ++released) {
    const std::optional<Frame> frame = delayed_.take_due(lane_.engine.now());
    if (!frame) return;
    passed.push_back(*frame);
  }
}

}  // namespace urnic::dataplane
