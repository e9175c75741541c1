// A queue pair. This class is what every type has: the attributes, the state machine, and the
// checks that each packet must pass. The work is done by its parts, which are all inside the
// object:
//
//   Sender, Receiver   the send queue, and the receive that is being filled
//   Failures           what a fault does to the QP, and who is told
//   ConnectedPart      for RC, UC and XRC: requester, responder and congestion control
//   DatagramPart       for UD and raw packet QPs, in place of a ConnectedPart
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "transport/datagram.h"
#include "transport/diagnostics/activity.h"
#include "transport/engine.h"
#include "transport/memory/memory_hold.h"
#include "transport/qp/connected_part.h"
#include "transport/qp/failures.h"
#include "transport/qp/receiver.h"
#include "transport/qp/sender.h"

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

  // What it is.

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] wire::Qpn number() const { return number_; }
  [[nodiscard]] ibv_qp_type type() const { return setup_.type; }
  [[nodiscard]] bool is_reliable() const {
    return service_ == wire::Service::kRc || service_ == wire::Service::kXrc;
  }
  [[nodiscard]] const ProtectionDomain* pd() const { return setup_.pd.get(); }
  [[nodiscard]] CompletionQueue* receive_cq() const { return setup_.receive_cq.get(); }

  // Its state and attributes.

  [[nodiscard]] ibv_qp_state state() const { return attributes_.qp_state; }
  [[nodiscard]] bool can_send() const { return state() == IBV_QPS_RTS || state() == IBV_QPS_SQD; }
  [[nodiscard]] bool can_receive() const {
    return can_send() || state() == IBV_QPS_RTR || state() == IBV_QPS_SQE;
  }
  /// As they were set. query() has the PSNs that the QP has since reached.
  [[nodiscard]] const ibv_qp_attr& attributes() const { return attributes_; }
  [[nodiscard]] ibv_qp_attr query() const;
  /// Throws abi::Error if modify() would.
  void check_modify(const ibv_qp_attr& wanted, uint32_t mask) const;
  /// `peer_mac` is needed with IBV_QP_AV.
  void modify(const ibv_qp_attr& wanted, uint32_t mask, const wire::MacAddress& peer_mac = {});
  void set_qkey(uint32_t qkey) { attributes_.qkey = qkey; }
  void strip_vlan(bool strip) {
    setup_.flags &= ~IBV_QP_CREATE_CVLAN_STRIPPING;
    if (strip) setup_.flags |= IBV_QP_CREATE_CVLAN_STRIPPING;
  }

  // Its history.

  /// How many times it has been reset.
  [[nodiscard]] uint32_t incarnation() const { return incarnation_; }
  /// The PSN at which the QP's own requests began.
  [[nodiscard]] wire::Psn first_send_psn() const { return first_send_psn_; }
  /// The PSN of the oldest packet that awaits an answer, or else of the next new packet.
  [[nodiscard]] wire::Psn unacknowledged_psn() const;
  /// Keeping count is no change to the QP, so those who only read it may count too.
  [[nodiscard]] Activity& activity() const { return activity_; }
  [[nodiscard]] QpSketch sketch() const;
  /// Adds one to a counter of the device.
  void count(Counter counter) const { engine_->counters().add(counter); }

  // Its events and failures.

  /// Asynchronous events go to every listener. Only an XRC_RECV QP has more than one.
  std::vector<Notifier>& listeners() { return listeners_; }
  void set_recipient(const Recipient& recipient) { recipient_ = recipient; }
  /// Stops the QP for a fault that no work request is to blame for.
  void fail(Fault fault, const Evidence& evidence = {}) { failures_.fail(fault, evidence); }

  /// A program may poll either CQ while it waits for a peer to write to its memory.
  void note_remote_write() const {
    if (setup_.send_cq) setup_.send_cq->note_news();
    if (setup_.receive_cq) setup_.receive_cq->note_news();
  }

  // The hold on its program's memory.

  /// An XRC receive QP has no memory of its own. It obeys the hold of each SRQ instead, and its own
  /// hold is only for its stalls.
  void set_memory_hold(std::shared_ptr<MemoryHold> hold) {
    if (type() != IBV_QPT_XRC_RECV) memory_hold_ = std::move(hold);
  }
  [[nodiscard]] MemoryHold& memory_hold() const { return *memory_hold_; }
  MemoryHold::Waiter& hold_waiter() { return hold_waiter_; }

  // The checker.

  /// Null unless its context is checked. For an XRC receive QP, that is the first checked context
  /// to open it, while the shadows are those of each SRQ's context.
  [[nodiscard]] const ContextCheck* check() const { return check_.get(); }
  void set_check(const std::shared_ptr<ContextCheck>& check);

  // Its engine, and the work that the engine gives it.

  [[nodiscard]] Engine& engine() const { return *engine_; }
  EngineLinks& links() { return links_; }
  /// Hands the QP to another engine of the same device. Both are between bursts.
  void move_to(Engine& engine);
  void ring_doorbell() {
    if (setup_.send_cq) setup_.send_cq->prefetch_if_full();
    engine_->scheduler().schedule(*this);
  }
  void handle_packet(const wire::RocePacket& packet, uint32_t flow_tag);
  /// After handle_packet() has not dropped `accepted`, takes those packets of the rest of its run
  /// that need only be placed. Returns how many that was.
  uint32_t continue_run(const wire::RocePacket& accepted, PacketRun& run);
  void handle_timeout();
  /// Sends at most `budget` packets. True if it wants another turn.
  bool transmit(TxBatch& batch, uint32_t budget);
  void transmit_acknowledgement(TxBatch& batch);

  // Its parts.

  SendQueue& send_queue() { return sender_.queue(); }
  [[nodiscard]] const SendQueue& send_queue() const { return sender_.queue(); }
  Sender& sender() { return sender_; }
  Receiver& receiver() { return receiver_; }
  Failures& failures() { return failures_; }
  /// Null for a UD or raw packet QP.
  ConnectedPart* connected() { return std::get_if<ConnectedPart>(&part_); }
  [[nodiscard]] const ConnectedPart* connected() const {
    return std::get_if<ConnectedPart>(&part_);
  }

 private:
  // These two change the state: a fault stops the QP, and the last completion drains it.
  friend Failures;
  friend Sender;

  void enter_state(ibv_qp_state from);
  void enter_ready_to_send(ibv_qp_state from);
  void enter_send_error();
  void enter_error();
  void reset();
  void announce_if_drained();
  [[gnu::noinline]] void flush();

  Engine* engine_;
  Setup setup_;
  wire::Qpn number_{};
  wire::Service service_;
  ibv_qp_attr attributes_{};
  mutable Activity activity_;
  wire::Psn first_send_psn_;
  uint32_t incarnation_ = 0;
  Sender sender_;
  EngineLinks links_{*this};
  std::shared_ptr<MemoryHold> memory_hold_ = MemoryHold::never();
  // Not behind a pointer, which every packet would have to follow.
  std::variant<DatagramPart, ConnectedPart> part_{std::in_place_type<DatagramPart>, *this};
  Receiver receiver_{*this};
  MemoryHold::Waiter hold_waiter_{*this};
  std::vector<Notifier> listeners_;
  Recipient recipient_;
  Failures failures_{*this};
  std::shared_ptr<ContextCheck> check_;
};

}  // namespace urnic::transport
