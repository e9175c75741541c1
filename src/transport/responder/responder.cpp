#include "transport/responder/responder.h"

#include <mutex>
#include <utility>

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

using wire::Answer;
using wire::Operation;
using wire::RocePacket;

constexpr uint32_t kAtomicBytes = sizeof(uint64_t);

}  // namespace

void Responder::start(wire::Psn first) {
  expected_ = first;
  msn_ = 0;
  in_progress_.reset();
  nak_sent_ = false;
  atomics_ = {};
}

void Responder::handle_request(const RocePacket& packet, uint32_t flow_tag) {
  srq_number_ = packet.info->xrceth != 0 ? packet.xrceth().srq_number.get() : 0;
  flow_tag_ = flow_tag;
  if (has_late_write_) [[unlikely]]
    return handle_behind_late_write(packet);
  handle_in_turn(packet);
}

void Responder::handle_in_turn(const RocePacket& packet) {
  if (qp_.is_reliable()) return handle_reliable(packet);
  handle_unreliable(packet);
}

void Responder::handle_reliable(const RocePacket& packet) {
  if (packet.psn() < expected_) return replay_duplicate(packet);
  if (packet.psn() > expected_) {
    qp_.count(Counter::kOutOfSequence);
    if (!std::exchange(nak_sent_, true)) {
      replies_.owe_nak(static_cast<uint8_t>(wire::Nak::kSequenceError));
    }
    return;
  }

  replies_.cancel_rnr_nak();
  const Verdict verdict = execute(packet);
  if (verdict.fault != Fault::kNone) {
    return qp_.failures().fail_request(verdict.fault, packet.psn(),
                                       evidence(verdict.fault, packet));
  }
  if (verdict.wait != Verdict::Wait::kNothing) [[unlikely]] {
    nak_sent_ = verdict.lacks_receive();
    if (nak_sent_) replies_.owe_nak(wire::Aeth::kRnrNak | qp_.attributes().min_rnr_timer);
    return;
  }
  nak_sent_ = false;
  advance(packet);
  if (packet.info->answer == Answer::kAck && packet.bth->ack_requested()) replies_.owe_ack();
}

/// UC drops a message that it cannot take whole, and picks up again at the next first packet.
void Responder::handle_unreliable(const RocePacket& packet) {
  if (packet.psn() != expected_) qp_.count(Counter::kOutOfSequence);
  if (packet.psn() != expected_ || packet.info->first) in_progress_.reset();
  expected_ = packet.psn();

  const Verdict verdict = execute(packet);
  if (info_of(verdict.fault).status != IBV_WC_WR_FLUSH_ERR) {
    return qp_.failures().fail_request(verdict.fault, packet.psn(),
                                       evidence(verdict.fault, packet));
  }
  // A packet that cannot follow is only the rest of a message that is already lost.
  const Fault reason = verdict.lacks_receive() ? Fault::kNoReceive : verdict.fault;
  if (reason != Fault::kNone && reason != Fault::kOpcodeOutOfOrder) {
    qp_.failures().note_drop(reason, evidence(reason, packet));
  }
  advance(packet);
  if (verdict.fault != Fault::kNone) qp_.count(Counter::kDropBrokenMessage);
  if (verdict.fault != Fault::kNone || verdict.lacks_receive()) in_progress_.reset();
}

void Responder::advance(const RocePacket& packet) {
  const wire::OpcodeInfo& info = *packet.info;
  expected_ += info.answer == Answer::kData ? path_.packets_for(packet.reth().length.get()) : 1;
  in_progress_ = info.last ? std::nullopt : std::optional(info.operation);
  if (!info.last) return;
  ++msn_;
  if (info.operation != Operation::kSend && info.operation != Operation::kRead)
    qp_.note_remote_write();
}

