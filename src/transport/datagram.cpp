#include "transport/datagram.h"

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

/// A work request's Q_Key with this bit stands for the QP's own.
constexpr uint32_t kOwnQkey = 1U << 31;

// What mlx5 reports in `sl` for a RoCEv2 datagram: the kind of header, and that it was UDP.
constexpr uint8_t kHeaderIpv6 = 1;
constexpr uint8_t kHeaderIpv4 = 2;
constexpr uint8_t kHeaderUdp = 8;

/// Places a whole message in the next receive. Null if it was dropped or failed.
StagedCompletion* deliver(QueuePair& qp, const MessageParts& parts, uint32_t needed,
                          uint32_t flow_tag) {
  ReceiveQueue* queue = qp.receiver().queue_for(0);
  const auto outcome =
      queue == nullptr ? Receiver::Outcome::kNonePosted : qp.receiver().begin(*queue, needed);
  if (outcome != Receiver::Outcome::kTaken) {
    qp.count(outcome == Receiver::Outcome::kTooSmall ? Counter::kDropReceiveTooSmall
                                                     : Counter::kOutOfBuffer);
    if (outcome == Receiver::Outcome::kTooSmall) {
      qp.failures().note_drop(Fault::kReceiveTooSmall,
                              qp.receiver().evidence(Fault::kReceiveTooSmall, needed));
    } else {
      qp.failures().note_drop(Fault::kNoReceive, {.operation = wire::Operation::kSend});
    }
    return nullptr;
  }
  if (const Fault fault = qp.receiver().fill(parts); fault != Fault::kNone) {
    const size_t length = parts[0].size() + parts[1].size() + parts[2].size();
    qp.failures().fail_request(fault, {}, qp.receiver().evidence(fault, length));
    return nullptr;
  }
  return &qp.receiver().finish(IBV_WC_RECV, flow_tag);
}

}  // namespace

/// Adds the UD packet for a request to the batch, and returns where its payload goes.
uint8_t* DatagramPart::open_packet(const SendRequest& request, const wire::RoceRoute& route,
                                   TxBatch& batch) {
  const abi::DatagramSegment& destination = request.header.datagram;
  const PacketHead head{.opcode = wire::make_opcode(wire::Service::kUd, request.kind().only),
                        .destination = wire::Qpn{destination.qp_number},
                        .psn = next_psn_,
                        .solicited = request.has(IBV_SEND_SOLICITED)};
  next_psn_ += 1;
  const OpenPacket packet = batch.add_roce(qp_, route, head, request.control().length);
  const uint32_t qkey =
      (destination.qkey & kOwnQkey) != 0 ? qp_.attributes().qkey : destination.qkey;
  packet.set(packet.info.deth, wire::Deth{wire::Be32(qkey), 0, wire::Be24(value_of(qp_.number()))});
  packet.set(packet.info.immediate, request.control().operand);
  return packet.payload();
}

Fault DatagramPart::send_head(TxBatch& batch, LastRoute& last) {
  const SendQueue::Position head = qp_.send_queue().head();
  SendRequest request;
  if (const Fault fault = qp_.send_queue().fetch(head, request); fault != Fault::kNone)
    return fault;

  const Port& port = qp_.engine().port();
  const uint32_t length = request.control().length;
  const bool is_raw = qp_.type() == IBV_QPT_RAW_PACKET;
  if (is_raw ? length < sizeof(wire::EthernetHeader) || length > port.max_frame_bytes()
             : length > bytes_of(port.active_mtu())) {
    return Fault::kMessageTooLong;
  }
  Extents extents;
  if (!qp_.sender().resolve_payload(request, 0, length, extents)) return Fault::kLocalKey;

  uint8_t* payload = nullptr;
  if (is_raw) {
    TxBatch::Frame& frame = batch.add_raw(qp_, length);
    frame.wants_checksums = request.has(IBV_SEND_IP_CSUM);
    payload = frame.data;
  } else {
    const abi::AddressVector& vector = request.header.datagram.vector;
    if (!last.route || std::memcmp(&vector, &last.vector, sizeof(vector)) != 0) {
      last = {vector, port.route_for(vector)};
    }
    if (!last.route) return Fault::kBadEntry;
    payload = open_packet(request, *last.route, batch);
  }
  qp_.sender().gather_payload(request, {head.entry, 0, length}, extents, payload, batch);
  qp_.sender().complete(request.control());
  return Fault::kNone;
}

