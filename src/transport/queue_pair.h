// A queue pair: its state machine, what happens when it fails, and the things that its requester
// and responder share.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/congestion/congestion.h"
#include "transport/diagnostics/activity.h"
#include "transport/engine.h"
#include "transport/memory/memory_hold.h"
#include "transport/requester/requester.h"
#include "transport/responder/responder.h"

namespace urnic::transport {

class QueuePair : public std::enable_shared_from_this<QueuePair> {
 public:
  /// An XRC_SEND QP has no receive parts. An XRC_RECV QP has only its domain.
  struct Setup {
    ibv_qp_type type = IBV_QPT_RC;
    ibv_qp_cap cap{};
    uint32_t flags = 0;  ///< ibv_qp_create_flags
    bool signal_all = false;
    std::shared_ptr<ProtectionDomain> pd;
    std::shared_ptr<XrcDomain> xrcd;
    std::shared_ptr<CompletionQueue> send_cq;
    std::shared_ptr<CompletionQueue> receive_cq;
    std::shared_ptr<ReceiveQueue> receives;
    Mapped<abi::SendRing> send_memory;
    uint64_t send_cookie = 0;
    /// An RSS QP has no queues, and only picks the work queue for each frame.
    std::function<QueuePair&(const wire::Packet&)> spread;
  };

  QueuePair(Engine& engine, Setup setup);
  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;
  ~QueuePair();

  // For the control path.

  /// Asynchronous events go to every listener. Only an XRC_RECV QP has more than one.
  std::vector<Notifier>& listeners() { return listeners_; }
  /// Throws abi::Error if modify() would.
  void check_modify(const ibv_qp_attr& wanted, uint32_t mask) const;
  /// `peer_mac` is needed with IBV_QP_AV.
  void modify(const ibv_qp_attr& wanted, uint32_t mask, const wire::MacAddress& peer_mac = {});
  [[nodiscard]] ibv_qp_attr query() const;
  void strip_vlan(bool strip) {
    setup_.flags &= ~IBV_QP_CREATE_CVLAN_STRIPPING;
    if (strip) setup_.flags |= IBV_QP_CREATE_CVLAN_STRIPPING;
  }
  /// The PSN at which the QP's own requests began.
  [[nodiscard]] wire::Psn first_send_psn() const { return first_send_psn_; }
  /// How many times it has been reset.
  [[nodiscard]] uint32_t incarnation() const { return incarnation_; }
  /// Keeping count is no change to the QP, so those who only read it may count too.
  [[nodiscard]] Activity& activity() const { return activity_; }
  [[nodiscard]] const Requester& requester() const { return requester_; }
  [[nodiscard]] const SendQueue& send_queue() const { return send_queue_; }
  [[nodiscard]] QpSketch sketch() const;
  void set_audience(const Audience& audience) { audience_ = audience; }
  /// The hold on the memory of the QP's program. An XRC receive QP has no memory of its own, and
  /// obeys the hold of each SRQ instead.
  void set_memory_hold(std::shared_ptr<MemoryHold> hold) {
    if (type() != IBV_QPT_XRC_RECV) memory_hold_ = std::move(hold);
  }
  void set_qkey(uint32_t qkey) { attributes_.qkey = qkey; }
  /// Hands the QP, between bursts, to another engine of the same device.
  void move_to(Engine& engine);
  void ring_doorbell() {
    if (setup_.send_cq) setup_.send_cq->prefetch_if_full();
    engine_->schedule(*this);
  }

  // For the engine.

  Ticket& ticket() { return ticket_; }
  void handle_packet(const wire::RocePacket& packet, uint32_t flow_tag);
  void handle_timeout();
  /// `blamed` says that the work request at fault already has its error completion.
  void handle_copy_failure(const FailedCopy& origin, bool blamed);
  /// Sends at most `budget` packets. True if it wants another turn.
  bool transmit(TxBatch& batch, uint32_t budget);
  void transmit_acknowledgement(TxBatch& batch);
  void raise(ibv_event_type type) const;
  /// A fault that no work request is to blame for.
  void fail(Fault fault, const Evidence& evidence = {});
  /// Has the next error completion of each half tell the program to ask for the reason.
  void expect_questions() { send_has_news_ = receive_has_news_ = true; }

  // For holds.

  MemoryHold::Waiter& waiter() { return waiter_; }
  /// Whether a hold stands in the way of the QP's next frame, turn or timeout. If so, the QP is now
  /// waiting for it. `through_srq` is the hold of the XRC SRQ that the work needs, if there is one.
  [[gnu::cold]] bool wait_if_held(MemoryHold* through_srq = nullptr);
  /// Ends the wait, and makes up for the turns and timeouts that it swallowed.
  void resume();
  /// Null unless this is an XRC receive QP, and the SRQ's memory is held.
  [[nodiscard]] MemoryHold* hold_on_srq(uint32_t srq_number) const;

  // For the requester, the responder and datagrams.