void Responder::replay_duplicate(const RocePacket& packet) {
  qp_.count(Counter::kDuplicateRequest);
  const Answer answer = packet.info->answer;
  if (answer == Answer::kAck) return replies_.owe_ack();

  Reply reply = reply_to(packet, msn_);
  if (answer == Answer::kData) {
    // It is read again, and its key is checked as it is sent. It may not reach into new PSNs.
    if (!allows(IBV_ACCESS_REMOTE_READ) ||
        path_.packets_for(reply.remaining) > expected_.since(packet.psn())) {
      return;
    }
  } else if (answer == Answer::kOriginal) {
    // Newest first, as an old record can have the same PSN from an earlier lap.
    const AtomicRecord* saved = nullptr;
    for (uint32_t age = 1; age <= atomics_.size() && saved == nullptr; ++age) {
      const AtomicRecord& record = atomics_[(atomic_count_ - age) % atomics_.size()];
      if (record.psn == packet.psn()) saved = &record;
    }
    if (saved == nullptr) return;
    reply.address_or_original = saved->original;
  }
  replies_.add_repeat(reply);
}

Responder::Verdict Responder::execute(const RocePacket& packet) {
  if (!may_follow(*packet.info)) return Fault::kOpcodeOutOfOrder;
  if (!has_proper_length(packet)) return Fault::kBadPacketLength;
  if (claimant().pd == nullptr) return Fault::kUnknownSrq;
  switch (packet.info->operation) {
    case Operation::kSend: return execute_send(packet);
    case Operation::kWrite: return execute_write(packet);
    case Operation::kRead: return execute_read(packet);
    case Operation::kAtomicWrite: return execute_atomic_write(packet);
    case Operation::kFlush: return execute_flush(packet);
    case Operation::kCompareSwap:
    case Operation::kFetchAdd: return execute_atomic(packet);
    default: return Fault::kOperationDisabled;
  }
}

bool Responder::allows(uint32_t access) const {
  return (qp_.attributes().qp_access_flags & access) != 0;
}

KeyTable::Claimant Responder::claimant() const { return qp_.receiver().claimant(srq_number_); }

bool Responder::may_follow(const wire::OpcodeInfo& info) const {
  return info.first ? !in_progress_ : in_progress_ == info.operation;
}

bool Responder::has_proper_length(const RocePacket& packet) const {
  const wire::OpcodeInfo& info = *packet.info;
  const size_t length = packet.payload.size();
  if (info.reth != 0 && packet.reth().length.get() > abi::kMaxMessageBytes) return false;
  if (info.payload == wire::Payload::kWord) return length == kAtomicBytes;
  if (info.payload == wire::Payload::kNone) return length == 0;
  if (!info.last) return length == path_.mtu_bytes;
  return length <= path_.mtu_bytes && (info.first || length != 0);
}

bool Responder::take_receive() {
  ReceiveQueue* queue = qp_.receiver().queue_for(srq_number_);
  if (queue != nullptr && qp_.receiver().begin(*queue) == Receiver::Outcome::kTaken) return true;
  qp_.count(Counter::kOutOfBuffer);
  return false;
}

abi::Completion& Responder::complete_receive(const RocePacket& packet, ibv_wc_opcode opcode) {
  StagedCompletion& staged = qp_.receiver().finish(opcode, flow_tag_);
  staged.solicited = packet.bth->solicited();
  abi::Completion& completion = staged.completion;
  completion.source_qp = value_of(path_.peer_number);
  if (packet.info->immediate != 0) {
    completion.flags = IBV_WC_WITH_IMM;
    completion.operand = std::bit_cast<uint32_t>(packet.immediate());
  } else if (packet.info->ieth != 0) {
    completion.flags = IBV_WC_WITH_INV;
    completion.operand = packet.ieth().rkey.get();
  }
  return completion;
}

std::optional<Extent> Responder::resolve(uint32_t rkey, uint64_t address, uint32_t length,
                                         uint32_t access, const MemoryKey** watched) const {
  return qp_.engine().keys().resolve_remote(claimant(), rkey, address, length, access, watched);
}

