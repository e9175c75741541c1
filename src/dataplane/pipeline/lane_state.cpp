#include "dataplane/pipeline/lane_state.h"

#include <rte_mbuf.h>

#include "dataplane/links/unfinished_frame.h"

namespace urnic::dataplane {

using transport::Counter;

LaneState::LaneState(const Wiring& wiring, const transport::Port& port,
                     transport::BlockingWatch& watch, std::function<void()> copy_lent_payloads)
    : wiring(wiring),
      lcore(wiring.lcore.index()),
      engine({port, wiring.settings.congestion, static_cast<uint8_t>(lcore), &watch,
              std::move(copy_lent_payloads), wiring.link.traits().modelled_trust},
             wiring.tables),
      captures(engine.counters(), lcore, [&link = wiring.link] { return link.read_clock(); }) {}

void LaneState::drop(const Frame& frame, bool is_sent, Counter reason) {
  count(reason);
  if (!captures.empty()) {
    finish_frame(frame.buffer);
    captures.record(wire::parse(bytes_in(frame.buffer)),
                    {.is_sent = is_sent, .impairments = frame.impairments, .drop = reason});
  }
  rte_pktmbuf_free(frame.buffer);
}

void LaneState::hand_over(unsigned to, const Frame& frame, const steering::Delivery& delivery,
                          SteeredBy steered_by) {
  constexpr size_t kMostBehindFullRing = size_t{4} * kBurst;
  Mesh<Handover>::End& others = wiring.handovers;
  if (!frame.is_local && others.is_backed_up() && others.queued(to) >= kMostBehindFullRing) {
    return count(Counter::kDropRxOverflow);
  }
  count(Counter::kRxHandedOver);
  finish_frame(frame.buffer);
  rte_mbuf_refcnt_update(frame.buffer, 1);
  others.send(to,
              {frame.buffer, delivery, wiring.device, steered_by, frame.is_local, frame.is_looped});
}

Counter counter_for(wire::Defect defect) {
  switch (defect) {
    case wire::Defect::kBadIpHeader: return Counter::kDropBadIpHeader;
    case wire::Defect::kBadUdpLength: return Counter::kDropBadUdpLength;
    case wire::Defect::kRoceWithOptions: return Counter::kDropRoceWithOptions;
    case wire::Defect::kBadRoceVersion: return Counter::kDropBadRoceVersion;
    case wire::Defect::kUnknownOpcode: return Counter::kDropUnknownOpcode;
    case wire::Defect::kBadRoceLength: return Counter::kDropBadRoceLength;
    case wire::Defect::kNone:
    case wire::Defect::kTruncated: break;
  }
  return Counter::kDropTruncated;
}

}  // namespace urnic::dataplane
