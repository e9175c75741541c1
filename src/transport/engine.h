// One device's transport, with no socket, clock or DPDK in it. One thread drives it:
//
//   set_time(), then handle_packet() for each packet of a burst, then settle();
//   handle_timeouts(); poll_transmit() while has_work().
//
// Copies and completions are held back until settle(), which makes the copies and then publishes
// the completions. Queue pairs and keys may be made, changed or destroyed only between bursts.
//
// A device that spans several threads has an engine for each. They share the port and the tables of
// numbers and keys, which may change only while all of them are between bursts.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "transport/congestion/congestion_settings.h"
#include "transport/diagnostics/fault.h"
#include "transport/diagnostics/incident.h"
#include "transport/memory/memory_keys.h"
#include "transport/number_table.h"
#include "transport/port.h"
#include "transport/queues/completion_queue.h"
#include "transport/requester/send_window.h"
#include "transport/timeouts.h"
#include "transport/tx_batch.h"
#include "wire/packet.h"

namespace urnic::transport {

class ReceiveQueue;

/// A completion that waits for the copies before it.
struct StagedCompletion {
  abi::Completion completion;
  CompletionQueue* cq;
  QueuePair* qp;
  bool is_receive;
  bool solicited;
  bool silent;  ///< unsignalled, so published only if it turns into an error
};

/// A reply that a queue pair still owed when it was destroyed or reset.
struct FinalReply {
  wire::RoceRoute route;
  PacketHead head;
  wire::Aeth aeth;
  uint64_t original;  ///< the result of an atomic
};

/// A queue pair's place in the engine's lists. Nodes move between lists, so that nothing is
/// allocated on the packet path.
struct Ticket {
  using Queue = std::list<QueuePair*>;
  using Timers = std::multimap<Time, QueuePair*>;

  struct Node {
    Queue parked;  ///< holds the node while it is in no queue
    Queue::iterator position;
  };

  Node turn;
  Node acknowledgement;
  Timers::node_type parked_timer;
  Timers::iterator timer;
};

class Engine {
 public:
  struct Setup {
    Port port;
    uint32_t first_qp_number = NumberTable<QueuePair>::kLowest;
    uint32_t key_seed = 1;
    CongestionSettings congestion{};
  };

  explicit Engine(Setup setup);
  /// Another engine for the same device.
  [[nodiscard]] std::unique_ptr<Engine> make_sibling() const;

  void set_time(Time now) { now_ = now; }

  /// Takes a packet that was addressed to this port and whose ICRC is right. Its bytes must stay
  /// in place until settle().
  void handle_packet(const wire::RocePacket& packet, uint32_t flow_tag = 0);
  void settle();
  void handle_timeouts();

  /// Fills `batch` with finished frames, and settles.
  void poll_transmit(TxBatch& batch);
  [[nodiscard]] bool has_work() const {
    return !turns_.empty() || !acknowledgements_.empty() || !final_replies_.empty();
  }
  /// May be earlier than the first timer that is really running.
  [[nodiscard]] Time next_deadline() const {
    return timers_.empty() ? kNever : timers_.begin()->first;
  }

  [[nodiscard]] Time now() const { return now_; }
  [[nodiscard]] const Port& port() const { return tables_->port; }
  Port& port() { return tables_->port; }
  [[nodiscard]] const CongestionSettings& congestion() const { return setup_.congestion; }
  Counters& counters() { return counters_; }
  KeyTable& keys() { return tables_->keys; }
  DmaQueue& dma() { return dma_; }
  NumberTable<QueuePair>& qps() { return tables_->qps; }
  NumberTable<ReceiveQueue>& xrc_srqs() { return tables_->xrc_srqs; }

  /// Has `alert` called, on the thread of any engine of the device, when that has a new incident.
  void watch_incidents(std::function<void()> alert) { tables_->alert = std::move(alert); }
  /// Moves this engine's incidents to `taken`, and returns how many more it had no room for.
  uint64_t take_incidents(std::vector<Incident>& taken);