bool DatagramPart::transmit(TxBatch& batch, uint32_t budget) {
  SendQueue& queue = qp_.send_queue();
  LastRoute last{};
  for (; qp_.state() == IBV_QPS_RTS && queue.has(queue.head().entry); --budget) {
    if (budget == 0) return true;
    if (const Fault fault = send_head(batch, last); fault != Fault::kNone)
      qp_.failures().fail_send(fault);
  }
  return false;
}

void DatagramPart::handle_packet(const wire::RocePacket& packet, uint32_t flow_tag) {
  if (packet.deth().qkey.get() != qp_.attributes().qkey) {
    qp_.count(Counter::kDropBadQkey);
    return qp_.failures().note_drop(Fault::kWrongQkey,
                                    {.operation = wire::Operation::kSend,
                                     .actual = packet.deth().qkey.get(),
                                     .allowed = qp_.attributes().qkey,
                                     .source = packet.source(),
                                     .source_qp = wire::Qpn{packet.deth().source_qp.get()}});
  }

  static constexpr std::array<uint8_t, kGrhBytes> kZeros{};
  const wire::Bytes ip = packet.ip_header();
  const MessageParts parts{wire::Bytes(kZeros).first(kGrhBytes - ip.size()), ip, packet.payload};
  StagedCompletion* staged = deliver(qp_, parts, kGrhBytes + packet.payload.size(), flow_tag);
  if (staged == nullptr) return;

  staged->solicited = packet.bth->solicited();
  abi::Completion& completion = staged->completion;
  completion.source_qp = packet.deth().source_qp.get();
  completion.service_level = kHeaderUdp | (packet.is_ipv6() ? kHeaderIpv6 : kHeaderIpv4);
  completion.flags = IBV_WC_GRH;
  if (packet.info->immediate != 0) {
    completion.flags |= IBV_WC_WITH_IMM;
    completion.operand = std::bit_cast<uint32_t>(packet.immediate());
  }
}

[[gnu::flatten]] void receive_frame(QueuePair& qp, const RawFrame& frame) {
  MemoryHold::Waiter& waiter = qp.hold_waiter();
  if (qp.engine().has_holds() && waiter.wait_if_held()) return waiter.awaited()->keep(qp, frame);
  qp.activity().received.add(frame.bytes.size());
  if (!qp.can_receive()) return qp.count(Counter::kDropQpNotReady);
  MessageParts parts{frame.bytes};
  uint16_t vlan = 0;
  wire::Bytes rest = frame.bytes;
  const auto* ethernet = wire::take<wire::EthernetHeader>(rest);
  const auto* tag = wire::take<wire::VlanTag>(rest);
  const bool strips_vlan = (qp.setup().flags & IBV_QP_CREATE_CVLAN_STRIPPING) != 0;
  if (strips_vlan && ethernet != nullptr && tag != nullptr &&
      ethernet->ether_type.get() == wire::kEtherTypeVlan) {
    constexpr size_t kTagStart = offsetof(wire::EthernetHeader, ether_type);
    parts = {frame.bytes.first(kTagStart), frame.bytes.subspan(kTagStart + sizeof(wire::VlanTag))};
    vlan = tag->control.get();
  }
  if (StagedCompletion* staged = deliver(qp, parts, 0, frame.flow_tag)) {
    staged->completion.vlan = vlan;
    staged->completion.flags = frame.checksums_are_right ? IBV_WC_IP_CSUM_OK : 0;
  }
}

}  // namespace urnic::transport