Responder::Verdict Responder::execute_send(const RocePacket& packet) {
  const wire::OpcodeInfo& info = *packet.info;
  if (info.first && !take_receive()) return Verdict::not_ready();
  if (!qp_.receiver().draws_from(*qp_.receiver().queue_for(srq_number_))) return Fault::kUnknownSrq;
  const Fault fault = qp_.receiver().append(packet);
  if (fault != Fault::kNone) return fault;
  if (info.ieth != 0) {
    if (!qp_.engine().keys().invalidate(claimant(), packet.ieth().rkey.get(),
                                        KeyTable::Invalidator::kPeer)) {
      return Fault::kInvalidateRefused;
    }
    qp_.engine().note_revoked_key();
  }
  if (info.last) complete_receive(packet, IBV_WC_RECV);
  return {};
}

Responder::Verdict Responder::execute_write(const RocePacket& packet) {
  const wire::OpcodeInfo& info = *packet.info;
  if (!allows(IBV_ACCESS_REMOTE_WRITE)) return Fault::kOperationDisabled;
  if (info.first) target_ = Target::of(packet.reth());
  const auto length = static_cast<uint32_t>(packet.payload.size());
  if (!target_.fits(length, info.last)) return Fault::kBadPacketLength;
  const bool has_immediate = info.immediate != 0;
  if (has_immediate && !take_receive()) return Verdict::not_ready();

  // All that remains is checked, so a WRITE that ends out of range changes nothing.
  const MemoryKey* watched = nullptr;
  const std::optional<Extent> extent =
      resolve(target_.rkey, target_.address, target_.remaining, IBV_ACCESS_REMOTE_WRITE, &watched);
  if (!extent) {
    return has_immediate && qp_.is_reliable() ? Fault::kRemoteKeyWithImmediate : Fault::kRemoteKey;
  }
  Verdict verdict;
  if (watched != nullptr) [[unlikely]] {
    verdict = place_watched_write(packet, *watched, *extent);
  } else {
    place_write(packet, extent->part(0, length));
  }
  if (info.last) qp_.count(Counter::kRxWriteRequests);
  if (has_immediate) {
    qp_.receiver().note_written_address(extent->address - (target_.length - length));
    complete_receive(packet, IBV_WC_RECV_RDMA_WITH_IMM).byte_length = target_.length;
  }
  return verdict;
}

void Responder::place_write(const RocePacket& packet, const Extent& destination) {
  Engine& engine = qp_.engine();
  DmaQueue& dma = engine.dma();
  target_.address += destination.length;
  target_.remaining -= destination.length;
  if (dma.try_write(destination, packet.payload.data(), packet.info->last)) return;
  dma.write(destination, dma.source_for(packet, {&destination, 1}),
            engine.origin(qp_, Origin::Role::kTargetData, packet.psn().value()), packet.info->last);
}

/// A run is the middle of a long SEND or WRITE, or plain WRITEs of one packet each. The accepted
/// packet has passed the checks of the opcode, the size and the QP's rights for them all.
uint32_t Responder::continue_run(const RocePacket& accepted, PacketRun& run) {
  const wire::OpcodeInfo& info = *accepted.info;
  if (info.first != info.last || info.immediate != 0 || info.xrceth != 0) return 0;
  if (info.operation == Operation::kWrite) return continue_writes(accepted, run);
  return info.operation == Operation::kSend && !info.last ? continue_send(accepted, run) : 0;
}

[[gnu::flatten]] uint32_t Responder::continue_send(const RocePacket& accepted, PacketRun& run) {
  const uint32_t mtu = path_.mtu_bytes;
  if (in_progress_ != Operation::kSend || accepted.payload.size() != mtu) return 0;
  const std::optional<Extent> extent = qp_.receiver().next_extent(run.size() * mtu);
  if (!extent) return 0;
  Engine& engine = qp_.engine();
  DmaQueue& dma = engine.dma();
  uint32_t taken = 0;
  bool wants_ack = false;
  for (; !run.empty(); ++taken) {
    const RocePacket packet = run.front();
    if (packet.psn() != expected_ || !run.front_is_sound(dma.next_landing())) break;
    run.pop();
    expected_ += 1;
    wants_ack |= packet.bth->ack_requested();
    const Extent destination = extent->part(taken * mtu, mtu);
    dma.write(destination, dma.source_for(packet, {&destination, 1}),
              engine.origin(qp_, Origin::Role::kReceiveData, packet.psn().value()));
  }
  qp_.receiver().note_placed(taken * mtu);
  if (wants_ack && qp_.is_reliable()) replies_.owe_ack();
  return taken;
}