  /// For a queue pair that is being destroyed. The device remembers the last few that had a peer.
  void note_departure(const QpSketch& qp);
  [[nodiscard]] std::span<const QpSketch> departed() const { return tables_->departed; }

  /// The status that the device's next successful completion is to have instead.
  struct alignas(uint64_t) ForcedStatus {
    ibv_wc_status status;  ///< IBV_WC_SUCCESS to force none
    wire::Qpn qp;          ///< zero for any
  };
  void force_status(ForcedStatus wanted) { tables_->forced_status = wanted; }

  /// The device's MemoryHolds.
  struct Holds {
    uint32_t count = 0;
    /// Any engine may add to it, so it keeps out of the cache lines that every packet reads.
    alignas(abi::kBlockBytes) std::atomic<size_t> kept_bytes = 0;
  };
  Holds& holds() { return tables_->holds; }
  [[nodiscard]] bool has_holds() const { return tables_->holds.count != 0; }

  // What queue pairs ask of the engine.
  void enrol(QueuePair& qp);
  void withdraw(QueuePair& qp);
  /// The window that all reliable QPs with this peer share. It allocates.
  std::shared_ptr<SendWindow> window_for(const wire::IpAddress& peer);
  void schedule(QueuePair& qp);
  /// Acknowledgements go ahead of all data, so that a busy port does not make its peers time out.
  void schedule_acknowledgement(QueuePair& qp);
  /// Sends the reply ahead of every later packet. It allocates.
  void add_final_reply(const FinalReply& reply) { final_replies_.push_back(reply); }
  /// Calls the QP's handle_timeout() no later than `deadline`, and perhaps earlier.
  void wake_by(QueuePair& qp, Time deadline);
  /// A zeroed completion for the caller to fill in.
  StagedCompletion& stage(QueuePair& qp, CompletionQueue& cq);
  /// Raises the event after the completions staged so far are published.
  void stage_event(QueuePair& qp, ibv_event_type type) { events_.emplace_back(&qp, type); }
  /// Has `source` copied to `payload`, in the newest frame of `batch`. `is_whole` says that the
  /// frame takes nothing else from the program.
  void read_payload(TxBatch& batch, const Extent& source, uint8_t* payload, const Origin& origin,
                    bool is_whole);
  [[nodiscard]] Origin origin(QueuePair& qp, Origin::Role role, uint32_t marker,
                              uint32_t frame = 0) const {
    return {&qp, role, marker, static_cast<uint32_t>(staged_.size()), frame};
  }
  /// Counts and records a fault that stops the QP.
  void report(QueuePair& qp, Fault fault, const Evidence& evidence);
  void record(const Incident& incident);

 private:
  struct Tables {
    Port port;
    KeyTable keys;
    NumberTable<QueuePair> qps;
    NumberTable<ReceiveQueue> xrc_srqs;
    std::function<void()> alert;
    /// Any engine may take it, while the others run.
    std::atomic<ForcedStatus> forced_status;
    Holds holds;
    std::array<QpSketch, 256> departed{};
    size_t departures = 0;
  };

  void transmit_final_replies(TxBatch& batch);
  void finish_copies(std::span<TxBatch::Frame> frames);
  bool revoke_completions(const Origin& origin);
  void apply_forced_status();
  void report_overrun(QueuePair& qp, CompletionQueue& cq);
  void publish();

  Setup setup_;
  Time now_{};
  Counters counters_;
  std::shared_ptr<Tables> tables_;
  DmaQueue dma_{counters_};
  Ticket::Queue turns_;
  Ticket::Queue acknowledgements_;
  std::vector<FinalReply> final_replies_;
  Ticket::Timers timers_;
  std::map<decltype(wire::IpAddress::bytes), std::weak_ptr<SendWindow>> windows_;
  std::vector<StagedCompletion> staged_;
  std::vector<std::pair<QueuePair*, ibv_event_type>> events_;
  std::vector<Incident> incidents_;
  uint64_t lost_incidents_ = 0;
};

}  // namespace urnic::transport
