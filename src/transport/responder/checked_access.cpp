// The part of the responder that serves the checker: it counts accesses to freed memory, reads a
// READ's bytes late, and places the front of a WRITE late (check/late_write.h).
//
// The kept bytes land when their delay runs out, before any later request, and before anything
// that ends the peer's access. Until then a reliable responder does not advance past the message's
// last packet, so no ACK or NAK can cover the message.

#include "transport/queue_pair.h"
#include "transport/responder/responder.h"

namespace urnic::transport {

void Responder::allow_late_writes() {
  if (!late_write_) late_write_ = std::make_unique<LateWrite>(qp_);
}

/// Later requests are carried out meanwhile, so one that lacks a fence overtakes the READ. A reply
/// that is already owed is not delayed again, since its requester's timer is running.
void Responder::delay_read() {
  if (replies_.has_replies()) return;
  replies_.pause_until(qp_.engine().now() + late_write_->delay);
  late_write_->note_full_delay();
}

bool Responder::count_if_freed(const MemoryKey& region, const Extent& extent,
                               uint32_t right) const {
  return region.freed_marks()->count({extent.address, extent.length, qp_.number(), right});
}

/// `rest` is what the message has yet to write, from this packet on.
Responder::Verdict Responder::place_watched_write(const wire::RocePacket& packet,
                                                  const MemoryKey& region, const Extent& rest) {
  const wire::OpcodeInfo& info = *packet.info;
  const bool is_counted =
      (!info.first && is_write_counted_) || count_if_freed(region, rest, IBV_ACCESS_REMOTE_WRITE);
  is_write_counted_ = is_counted && !info.last;

  const Extent destination = rest.part(0, packet.payload.size());
  if (info.first && info.immediate == 0 && rest.length > LateWrite::kPolledBytes && late_write_ &&
      region.reorders_writes() && !region.freed_marks()->check()->is_reordering_paused &&
      !qp_.check()->is_reordering_paused) {
    keep_front(packet, region, destination);
  } else {
    place_write(packet, destination);
  }
  if (!has_late_write_ || !info.last) return {};

  LateWrite& late = *late_write_;
  late.is_whole = true;
  late.wants_ack = packet.bth->ack_requested();
  late.due = std::min(late.due, qp_.engine().now() + late.delay);
  qp_.engine().wake_by(qp_, late.due);
  qp_.note_remote_write();
  return qp_.is_reliable() ? Verdict::unfinished() : Verdict();
}

void Responder::keep_front(const wire::RocePacket& packet, const MemoryKey& region,
                           const Extent& destination) {
  Engine& engine = qp_.engine();
  DmaQueue& dma = engine.dma();
  const uint8_t* source = dma.source_for(packet, {&destination, 1});
  // A queued copy may have yet to read the last message's bytes.
  dma.flush();

  LateWrite& late = *late_write_;
  const uint32_t kept = std::min(destination.length, target_.length - LateWrite::kPolledBytes);
  std::copy_n(source, kept, late.bytes.begin());
  const Grant& grant = region.grant();
  late.destination = {grant.iova + (destination.address - grant.address), kept, region.key()};
  late.srq_number = srq_number_;
  late.region_check = region.freed_marks()->check().get();
  late.is_through_window = target_.rkey != region.key();
  late.is_whole = false;
  late.due = kNever;
  engine.late_writes().push_back(late);
  has_late_write_ = true;

  target_.address += destination.length;
  target_.remaining -= destination.length;
  if (kept == destination.length) return;
  dma.write(destination.part(kept, destination.length - kept), source + kept,
            engine.origin(qp_, Origin::Role::kTargetData, packet.psn().value()), packet.info->last);
}

/// Whether the bytes may stay back while this packet is handled.
bool Responder::leaves_write_late(const wire::RocePacket& packet) const {
  const wire::OpcodeInfo& info = *packet.info;
  if (late_write_->is_whole) return false;
  // A reliable requester will come back to the packet that is expected.
  if (packet.psn() != expected_) return qp_.is_reliable();
  if (info.operation != wire::Operation::kWrite || info.first || info.immediate != 0) return false;
  // The key may have come to stand for another region.
  const MemoryKey* watched = nullptr;
  return resolve(target_.rkey, target_.address, target_.remaining, IBV_ACCESS_REMOTE_WRITE,
                 &watched) &&
         watched != nullptr;
}

void Responder::handle_behind_late_write(const wire::RocePacket& packet) {
  wire::RocePacket lasting = packet;
  if (!leaves_write_late(packet)) {
    MemoryHold::Waiter& waiter = qp_.hold_waiter();
    if (waiter.wait_if_held(qp_.receiver().hold_on_srq(late_write_->srq_number))) {
      return waiter.awaited()->keep(qp_, packet, flow_tag_);
    }
    // The landing may wait for a page, which a lent payload does not outlast.
    constexpr Extent kMayWait{};
    lasting.payload = {qp_.engine().dma().source_for(packet, {&kMayWait, 1}),
                       packet.payload.size()};
    land_late_write();
    if (!qp_.can_receive()) return;
  }
  handle_in_turn(lasting);
}

bool Responder::resolve_late_write(Extents& extents) const {
  const LateWrite& late = *late_write_;
  const ProtectionDomain* pd = qp_.receiver().claimant(late.srq_number).pd;
  return pd != nullptr &&
         qp_.engine().keys().resolve_local(*pd, {&late.destination, 1}, 0, late.destination.length,
                                           IBV_ACCESS_LOCAL_WRITE, extents);
}

void Responder::land_late_write() {
  Engine& engine = qp_.engine();
  const LateWrite& late = *late_write_;
  forget_late_write();
  Extents extents;
  if (resolve_late_write(extents)) {
    // The peer still awaits the answer to this PSN, which may not be so of the bytes' own.
    engine.dma().scatter(extents.all(), late.bytes.data(),
                         engine.origin(qp_, Origin::Role::kTargetData, expected_.value()), false);
    finish_late_write();
  } else if (qp_.is_reliable()) {
    const KeyFinding key{KeyFinding::Problem::kNoSuchKey, late.destination.lkey};
    qp_.failures().fail_request(Fault::kRemoteKey, expected_,
                                {.operation = wire::Operation::kWrite, .key = key});
  }
}

/// Does what advance() would have done for the message's last packet.
void Responder::finish_late_write() {
  if (!late_write_->is_whole) return;
  qp_.note_remote_write();
  if (!qp_.is_reliable()) return;
  expected_ += 1;
  ++msn_;
  in_progress_.reset();
  if (late_write_->wants_ack) replies_.owe_ack();
}

void Responder::forget_late_write() {
  if (std::exchange(has_late_write_, false)) late_write_->unlink();
}

void Responder::hasten_late_write() {
  if (!has_late_write_) return;
  late_write_->due = qp_.engine().now();
  qp_.engine().wake_by(qp_, late_write_->due);
}

void Responder::handle_late_write_timer() {
  Engine& engine = qp_.engine();
  LateWrite& late = *late_write_;
  if (late.due == kNever) return;
  if (late.due > engine.now()) return engine.wake_by(qp_, late.due);
  if (qp_.hold_waiter().wait_if_held(qp_.receiver().hold_on_srq(late.srq_number))) return;
  late.note_full_delay();
  // The copy may stall, so it needs a burst of this program's own. Other timers queue no copies.
  engine.settle();
  engine.join_burst(qp_);
  land_late_write();
  engine.settle();
}

void Responder::end_late_write() {
  if (!has_late_write_) return;
  forget_late_write();
  const LateWrite& late = *late_write_;
  Extents extents;
  if (qp_.memory_hold().is_held() || qp_.receiver().hold_on_srq(late.srq_number) != nullptr ||
      !resolve_late_write(extents)) {
    return;
  }
  // This runs in a command, which must not wait for a page. Every command but the closing of a
  // context has had the bytes land first, and nobody is left to read that context's copied pages.
  qp_.engine().dma().try_write(extents.all().front(), late.bytes.data(), false);
  finish_late_write();
}

void Responder::move_late_write_to(Engine& engine) {
  if (!has_late_write_) return;
  late_write_->unlink();
  engine.late_writes().push_back(*late_write_);
}

}  // namespace urnic::transport