[[gnu::flatten]] uint32_t Responder::continue_writes(const RocePacket& accepted, PacketRun& run) {
  const bool is_whole = accepted.info->last;
  const auto length = static_cast<uint32_t>(accepted.payload.size());
  Engine& engine = qp_.engine();
  const CheckedKey key =
      engine.keys().check_for_peer(claimant(), target_.rkey, IBV_ACCESS_REMOTE_WRITE);
  uint32_t taken = 0;
  bool wants_ack = false;
  for (; !run.empty(); ++taken) {
    const RocePacket packet = run.front();
    const Target target = is_whole ? Target::of(packet.reth()) : target_;
    if (packet.psn() != expected_ || !target.fits(length, is_whole) ||
        !key.covers(target.rkey, target.address, target.remaining) ||
        !run.front_is_sound(engine.dma().next_landing())) {
      break;
    }
    run.pop();
    expected_ += 1;
    wants_ack |= packet.bth->ack_requested();
    place_write(packet, key.extent(target.address, length));
  }
  if (is_whole) {
    msn_ += taken;
    engine.counters().add(Counter::kRxWriteRequests, taken);
  }
  if (wants_ack && qp_.is_reliable()) replies_.owe_ack();
  return taken;
}

/// The checks for every request that takes one of the responder's resources.
Fault Responder::admit_read_or_atomic(uint32_t access) const {
  if (!allows(access)) return Fault::kOperationDisabled;
  // mlx5 rounds the number of resources up to a power of two.
  const uint32_t resources = abi::granted_depth(qp_.attributes().max_dest_rd_atomic);
  return replies_.waiting() >= resources || replies_.is_full() ? Fault::kTooManyReads
                                                               : Fault::kNone;
}

Reply Responder::reply_to(const RocePacket& packet, uint32_t msn) const {
  Reply reply{.psn = packet.psn(),
              .msn = msn,
              .srq_number = srq_number_,
              .is_atomic = packet.info->answer == Answer::kOriginal};
  if (packet.info->answer == Answer::kData) {
    reply.address_or_original = packet.reth().address.get();
    reply.rkey = packet.reth().rkey.get();
    reply.remaining = packet.reth().length.get();
  }
  return reply;
}

Fault Responder::execute_read(const RocePacket& packet) {
  if (const Fault fault = admit_read_or_atomic(IBV_ACCESS_REMOTE_READ); fault != Fault::kNone)
    return fault;
  const Reply reply = reply_to(packet, msn_ + 1);
  const MemoryKey* watched = nullptr;
  const std::optional<Extent> extent = resolve(reply.rkey, reply.address_or_original,
                                               reply.remaining, IBV_ACCESS_REMOTE_READ, &watched);
  if (!extent) return Fault::kRemoteKey;
  if (watched != nullptr) [[unlikely]]
    count_if_freed(*watched, *extent, IBV_ACCESS_REMOTE_READ);
  qp_.count(Counter::kRxReadRequests);
  if (late_write_) [[unlikely]]
    delay_read();
  replies_.add(reply);
  return Fault::kNone;
}

