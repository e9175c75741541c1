#include "ctrl/explain/incident_text.h"

#include <fmt/format.h>

#include "abi/capacity.h"
#include "abi/work_queue.h"
#include "transport/qp_transitions.h"

namespace urnic::ctrl {
namespace {

using transport::Evidence;
using transport::Fault;
using transport::Incident;
using transport::KeyFinding;
using transport::QpSketch;

std::string qp_name(wire::Qpn number) { return fmt::format("QP {:#x}", value_of(number)); }

std::string peer_name(const QpSketch& qp) {
  return qp.peer_address.to_string() + ' ' + qp_name(qp.peer_number);
}

std::string_view work_name(const Evidence& evidence) {
  const std::string_view name = wire::operation_info(evidence.operation).name;
  if (!name.empty()) return name;
  const abi::WorkOpcode& work = abi::work_opcode(evidence.opcode);
  const bool is_local = work.qp_types != 0 && work.bth_code == abi::WorkOpcode::kNoPacket;
  return is_local ? work.name : "request";
}

std::string rights_named(uint64_t access) {
  constexpr std::pair<uint32_t, std::string_view> kRights[] = {
      {IBV_ACCESS_LOCAL_WRITE, "IBV_ACCESS_LOCAL_WRITE"},
      {IBV_ACCESS_REMOTE_WRITE, "IBV_ACCESS_REMOTE_WRITE"},
      {IBV_ACCESS_REMOTE_READ, "IBV_ACCESS_REMOTE_READ"},
      {IBV_ACCESS_REMOTE_ATOMIC, "IBV_ACCESS_REMOTE_ATOMIC"},
      {IBV_ACCESS_MW_BIND, "IBV_ACCESS_MW_BIND"}};
  std::string names;
  for (const auto& [right, name] : kRights) {
    if ((access & right) != 0) names.append(names.empty() ? "" : " and ") += name;
  }
  return names;
}

std::string range_problem(const KeyFinding& key, std::string_view what) {
  const uint64_t offset = key.address - key.start;
  const std::string miss =
      key.address < key.start ? fmt::format("starts {} bytes before it", key.start - key.address)
      : offset > key.size     ? fmt::format("starts {} bytes past it", offset - key.size)
                          : fmt::format("ends {} bytes past it", key.length - (key.size - offset));
  return fmt::format("covers {} bytes at {:#x}, and the {} of {} bytes at {:#x} {}", key.size,
                     key.start, what, key.length, key.address, miss);
}

std::string key_problem(const KeyFinding& key, std::string_view what, Reader reader) {
  using enum KeyFinding::Problem;
  switch (key.problem) {
    case kOtherContext:
      if (reader == Reader::kOperator) return "belongs to another context or process than the QP";
      [[fallthrough]];
    case kNoSuchKey: return "is no key of this context: it is wrong, or has been deregistered";
    case kOtherDomain: return "belongs to another protection domain than the QP";
    case kStaleTag: return fmt::format("is out of date: the window's key is now {:#x}", key.other);
    case kIsWindow: return "is a window's, and a local buffer needs a region's lkey";
    case kNotWindow: return "is a region's, and only a window can be bound";
    case kNotType2: return "is not a type 2 window's, and only those can be invalidated";
    case kUnbound: return "names a window that is not bound, or has been invalidated";
    case kOtherQp: return fmt::format("names a window that is bound to QP {:#x}", key.other);
    case kMissingRight: return "lacks " + rights_named(key.other);
    case kOutOfRange: return range_problem(key, what);
    case kNullRegion: return "is the null region's, which takes no atomics";
    case kStillBound: return "names a type 2 window that is still bound; invalidate it first";
    case kEmptyBind: return "names a type 2 window, which cannot be bound to 0 bytes";
    case kZeroBasedType1: return "names a type 1 window, which cannot be IBV_ACCESS_ZERO_BASED";
    case kNone: break;
  }
  return "does not allow it";
}

std::string entry_problem(const Incident& incident) {
  const Evidence& evidence = incident.evidence;
  if ((evidence.allowed & 1U << incident.qp.type) == 0) {
    return fmt::format("a {} QP cannot do this (opcode {})", transport::name_of(incident.qp.type),
                       evidence.opcode);
  }
  return incident.qp.type == IBV_QPT_UD ? "the source GID of its address handle has left the table"
                                        : "its entry in the send queue has been overwritten";
}

std::string length_problem(const Incident& incident) {
  const Evidence& evidence = incident.evidence;
  if (evidence.allowed == sizeof(uint64_t)) {
    return fmt::format("its buffer has {} bytes, and an atomic's must have 8", evidence.actual);
  }
  if (evidence.actual <= evidence.allowed) {
    return fmt::format("{} bytes are less than an Ethernet header", evidence.actual);
  }
  return fmt::format("{} bytes are more than the {} that {}", evidence.actual, evidence.allowed,
                     incident.qp.type == IBV_QPT_UD ? "fit the port's MTU; UD sends one packet"
                     : incident.qp.type == IBV_QPT_RAW_PACKET ? "a frame may have"
                                                              : "a message may have");
}

std::string packet_problem(const Incident& incident) {
  const Evidence& evidence = incident.evidence;
  if (evidence.operation == wire::Operation::kWrite && evidence.actual <= incident.qp.mtu_bytes &&
      evidence.actual > evidence.allowed) {
    return fmt::format("a packet has {} bytes, and the WRITE only {} more", evidence.actual,
                       evidence.allowed);
  }
  return fmt::format(
      "a packet of {} bytes does not fit this QP's path_mtu of {}; both ends need the same",
      evidence.actual, incident.qp.mtu_bytes);
}

std::string receive_problem(const Incident& incident) {
  const Evidence& evidence = incident.evidence;
  if (incident.qp.type == IBV_QPT_RAW_PACKET) {
    return fmt::format("the receive (wr_id {:#x}) holds {} bytes, and the frame has {}",
                       evidence.wr_id.value_or(0), evidence.allowed, evidence.actual);
  }
  const bool is_ud = incident.qp.type == IBV_QPT_UD;
  return fmt::format("the receive (wr_id {:#x}) holds {} bytes, and the message {} {}{}",
                     evidence.wr_id.value_or(0), evidence.allowed, is_ud ? "needs" : "has at least",
                     evidence.actual, is_ud ? ", of which 40 are for the GRH" : "");
}

std::string memory_problem(const Evidence& evidence) {
  const std::string bytes =
      fmt::format("the {} bytes at {:#x} are registered, but ", evidence.actual, evidence.address);
  switch (evidence.extent_kind) {
    case transport::ExtentKind::kLost:
      return bytes +
             "their pages were unmapped and could not be kept, or the context that registered them "
             "has been closed; keep both until the region is deregistered";
    case transport::ExtentKind::kShared:
      return bytes + "their file has been truncated, or its file system is full";
    case transport::ExtentKind::kCopied: break;
  }
  return bytes + "are no longer mapped, or are protected; keep memory until it is deregistered";
}

/// The reason for a fault that the QP found by itself.
std::string own_reason(const Incident& incident, Reader reader) {
  const Evidence& evidence = incident.evidence;
  const auto key = [&](std::string_view name, std::string_view what) {
    return fmt::format("{} {:#x} {}", name, evidence.key.key,
                       key_problem(evidence.key, what, reader));
  };
  if (evidence.program_has_ended) return "its program has ended";
  switch (incident.fault) {
    case Fault::kBadEntry: return entry_problem(incident);
    case Fault::kMessageTooLong: return length_problem(incident);
    case Fault::kLocalKey: return key("lkey", "buffer");
    case Fault::kReceiveKey:
      return fmt::format("in the receive (wr_id {:#x}), {}", evidence.wr_id.value_or(0),
                         key("lkey", "buffer"));
    case Fault::kBindRefused: return key("key", "window");
    case Fault::kRemoteKey:
    case Fault::kRemoteKeyWithImmediate:
      if (evidence.key.problem == KeyFinding::Problem::kNone) return "persistence is not supported";
      return key("rkey", "request");
    case Fault::kInvalidateRefused: return key("the key to invalidate,", "request");
    case Fault::kLocalMemory:
    case Fault::kReceiveMemory:
    case Fault::kTargetMemory: return memory_problem(evidence);
    case Fault::kOpcodeOutOfOrder:
      return fmt::format("opcode {:#04x} cannot follow the packet before it", evidence.opcode);
    case Fault::kBadPacketLength: return packet_problem(incident);
    case Fault::kOperationDisabled:
      return fmt::format("the QP's qp_access_flags ({:#x}) lack {}", evidence.actual,
                         rights_named(evidence.allowed));
    case Fault::kMisalignedAtomic:
      return fmt::format("address {:#x} is not a multiple of 8", evidence.address);
    case Fault::kTooManyReads:
      return fmt::format(
          "more READs and atomics are open than max_dest_rd_atomic, which is {}; "
          "the sender's max_rd_atomic must not be higher",
          evidence.allowed);
    case Fault::kUnknownSrq: return fmt::format("the XRC domain has no SRQ {:#x}", evidence.actual);
    case Fault::kReceiveTooSmall: return receive_problem(incident);
    case Fault::kCqOverrun:
      return fmt::format("its CQ of {} entries overflowed; poll it sooner, or make it larger",
                         evidence.allowed);
    case Fault::kNoReceive:
      return incident.qp.has_srq ? "no receive is posted on its SRQ" : "no receive is posted";
    case Fault::kWrongQkey:
      return fmt::format("{} {} sent {}, and this QP's is {:#x}", evidence.source.to_string(),
                         qp_name(evidence.source_qp),
                         reader == Reader::kOperator ? fmt::format("Q_Key {:#x}", evidence.actual)
                                                     : "another Q_Key",
                         evidence.allowed);
    case Fault::kNotReady: return "the QP is still in INIT, and receives only from RTR on";
    case Fault::kWrongPeer:
      return fmt::format(
          "it came from {}, and this QP connects {} to {}; check sgid_index and dgid",
          evidence.source.to_string(), incident.qp.address.to_string(),
          incident.qp.peer_address.to_string());
    case Fault::kForcedStatus:
      return fmt::format("wr_id {:#x} was completed with status {} on command",
                         evidence.wr_id.value_or(0), evidence.actual);
    default: return std::string(info_of(incident.fault).explanation);
  }
}

std::string port_problem(const Surroundings::Port& port) {
  return fmt::format("the port of {} is down{}", port.device,
                     port.is_switched_on ? "" : ", on command");
}

/// The part of an explanation that comes from looking at the other end.
class PeerView {
 public:
  PeerView(const Incident& incident, const Surroundings& around, Reader reader)
      : qp_(incident.qp), around_(around), reader_(reader) {}

