// A device's sending side.

#include <rte_mbuf.h>

#include "dataplane/device.h"
#include "dataplane/pipeline/offloads.h"

namespace urnic::dataplane {
namespace {

using transport::Counter;

/// A link that takes nothing for this long is treated as dead, and loses frames.
constexpr auto kStallLimit = std::chrono::milliseconds(20);

void pad_with_zeros(rte_mbuf* frame, uint16_t length) {
  std::memset(rte_pktmbuf_mtod_offset(frame, void*, frame->data_len), 0, length - frame->data_len);
  frame->pkt_len = frame->data_len = length;
}

}  // namespace

bool Device::transmit() {
  if (!held_sent_.empty()) release_held(true);
  bool busy = flush_outgoing() || (!looped_.empty() && !is_backed_up_);
  if (tap_) busy |= send_from_tap();
  // The lanes take turns at being first, as a slow link leaves room for only one.
  for (size_t turn = 0; turn < lanes_.size() && outgoing_.empty() && looped_.size() < kBurst;
       ++turn) {
    if (++next_lane_ == lanes_.size()) next_lane_ = 0;
    busy |= send_from_lane(next_lane_);
  }
  return busy;
}

bool Device::send_from_lane(unsigned index) {
  if (index == 0 ? !engine_.has_work() : !lane(index).has_built()) return false;
  std::array<rte_mbuf*, kBurst> frames;
  const unsigned count = index == 0 ? lane(0).build(frames) : lane(index).take_built(frames);
  for (rte_mbuf* frame : std::span(frames).first(count)) emit(frame, true);
  flush_outgoing();
  return true;
}

bool Device::send_from_tap() {
  bool any = false;
  while (has_room_to_send() && looped_.size() < kBurst) {
    const std::optional<wire::Bytes> frame = tap_->read(engine_.now());
    if (!frame) break;
    wire::Bytes rest = *frame;
    const auto& ethernet = *wire::take<wire::EthernetHeader>(rest);
    wire::LinkRoute route = engine_.port().link_to(ethernet.destination);
    route.source = ethernet.source;
    std::array<uint8_t, sizeof(wire::EthernetHeader) + sizeof(wire::VlanTag)> header;
    uint8_t* cursor = header.data();
    wire::put_ethernet(cursor, route, ethernet.ether_type.get());
    send_frame({{header.data(), cursor}, rest});
    any = true;
  }
  return flush_outgoing() || any;
}

void Device::send_frame(std::initializer_list<wire::Bytes> parts) {
  const bool has_room = std::max(outgoing_.size(), looped_.size()) < kMaxOutgoing;
  rte_mbuf* frame = has_room ? pool_.make_frame(parts) : nullptr;
  if (frame == nullptr) return count(Counter::kDropTxOverflow);
  // What befalls a reply is not the fate of the frame that drew it.
  const std::optional<Counter> fate = engine_.counters().last_drop;
  emit(frame, false);
  engine_.counters().last_drop = fate;
}

void Device::emit(rte_mbuf* frame, bool hears_own_multicast) {
  if (frame->pkt_len < link().min_frame_bytes &&
      *rte_pktmbuf_mtod(frame, const wire::MacAddress*) != settings_.mac) {
    pad_with_zeros(frame, link().min_frame_bytes);
  }
  const bool has_faults = flows_.faults().watch(true);
  if (asks_for_checksums(frame)) {
    const auto& destination = *rte_pktmbuf_mtod(frame, const wire::MacAddress*);
    const bool only_leaves = destination != settings_.mac && !destination.is_group() &&
                             !flows_.watches_egress() && !has_faults && captures_.empty();
    fill_checksums(frame, link().fills_checksums && only_leaves);
  }
  const Traveller traveller{.frame = frame, .is_local = hears_own_multicast};
  return has_faults ? run_gauntlet(traveller, true) : depart(traveller);
}

/// Sends a frame to the link, back to this device, or both.
void Device::depart(const Traveller& traveller) {
  rte_mbuf* frame = traveller.frame;
  const auto& destination = *rte_pktmbuf_mtod(frame, const wire::MacAddress*);
  const bool is_for_self = destination == settings_.mac;
  const bool is_for_both = traveller.is_local && destination.is_group();
  if (!is_switched_on_ && !is_for_self) return drop(traveller, true, Counter::kDropPortDown);
  const bool passes = !flows_.watches_egress() || passes_egress_rules(frame);
  if (!captures_.empty()) {
    captures_.record(wire::parse(bytes_in(frame)),
                     {.is_sent = true,
                      .scars = traveller.scars,
                      .drop = passes ? std::nullopt : std::optional(Counter::kDropByRule)});
  }
  if (!passes) return rte_pktmbuf_free(frame);
  if (is_for_both) rte_mbuf_refcnt_update(frame, 1);
  if (is_for_self || is_for_both) looped_.push_back(frame);
  if (!is_for_self) outgoing_.push_back(frame);
}

bool Device::passes_egress_rules(rte_mbuf* frame) {
  const wire::Packet packet = wire::parse(bytes_in(frame));
  const steering::Verdict& verdict = flows_.steer_egress(packet);
  deliver({frame, packet}, verdict);
  if (!verdict.deliveries.empty()) settle();
  return !verdict.claimed;
}

/// True if any frame left.
bool Device::flush_outgoing() {
  if (outgoing_.empty()) return false;
  // The frames that are sent are the driver's from then on, so all are measured first.
  uint64_t bytes = 0;
  uint64_t multicast = 0;
  const auto measure = [&](int sign) {
    for (const rte_mbuf* frame : outgoing_) {
      bytes += sign * int64_t{frame->pkt_len};
      if (rte_pktmbuf_mtod(frame, const wire::MacAddress*)->is_group()) multicast += sign;
    }
  };
  measure(1);
  const unsigned sent = link_->send(outgoing_);
  outgoing_.erase(outgoing_.begin(), outgoing_.begin() + sent);
  measure(-1);
  count(Counter::kTxMulticast, multicast);
  count(Counter::kTxPackets, sent);
  count(Counter::kTxBytes, bytes);

  if (sent != 0) last_traffic_ = engine_.now();
  stalled_since_ = sent != 0 ? transport::kNever : std::min(stalled_since_, engine_.now());
  if (sent == 0 && engine_.now() - stalled_since_ > kStallLimit && !link().is_lossless) {
    for (rte_mbuf* frame : outgoing_) drop({frame}, true, Counter::kDropTxOverflow);
    outgoing_.clear();
  }
  return sent != 0;
}

}  // namespace urnic::dataplane
