#include "dataplane/pipeline/egress.h"

#include <rte_mbuf.h>

#include "dataplane/links/offloads.h"
#include "dataplane/links/unfinished_frame.h"
#include "transport/queue_pair.h"

namespace urnic::dataplane {
namespace {

using transport::Counter;

/// A link that takes nothing for this long is treated as dead, and loses frames.
constexpr auto kLongestRefusal = std::chrono::milliseconds(20);

/// Starts the commonest payloads, those of middle packets over IPv4, on a cache line. They are
/// faster to copy there.
constexpr uint16_t kFrameOffset = RTE_PKTMBUF_HEADROOM - sizeof(wire::EthernetHeader) -
                                  sizeof(wire::Ipv4Header) - sizeof(wire::UdpHeader) -
                                  sizeof(wire::Bth);

void pad_with_zeros(rte_mbuf* frame, uint16_t length) {
  finish_frame(frame);
  std::memset(rte_pktmbuf_mtod_offset(frame, void*, frame->data_len), 0, length - frame->data_len);
  frame->pkt_len = frame->data_len = length;
}

/// In place, since a copy would have to wait for these small stores.
void describe_source(const transport::TxBatch::Frame& frame, FrameSource& source) {
  const bool is_raw = frame.ip_offset == 0;
  source.raw_context = is_raw ? frame.sender->pd()->space.get() : nullptr;
  source.lent_payload = frame.payload_source;
  source.lacks_icrc = frame.lacks_icrc;
  source.qp_number = frame.sender != nullptr ? value_of(frame.sender->number()) : 0;
  source.wants_checksums = frame.wants_checksums;
}

}  // namespace

bool Egress::Spares::refill(const Mempool& pool) {
  const uint32_t count = spent;
  if (count == 0) return true;
  if (rte_mempool_get_bulk(pool.get(), reinterpret_cast<void**>(buffers.data()), count) != 0) {
    return false;
  }
  // A buffer in a pool has one segment and one reference. Its other fields count only with a flag.
  for (uint32_t i = 0; i < count; ++i) {
    rte_mbuf* buffer = buffers[i];
    buffer->data_off = kFrameOffset;
    buffer->ol_flags = 0;
    starts[i] = rte_pktmbuf_mtod(buffer, uint8_t*);
  }
  spent = 0;
  return true;
}

[[gnu::flatten]] bool Egress::send() {
  if (faults_.holds_frames() && has_room()) {
    faults_.release_due(passed_);
    steering::RuleReader rules = lane_.rules();
    depart_passed(rules);
  }
  bool busy = has_host_frames() && send_host_frames();
  busy |= !outgoing_.empty() && flush();
  if (lane_.engine.has_work() && can_build() && build_burst()) {
    flush();
    busy = true;
  }
  return busy;
}

Time Egress::next_deadline(Time now) const {
  if (!outgoing_.empty() || !has_room()) return now + kFullQueueRetry;
  if (has_host_frames()) return now;
  // The engine has work only if the pool is out of buffers.
  return std::min(faults_.next_deadline(),
                  lane_.engine.has_work() ? now + kFullQueueRetry : transport::kNever);
}

bool Egress::send_host_frames() {
  HostOutbox::Ring& ring = *lane_.wiring.from_control;
  unsigned sent = 0;
  for (; ring.front() != nullptr && has_room() && sent < kBurst; ++sent) {
    send_frame({ring.front()->frame()});
    ring.pop();
  }
  return sent != 0;
}

void Egress::send_frame(std::initializer_list<wire::Bytes> parts, bool wants_checksums) {
  rte_mbuf* buffer = lane_.wiring.pool.make_frame(parts);
  if (buffer == nullptr) return lane_.count(Counter::kDropTxOverflow);
  source_of(buffer).wants_checksums = wants_checksums;
  steering::RuleReader rules = lane_.rules();
  emit(rules, {buffer});
}

bool Egress::build_burst() {
  // A program's turn may send nothing, so their number is bounded apart from the frames'.
  constexpr unsigned kMostPrograms = 32;
  if (!spares_->refill(lane_.wiring.pool)) return false;
  const uint32_t most = lane_.wiring.link.traits().burst_frames;
  for (unsigned programs = 0;
       programs < kMostPrograms && spares_->spent < most && lane_.engine.has_work(); ++programs) {
    build_for_one_program(most - spares_->spent);
  }
  return true;
}

void Egress::copy_lent_payloads() { dataplane::copy_lent_payloads(outgoing_.all()); }

transport::TxBatch::Unfinished Egress::frames_to_leave_unfinished() const {
  using enum transport::TxBatch::Unfinished;
  if (!lane_.wiring.settings.offloads) return kNone;
  return lane_.wiring.link.traits().takes_unfinished_frames ? kAll : kToOwnMac;
}

void Egress::build_for_one_program(uint32_t most) {
  Spares& spares = *spares_;
  transport::TxBatch batch(std::span(spares.starts).subspan(spares.spent, most),
                           frames_to_leave_unfinished());
  spares.is_in_use = true;
  lane_.engine.poll_transmit(batch);
  spares.is_in_use = false;
  steering::RuleReader rules = lane_.rules();
  const bool is_watched = rules.faults().watch(true) || rules.watches_egress() ||
                          !lane_.captures.empty() || !lane_.is_switched_on;
  const uint32_t shortest = lane_.wiring.link.traits().min_frame_bytes;
  const wire::MacAddress own_mac = lane_.wiring.settings.mac;
  for (const transport::TxBatch::Frame& built : batch.frames()) {
    rte_mbuf* buffer = spares.buffers[spares.spent++];
    if (built.length == 0) {
      rte_pktmbuf_free(buffer);
      continue;
    }
    buffer->pkt_len = buffer->data_len = built.length;
    describe_source(built, source_of(buffer));
    const auto& destination = *reinterpret_cast<const wire::MacAddress*>(built.data);
    if (is_watched || built.length < shortest || built.wants_checksums || destination.is_group()) {
      emit(rules, {.buffer = buffer, .is_local = true});
    } else {
      // For any other frame, this is all that emit() would do.
      (destination == own_mac ? lane_.looped : outgoing_).push(buffer);
    }
  }
}

void Egress::emit(steering::RuleReader& rules, const Frame& frame) {
  const Link::Traits& link = lane_.wiring.link.traits();
  rte_mbuf* buffer = frame.buffer;
  const wire::MacAddress& destination = destination_of(buffer);
  const wire::MacAddress& own_mac = lane_.wiring.settings.mac;
  if (buffer->pkt_len < link.min_frame_bytes && destination != own_mac) {
    pad_with_zeros(buffer, link.min_frame_bytes);
  }
  const bool has_faults = rules.faults().watch(true);
  if (source_of(buffer).wants_checksums) {
    const bool only_leaves = destination != own_mac && !destination.is_group() &&
                             !rules.watches_egress() && !has_faults && lane_.captures.empty();
    if (fill_checksums(buffer, link.fills_checksums && only_leaves)) {
      lane_.count(Counter::kTxPortChecksums);
    }
  }
  if (!has_faults) [[likely]]
    return depart(rules, frame);
  faults_.apply(rules.faults(), frame, passed_);
  depart_passed(rules);
}

void Egress::depart_passed(steering::RuleReader& rules) {
  for (const Frame& frame : passed_) depart(rules, frame);
  passed_.clear();
}

/// Sends a frame to the link, back to this device, or both.
void Egress::depart(steering::RuleReader& rules, const Frame& frame) {
  rte_mbuf* buffer = frame.buffer;
  const wire::MacAddress& destination = destination_of(buffer);
  const bool is_for_self = destination == lane_.wiring.settings.mac;
  const bool is_for_both = frame.is_local && destination.is_group();
  if (!lane_.is_switched_on && !is_for_self) return lane_.drop(frame, true, Counter::kDropPortDown);
  if (is_for_both || !lane_.captures.empty()) finish_frame(buffer);
  const bool passes = !rules.watches_egress() || passes_egress_rules(rules, buffer);
  if (!lane_.captures.empty()) {
    lane_.captures.record(wire::parse(bytes_in(buffer)),
                          {.is_sent = true,
                           .impairments = frame.impairments,
                           .drop = passes ? std::nullopt : std::optional(Counter::kDropByRule)});
  }
  if (!passes) return rte_pktmbuf_free(buffer);
  if (is_for_both) rte_mbuf_refcnt_update(buffer, 1);
  if (is_for_self || is_for_both) lane_.looped.push(buffer);
  if (!is_for_self) outgoing_.push(buffer);
}

bool Egress::passes_egress_rules(steering::RuleReader& rules, rte_mbuf* buffer) {
  const steering::Verdict& verdict = rules.steer_egress(wire::parse(bytes_in(buffer)));
  if (!verdict.deliveries.empty()) {
    finish_frame(buffer);
    rte_mbuf_refcnt_update(buffer, 1);
    dispatcher_.keep(buffer);
  }
  dispatcher_.add_deliveries({buffer}, nullptr, verdict);
  return !verdict.claimed;
}

/// True if any frame left.
bool Egress::flush() {
  if (outgoing_.empty()) return false;
  // The frames that are sent are the driver's from then on, so all are measured first.
  uint64_t bytes = 0;
  uint64_t multicast = 0;
  const auto measure = [&](int sign) {
    for (const rte_mbuf* buffer : outgoing_.all()) {
      bytes += sign * int64_t{buffer->pkt_len};
      if (destination_of(buffer).is_group()) multicast += sign;
    }
  };
  measure(1);
  Link& link = lane_.wiring.link;
  const unsigned sent = link.send(lane_.lcore, outgoing_.all());
  outgoing_.forget(sent);
  measure(-1);
  copy_lent_payloads();
  lane_.count(Counter::kTxMulticast, multicast);
  lane_.count(Counter::kTxPackets, sent);
  lane_.count(Counter::kTxBytes, bytes);

  const Time now = lane_.engine.now();
  if (sent != 0) lane_.last_traffic = now;
  refused_since_ = sent != 0 ? transport::kNever : std::min(refused_since_, now);
  if (sent == 0 && now - refused_since_ > kLongestRefusal && !link.traits().is_lossless) {
    for (rte_mbuf* buffer : outgoing_.all()) lane_.drop({buffer}, true, Counter::kDropTxOverflow);
    outgoing_.forget(outgoing_.size());
  }
  return sent != 0;
}

}  // namespace urnic::dataplane
