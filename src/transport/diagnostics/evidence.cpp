// Gathers the evidence for a fault. It runs only after a check has failed, and works the details
// out again, so that the checks on the packet path carry nothing for it.

#include <utility>

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

constexpr Time kDropReportInterval = std::chrono::seconds(1);

uint32_t right_for(wire::Operation operation) {
  switch (operation) {
    case wire::Operation::kRead: return IBV_ACCESS_REMOTE_READ;
    case wire::Operation::kCompareSwap:
    case wire::Operation::kFetchAdd: return IBV_ACCESS_REMOTE_ATOMIC;
    default: return IBV_ACCESS_REMOTE_WRITE;
  }
}

}  // namespace

QpSketch QueuePair::sketch() const {
  return {.number = number_,
          .incarnation = incarnation_,
          .type = type(),
          .state = state(),
          .audience = audience_,
          .address = own_address_,
          .peer_address = peer_address_,
          .peer_number = peer_number(),
          .mtu_bytes = mtu_bytes(),
          .first_send_psn = first_send_psn_,
          .first_receive_psn = wire::Psn(attributes_.rq_psn),
          .timeout = attributes_.timeout,
          .retry_count = attributes_.retry_cnt,
          .rnr_retry = attributes_.rnr_retry,
          .has_srq = !owns_receive_queue()};
}

void QueuePair::note_drop(Fault fault, const Evidence& evidence) {
  if (engine_->now() >= drops_noted_until_) {
    drops_noted_until_ = engine_->now() + kDropReportInterval;
    drops_noted_ = 0;
  }
  const uint64_t kind = uint64_t{1} << static_cast<unsigned>(fault);
  if ((std::exchange(drops_noted_, drops_noted_ | kind) & kind) != 0) return;
  engine_->record({fault, true, sketch(), evidence});
}

Evidence QueuePair::evidence_of_send(Fault fault) {
  if (!send_queue_.has(send_queue_.head().entry)) return {};
  SendRequest request;
  const bool is_whole = send_queue_.fetch(send_queue_.head(), request) == Fault::kNone;
  const abi::ControlSegment& control = request.control();
  const WorkKind& kind = request.kind();
  Evidence evidence =
      fault == Fault::kLocalMemory ? failed_copy_ : Evidence{.actual = control.length};
  evidence.operation = kind.operation;
  evidence.opcode = control.opcode;
  evidence.wr_id = control.wr_id;

  const KeyTable& keys = engine_->keys();
  const bool is_atomic = kind.awaits_response() && kind.operation != wire::Operation::kRead;
  if (fault == Fault::kLocalKey && is_whole) {
    const bool is_target = kind.is_atomic() || kind.operation == wire::Operation::kRead;
    evidence.key = keys.examine_local(*pd(), request.list, is_target ? IBV_ACCESS_LOCAL_WRITE : 0);
  } else if (fault == Fault::kBindRefused) {
    evidence.key = control.opcode == IBV_WR_BIND_MW
                       ? keys.examine_bind({pd(), number_}, request.header.bind)
                       : keys.examine_invalidation({pd(), number_}, control.operand);
  } else if (fault == Fault::kMessageTooLong) {
    const Port& port = engine_->port();
    evidence.allowed = is_atomic                      ? sizeof(uint64_t)
                       : type() == IBV_QPT_UD         ? bytes_of(port.active_mtu())
                       : type() == IBV_QPT_RAW_PACKET ? port.max_frame_bytes()
                                                      : abi::kMaxMessageBytes;
  } else if (fault == Fault::kBadEntry) {
    evidence.allowed = kind.qp_types;
  } else if (fault == Fault::kPeerAccessError && kind.operation != wire::Operation::kSend) {
    evidence.key.key = request.header.rdma.rkey;
    evidence.address = request.header.rdma.address;
  }
  return evidence;
}

Evidence Receiver::evidence(Fault fault, uint64_t arriving) const {
  Evidence evidence{.operation = wire::Operation::kSend,
                    .wr_id = request_.header.wr_id,
                    .actual = arriving + (held_ ? filled_ : 0),
                    .allowed = request_.capacity};
  if (fault == Fault::kReceiveKey) {
    evidence.key = qp_.engine().keys().examine_local(*queue()->setup().pd, request_.list(),
                                                     IBV_ACCESS_LOCAL_WRITE);
  }
  return evidence;
}

Evidence Responder::evidence(Fault fault, const wire::RocePacket& packet) const {
  const wire::OpcodeInfo& info = *packet.info;
  Evidence evidence{.actual = packet.payload.size()};
  if (fault == Fault::kReceiveTooSmall || fault == Fault::kReceiveKey) {
    evidence = qp_.receiver().evidence(fault, packet.payload.size());
  }
  evidence.operation = info.operation;
  evidence.opcode = packet.bth->opcode;

  Target target = target_;
  if (info.atomic_eth != 0) {
    target = {packet.atomic_eth().address.get(), packet.atomic_eth().rkey.get(), sizeof(uint64_t)};
  } else if (info.reth != 0) {
    target = {packet.reth().address.get(), packet.reth().rkey.get(), packet.reth().length.get()};
  }
  evidence.address = target.address;

  const KeyTable& keys = qp_.engine().keys();
  const KeyTable::Claimant claimant = qp_.claimant(srq_number_);
  switch (fault) {
    case Fault::kRemoteKey:
    case Fault::kRemoteKeyWithImmediate:
      evidence.key = keys.examine_remote(claimant, target.rkey, target.address, target.remaining,
                                         info.operation == wire::Operation::kFlush
                                             ? right_to_flush(target.rkey)
                                             : right_for(info.operation));
      break;
    case Fault::kInvalidateRefused:
      evidence.key = keys.examine_invalidation(claimant, packet.ieth().rkey.get());
      break;
    case Fault::kOperationDisabled:
      evidence.actual = qp_.attributes().qp_access_flags;
      evidence.allowed = right_for(info.operation);
      break;
    case Fault::kBadPacketLength:
      if (info.operation == wire::Operation::kWrite) evidence.allowed = target.remaining;
      break;
    case Fault::kTooManyReads: evidence.allowed = qp_.attributes().max_dest_rd_atomic; break;
    case Fault::kUnknownSrq: evidence.actual = srq_number_; break;
    case Fault::kTargetMemory:
      keys.examine_word(claimant, target.rkey, target.address, evidence);
      break;
    default: break;
  }
  return evidence;
}

}  // namespace urnic::transport