  [[nodiscard]] Engine& engine() const { return *engine_; }
  /// The time by a clock that stops while the QP's memory is held.
  [[nodiscard]] Time own_time() const { return engine_->now() - memory_hold_->time_held(); }
  /// Has handle_timeout() called by that time of the same clock.
  void wake_by_own_time(Time deadline) {
    engine_->wake_by(*this, deadline + memory_hold_->time_held());
  }
  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] wire::Qpn number() const { return number_; }
  [[nodiscard]] ibv_qp_type type() const { return setup_.type; }
  [[nodiscard]] ibv_qp_state state() const { return attributes_.qp_state; }
  [[nodiscard]] const ibv_qp_attr& attributes() const { return attributes_; }
  [[nodiscard]] const ProtectionDomain* pd() const { return setup_.pd.get(); }
  [[nodiscard]] CompletionQueue* receive_cq() const { return setup_.receive_cq.get(); }
  [[nodiscard]] const wire::RoceRoute& route() const { return route_; }
  [[nodiscard]] wire::Qpn peer_number() const { return wire::Qpn{attributes_.dest_qp_num}; }
  [[nodiscard]] bool is_reliable() const {
    return service_ == wire::Service::kRc || service_ == wire::Service::kXrc;
  }
  [[nodiscard]] bool can_receive() const { return state() >= IBV_QPS_RTR && state() < IBV_QPS_ERR; }
  [[nodiscard]] bool strips_vlan() const {
    return (setup_.flags & IBV_QP_CREATE_CVLAN_STRIPPING) != 0;
  }
  [[nodiscard]] bool allows(uint32_t access) const {
    return (attributes_.qp_access_flags & access) != 0;
  }
  [[nodiscard]] uint8_t opcode(wire::Code code) const { return wire::make_opcode(service_, code); }
  [[nodiscard]] uint32_t mtu_bytes() const { return bytes_of(attributes_.path_mtu); }
  /// An empty message takes one packet too.
  [[nodiscard]] uint32_t packets_for(uint32_t bytes) const {
    return bytes == 0 ? 1 : ((bytes - 1) >> std::countr_zero(mtu_bytes())) + 1;
  }
  void count(Counter counter) const { engine_->counters().add(counter); }

  SendQueue& send_queue() { return send_queue_; }
  Receiver& receiver() { return receiver_; }
  ReplyQueue& replies() { return replies_; }
  [[nodiscard]] const Responder& responder() const { return responder_; }
  /// The number matters only for XRC, where a wrong one gives null.
  [[nodiscard]] ReceiveQueue* receive_queue(uint32_t srq_number) const;
  /// In whose name a peer's request reaches memory. Its domain is null if the SRQ is unknown.
  [[nodiscard]] KeyTable::Claimant claimant(uint32_t srq_number) const;
  wire::Psn take_datagram_psn() { return wire::Psn(attributes_.sq_psn++); }

  struct Range {
    uint32_t offset;
    uint32_t length;
  };
  /// Checks part of a request's data before a frame is spent on it.
  bool resolve_payload(const SendRequest& request, uint32_t offset, uint32_t length,
                       Extents& extents) const;
  /// Has that part copied to `payload`, which is in the newest frame of `batch`.
  void gather_payload(const SendRequest& request, uint32_t entry, Range range,
                      const Extents& extents, uint8_t* payload, TxBatch& batch);

  /// Completes the head of the send queue, whose control segment this is.
  void complete_send(const abi::ControlSegment& control);
  /// Ends the head of the send queue with the fault, and flushes the rest.
  void fail_send(Fault fault);
  /// Refuses the peer's packet with that PSN, and stops the QP.
  void fail_request(Fault fault, wire::Psn psn, const Evidence& evidence);
  /// Records why an unreliable message was dropped, at most once a second for each reason.
  void note_drop(Fault fault, const Evidence& evidence);
  bool take_receive_news() { return std::exchange(receive_has_news_, false); }

 private:
  [[nodiscard]] bool is_connected() const {
    return type() != IBV_QPT_UD && type() != IBV_QPT_RAW_PACKET;
  }
  [[nodiscard]] bool is_sending() const { return state() == IBV_QPS_RTS || state() == IBV_QPS_SQD; }
  [[nodiscard]] bool owns_receive_queue() const {
    return setup_.receives && !setup_.receives->setup().shared;
  }
  [[nodiscard]] bool is_from_peer(const wire::RocePacket& packet) const {
    return packet.source() == peer_address_ && packet.destination() == own_address_;
  }
  void handle_cnp(const wire::RocePacket& packet);
  void connect(const wire::MacAddress& peer_mac);
  void enter_state(ibv_qp_state from);
  void reset();
  void announce_if_drained();
  StagedCompletion& stage_send(const abi::ControlSegment& control);
  Evidence evidence_of_send(Fault fault);
  void drop_stray(const wire::RocePacket& packet, Counter counter);
  void abort_send(Fault fault);
  void stop_sending();
  void enter_error();
  void flush_sends();
  void flush();

  Engine* engine_;
  Setup setup_;
  wire::Qpn number_{};
  wire::Service service_;
  ibv_qp_attr attributes_{};
  wire::RoceRoute route_;
  wire::IpAddress own_address_{};
  wire::IpAddress peer_address_{};
  mutable Activity activity_;
  bool heard_from_peer_ = false;
  wire::Psn first_send_psn_;
  uint32_t incarnation_ = 0;
  bool requests_get_odd_packet_ = false;
  SendQueue send_queue_;
  Requester requester_{*this};
  Responder responder_{*this};
  ReplyQueue replies_{*this};
  Receiver receiver_{*this};
  CongestionControl congestion_{*this};
  Ticket ticket_;
  std::shared_ptr<MemoryHold> memory_hold_ = MemoryHold::never();
  MemoryHold::Waiter waiter_{*this};
  std::vector<Notifier> listeners_;
  Audience audience_;
  Evidence failed_copy_;
  Time drops_noted_until_{};
  uint64_t drops_noted_ = 0;  ///< a bit for each fault
  bool send_has_news_ = false;
  bool receive_has_news_ = false;
};

}  // namespace urnic::transport