  /// Why nothing came back. Empty if the peer is not the daemon's to see.
  [[nodiscard]] std::string why_no_answer() const {
    if (!around_.own_port.is_up) return port_problem(around_.own_port);
    if (!around_.peer_port) return other_peer_hint("");
    if (!around_.peer_port->is_up) return port_problem(*around_.peer_port);
    if (around_.peer_was_destroyed) return "that QP has been destroyed, or its program has ended";
    if (!around_.peer) {
      return fmt::format("{} has no {}{}", around_.peer_port->device, qp_name(qp_.peer_number),
                         around_.other_peer ? other_peer_hint("; ")
                                            : "; it has been destroyed, or dest_qp_num is wrong");
    }
    const std::string problem = peer_problem(*around_.peer);
    if (!problem.empty()) return problem + other_peer_hint("; ");
    if (!around_.fabric_trouble.empty()) {
      return fmt::format("both ends are set up alike, but {}; see `urnic fabric`",
                         around_.fabric_trouble);
    }
    return "both ends are set up alike, so packets are being lost; see `urnic stats` and `urnic "
           "flow list`";
  }

  /// What the peer found when it stopped.
  [[nodiscard]] std::string refusal() const {
    if (!around_.peer_incident) return {};
    const Incident& theirs = *around_.peer_incident;
    if (!may_see(theirs.qp) && !theirs.evidence.program_has_ended) {
      return std::string(info_of(theirs.fault).explanation);
    }
    return theirs.fault == Fault::kBadPacketLength && theirs.qp.mtu_bytes != qp_.mtu_bytes
               ? mtu_mismatch(theirs.qp)
               : own_reason(theirs, reader_);
  }