Fault Responder::execute_atomic(const RocePacket& packet) {
  const wire::AtomicEth& eth = packet.atomic_eth();
  if (const Fault fault = admit_read_or_atomic(IBV_ACCESS_REMOTE_ATOMIC); fault != Fault::kNone)
    return fault;
  if (eth.address.get() % kAtomicBytes != 0) return Fault::kMisalignedAtomic;
  const MemoryKey* watched = nullptr;
  const std::optional<Extent> extent =
      resolve(eth.rkey.get(), eth.address.get(), kAtomicBytes, IBV_ACCESS_REMOTE_ATOMIC, &watched);
  if (!extent || extent->space == nullptr) return Fault::kRemoteKey;
  if (watched != nullptr) [[unlikely]]
    count_if_freed(*watched, *extent, IBV_ACCESS_REMOTE_ATOMIC);

  // Earlier WRITEs must have landed.
  Engine& engine = qp_.engine();
  engine.dma().flush();
  // If one could not, its NAK is about to stop the QP short of this request.
  if (engine.dma().skips(engine.origin(qp_, Origin::Role::kTargetData, 0))) return Fault::kNone;
  // Programs that share memory may be served by different threads.
  const std::unique_lock lock = engine.dma().lock_word(*extent);
  uint64_t original = 0;
  if (!engine.dma().copy_word(*extent, Direction::kFromProgram, original))
    return Fault::kTargetMemory;
  // An atomic may take a lock, so the READs behind it must not load earlier. This pairs with the
  // release by which the lock was given up, in a program or in store_in_order().
  std::atomic_thread_fence(std::memory_order_acquire);
  const bool adds = packet.info->operation == Operation::kFetchAdd;
  uint64_t result = eth.swap_or_add.get() + (adds ? original : 0);
  if ((adds || original == eth.compare.get()) &&
      !engine.dma().copy_word(*extent, Direction::kToProgram, result)) {
    return Fault::kTargetMemory;
  }

  qp_.count(Counter::kRxAtomicRequests);
  atomics_[atomic_count_++ % atomics_.size()] = {packet.psn(), original};
  Reply reply = reply_to(packet, msn_ + 1);
  reply.address_or_original = original;
  replies_.add(reply);
  return Fault::kNone;
}

Fault Responder::execute_atomic_write(const RocePacket& packet) {
  const wire::Reth& reth = packet.reth();
  if (const Fault fault = admit_read_or_atomic(IBV_ACCESS_REMOTE_WRITE); fault != Fault::kNone)
    return fault;
  if (reth.address.get() % kAtomicBytes != 0) return Fault::kMisalignedAtomic;
  const MemoryKey* watched = nullptr;
  const std::optional<Extent> extent =
      resolve(reth.rkey.get(), reth.address.get(), kAtomicBytes, IBV_ACCESS_REMOTE_WRITE, &watched);
  if (!extent) return Fault::kRemoteKey;
  if (watched != nullptr) [[unlikely]]
    count_if_freed(*watched, *extent, IBV_ACCESS_REMOTE_WRITE);
  Engine& engine = qp_.engine();
  engine.dma().write(*extent, packet.payload.data(),
                     engine.origin(qp_, Origin::Role::kTargetData, packet.psn().value()),
                     /*ends_message=*/true);
  qp_.count(Counter::kRxAtomicRequests);
  replies_.add(reply_to(packet, msn_ + 1));
  return Fault::kNone;
}

/// A FLUSH needs its own right or the right to write, as every WRITE is made visible anyway.
uint32_t Responder::right_to_flush(uint32_t rkey) const {
  const bool has_own_right = qp_.engine().keys().grants(claimant(), rkey, kAccessFlushGlobal);
  return has_own_right ? kAccessFlushGlobal : uint32_t{IBV_ACCESS_REMOTE_WRITE};
}

/// Replies leave only after earlier WRITEs have landed, so visibility needs no work. Persistence
/// cannot be promised for a program's memory, and is refused.
Fault Responder::execute_flush(const RocePacket& packet) {
  const wire::Reth& reth = packet.reth();
  const Fault fault = admit_read_or_atomic(kAccessFlushGlobal | IBV_ACCESS_REMOTE_WRITE);
  if (fault != Fault::kNone) return fault;
  const uint32_t right = right_to_flush(reth.rkey.get());
  const bool granted =
      packet.feth().whole_region()
          ? qp_.engine().keys().grants(claimant(), reth.rkey.get(), right)
          : resolve(reth.rkey.get(), reth.address.get(), reth.length.get(), right).has_value();
  if (!granted || packet.feth().wants_persistence()) return Fault::kRemoteKey;
  replies_.add(reply_to(packet, msn_ + 1));
  return Fault::kNone;
}

}  // namespace urnic::transport
