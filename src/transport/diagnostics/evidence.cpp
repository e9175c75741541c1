// Gathers the evidence for a fault. It runs only after a check has failed, and works the details
// out again, so that the checks on the packet path carry nothing for it.

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

uint32_t right_for(wire::Operation operation) {
  switch (wire::operation_info(operation).access) {
    case wire::Access::kRead: return IBV_ACCESS_REMOTE_READ;
    case wire::Access::kWrite: return IBV_ACCESS_REMOTE_WRITE;
    case wire::Access::kAtomic: return IBV_ACCESS_REMOTE_ATOMIC;
    case wire::Access::kNone: break;
  }
  return 0;
}

}  // namespace

Evidence Sender::evidence(Fault fault, const Evidence& failed_copy) {
  if (!queue_.has(queue_.head().entry)) return {};
  SendRequest request;
  const bool is_whole = queue_.fetch(queue_.head(), request) == Fault::kNone;
  const abi::ControlSegment& control = request.control();
  const WorkKind& kind = request.kind();
  Evidence evidence =
      fault == Fault::kLocalMemory ? failed_copy : Evidence{.actual = control.length};
  evidence.operation = kind.operation;
  evidence.opcode = control.opcode;
  evidence.wr_id = control.wr_id;

  const KeyTable& keys = qp_.engine().keys();
  if (fault == Fault::kLocalKey && is_whole) {
    const bool is_target =
        abi::work_opcode(control.opcode).buffers == abi::WorkOpcode::Buffers::kTarget;
    evidence.key =
        keys.examine_local(*qp_.pd(), request.list, is_target ? IBV_ACCESS_LOCAL_WRITE : 0);
  } else if (fault == Fault::kBindRefused) {
    evidence.key = control.opcode == IBV_WR_BIND_MW
                       ? keys.examine_bind({qp_.pd(), qp_.number()}, request.header.bind)
                       : keys.examine_invalidation({qp_.pd(), qp_.number()}, control.operand,
                                                   KeyTable::Invalidator::kOwner);
  } else if (fault == Fault::kMessageTooLong) {
    const Port& port = qp_.engine().port();
    evidence.allowed = kind.moves_one_word()              ? sizeof(uint64_t)
                       : qp_.type() == IBV_QPT_UD         ? bytes_of(port.active_mtu())
                       : qp_.type() == IBV_QPT_RAW_PACKET ? port.max_frame_bytes()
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
  const KeyTable::Claimant claimant = qp_.receiver().claimant(srq_number_);
  switch (fault) {
    case Fault::kRemoteKey:
    case Fault::kRemoteKeyWithImmediate:
      evidence.key = keys.examine_remote(claimant, target.rkey, target.address, target.remaining,
                                         info.operation == wire::Operation::kFlush
                                             ? right_to_flush(target.rkey)
                                             : right_for(info.operation));
      break;
    case Fault::kInvalidateRefused:
      evidence.key = keys.examine_invalidation(claimant, packet.ieth().rkey.get(),
                                               KeyTable::Invalidator::kPeer);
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
      keys.examine_word(claimant, target.rkey, target.address, qp_.engine().dma(), evidence);
      break;
    default: break;
  }
  return evidence;
}

}  // namespace urnic::transport