  [[nodiscard]] std::string mtu_mismatch(const QpSketch& peer) const {
    return fmt::format("path_mtu is {} here and {} there; both ends need the same", qp_.mtu_bytes,
                       peer.mtu_bytes);
  }

 private:
  [[nodiscard]] bool may_see(const QpSketch& other) const {
    // A process in another PID namespace has no pid here.
    const bool is_same_process =
        other.recipient.context == qp_.recipient.context ||
        (other.recipient.pid > 0 && other.recipient.pid == qp_.recipient.pid);
    return is_same_process || (reader_ == Reader::kOperator && !around_.peer_is_foreign);
  }

  [[nodiscard]] std::string peer_problem(const QpSketch& peer) const {
    const auto told = [&](const std::string& value, const char* instead) {
      return may_see(peer) ? value : instead;
    };
    if (peer.type != (qp_.type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : qp_.type)) {
      return fmt::format("that QP is of type {}", transport::name_of(peer.type));
    }
    if (peer.state < IBV_QPS_RTR) {
      return fmt::format("that QP is still in {}, and receives only from RTR on",
                         transport::name_of(peer.state));
    }
    if (peer.state == IBV_QPS_ERR) {
      const std::string why = refusal();
      return "that QP is in the error state" + (why.empty() ? "" : ", because " + why);
    }
    if (peer.peer_address != qp_.address) {
      return fmt::format("wrong GID: this QP sends from {}, and that one's dgid is {}",
                         qp_.address.to_string(), told(peer.peer_address.to_string(), "another"));
    }
    if (peer.address != qp_.peer_address) {
      return fmt::format("wrong GID: that QP's sgid_index names {}",
                         told(peer.address.to_string(), "another address"));
    }
    if (peer.peer_number != qp_.number) {
      return fmt::format("that QP's dest_qp_num is {}, so its answers do not come to this one",
                         told(fmt::format("{:#x}", value_of(peer.peer_number)), "another"));
    }
    if (peer.first_receive_psn != qp_.first_send_psn) {
      return fmt::format("wrong PSN: this QP's sq_psn is {:#x}, and that one's rq_psn is {}",
                         qp_.first_send_psn.value(),
                         told(fmt::format("{:#x}", peer.first_receive_psn.value()), "another"));
    }
    return peer.mtu_bytes != qp_.mtu_bytes ? mtu_mismatch(peer) : "";
  }

  [[nodiscard]] std::string other_peer_hint(std::string_view separator) const {
    if (!around_.other_peer || !may_see(around_.other_peer->qp)) return {};
    const QpSketch& other_peer = around_.other_peer->qp;
    return fmt::format("{}{} {} on {} is connected to this one, so {} is probably wrong", separator,
                       other_peer.address.to_string(), qp_name(other_peer.number),
                       around_.other_peer->device,
                       other_peer.address == qp_.peer_address ? "dest_qp_num" : "dgid");
  }

  const QpSketch& qp_;
  const Surroundings& around_;
  Reader reader_;
};

std::string tries(unsigned retries) {
  return retries == 0 ? "1 try" : fmt::format("{} tries", retries + 1);
}

std::string with_cause(std::string line, const std::string& cause) {
  return cause.empty() ? std::move(line) : line + ": " + cause;
}

/// For a peer that the daemon cannot ask.
std::string likely_causes(const Incident& incident) {
  const Evidence& evidence = incident.evidence;
  if (incident.fault == Fault::kPeerOperationalError) return "check the lkey of its receive";
  if (incident.fault == Fault::kPeerInvalidRequest) {
    return fmt::format(
        "check its qp_access_flags and max_dest_rd_atomic, that its path_mtu is {}, "
        "and that a receive holds {} bytes",
        incident.qp.mtu_bytes, evidence.actual);
  }
  if (evidence.operation == wire::Operation::kSend) return "check the key to invalidate";
  return fmt::format("check that rkey {:#x} covers {} bytes at {:#x}, and has the right",
                     evidence.key.key, evidence.actual, evidence.address);
}

}  // namespace

std::string explain(const Incident& incident, const Surroundings& around, Reader reader) {
  const QpSketch& qp = incident.qp;
  const Evidence& evidence = incident.evidence;
  const PeerView peer(incident, around, reader);
  const std::string name = qp_name(qp.number);
  const std::string work =
      fmt::format("{} {}{}", name, work_name(evidence),
                  evidence.wr_id ? fmt::format(" (wr_id {:#x})", *evidence.wr_id) : "");
  const bool is_raw = qp.type == IBV_QPT_RAW_PACKET;
  if (incident.is_drop) {
    return fmt::format("{} {} dropped: {}", name, is_raw ? "frame" : work_name(evidence),
                       own_reason(incident, reader));
  }
  switch (incident.fault) {
    case Fault::kRetriesExhausted:
      return with_cause(fmt::format("{} retries exhausted: {} to {} got no answer", name,
                                    tries(qp.retry_count), peer_name(qp)),
                        peer.why_no_answer());
    case Fault::kRnrRetriesExhausted:
      return fmt::format(
          "{} RNR retries exhausted: {} found no receive posted at {}; post one "
          "first, or raise rnr_retry from {} (7 waits for ever)",
          name, tries(qp.rnr_retry), peer_name(qp), qp.rnr_retry);
    case Fault::kBadResponse:
      return fmt::format("{} failed: the response of {} does not fit it: {}", work, peer_name(qp),
                         around.peer && around.peer->mtu_bytes != qp.mtu_bytes
                             ? peer.mtu_mismatch(*around.peer)
                             : fmt::format("check that its path_mtu is {} too", qp.mtu_bytes));
    default: break;
  }
  if (info_of(incident.fault).is_peers_nak) {
    return fmt::format("{} was refused by {}: {}", work, peer_name(qp),
                       around.peer_incident ? peer.refusal() : likely_causes(incident));
  }
  const std::string reason = own_reason(incident, reader);
  if (info_of(incident.fault).blames_no_request) return fmt::format("{} failed: {}", name, reason);
  if (!info_of(incident.fault).nak) return fmt::format("{} failed: {}", work, reason);
  // Nothing goes back to the sender of a frame or a datagram, so only the receive has failed.
  if (is_raw || qp.type == IBV_QPT_UD) return fmt::format("{} receive failed: {}", name, reason);
  return fmt::format("{} {} refused: {}", name, work_name(evidence), reason);
}

}  // namespace urnic::ctrl
