// One thread's share of a device's transport, with no socket, clock or DPDK in it. It is driven so:
//
//   set_time(), deliver_kept_frames();
//   join_burst() and handle_run() for each run of packets in a burst, then settle();
//   handle_timeouts(); poll_transmit() while has_work().
//
// Copies and completions are held back until settle(), which makes the copies and then publishes
// the completions. Queue pairs may be made, changed or destroyed only between bursts.
//
// A burst has the work of only one program. So if one of its copies waits for a slow page, another
// thread can suspend that burst and go on with the other programs' work.
//
// A device that spans several threads has an engine for each. They share only its DeviceTables.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "transport/check/late_write.h"
#include "transport/congestion/congestion_settings.h"
#include "transport/device_tables.h"
#include "transport/engine/completion_stage.h"
#include "transport/engine/incident_log.h"
#include "transport/engine/scheduler.h"
#include "transport/engine/timers.h"
#include "transport/memory/memory_hold.h"
#include "transport/memory/memory_keys.h"
#include "transport/packet_run.h"
#include "transport/port.h"
#include "transport/queues/completion_queue.h"
#include "transport/requester/send_window.h"
#include "transport/timeouts.h"
#include "transport/tx_batch.h"
#include "wire/packet.h"

namespace urnic::transport {

/// A queue pair's places in its engine's lists.
struct EngineLinks {
  explicit EngineLinks(QueuePair& qp) : turn(qp), acknowledgement(qp), timer(qp) {}

  QpList::Link turn;
  QpList::Link acknowledgement;
  Timers::Timer timer;
  /// On a modelled link, that of its path. A UD or raw QP has that of its last frame.
  uint8_t priority = 0;
};

class Engine {
 public:
  struct Setup {
    Port port;
    CongestionSettings congestion{};
    uint8_t index = 0;  ///< among the device's engines
    BlockingWatch* blocking_watch = nullptr;
    /// Must copy every payload that the engine has lent, and that is yet to be received, into its
    /// frame. It is called before a request fails or a window's key is revoked, since the program
    /// may then reuse the buffer.
    std::function<void()> copy_lent_payloads{};
    /// Set for a modelled link, to the field that gives a frame its priority there. The engine's
    /// time is then exact and its peers' buffers are the model's, so it sends as hardware does:
    /// without the windows that protect a software peer, and without bursts to make up for
    /// lateness.
    std::optional<wire::Trust> modelled_link{};
  };

  /// The work that has been done and not yet settled.
  struct Burst {
    Burst(Counters& counters, BlockingWatch* watch) : dma(counters, watch) {}

    const QueuePair* qp = nullptr;  ///< the first that had work in it; null while it is empty
    bool has_revoked_key = false;
    DmaQueue dma;
    CompletionStage completions;
    /// How far the last buffer that was placed with a shadow is known to equal that shadow.
    uint64_t shadow_matches_until = 0;
  };

  /// The tables must outlive it.
  Engine(Setup setup, DeviceTables& tables);

  void set_time(Time now) { now_ = now; }

  /// Null if the device has no such QP, or another engine has it.
  [[nodiscard]] QueuePair* find_qp(wire::Qpn number) const {
    return tables_.qps.find(value_of(number), setup_.index);
  }
  /// False if the burst has another program's work. The caller must then settle(), and find the QP
  /// again, since it may have gone if the burst was suspended meanwhile.
  bool join_burst(const QueuePair& qp) { return burst_.qp == &qp || join_burst_of_another(qp); }
  /// Checks the ICRCs of packets that were steered to the QP, and hands them over, until the run is
  /// empty. Their frames must stay in place until settle(). A lent payload is read before the
  /// burst settles or is suspended, and may be copied into its frame.
  void handle_run(QueuePair& qp, PacketRun& run, uint32_t flow_tag = 0);
  /// Catches up on the frames that were kept for holds which have ended. It comes before any newer
  /// frame.
  void deliver_kept_frames();
  [[nodiscard]] bool has_kept_frames() const { return !holds_.released.empty(); }
  void settle();
  void handle_timeouts() {
    if (next_deadline() <= now_) expire_timers();
  }

  /// Puts one program's next frames in `batch`, finishes them as far as it asks, and settles. A
  /// payload that is lent must be received or copied before a command next runs on this thread.
  void poll_transmit(TxBatch& batch);
  [[nodiscard]] bool has_work() const { return scheduler_.has_work(); }
  /// May be earlier than the first timer that is really running.
  [[nodiscard]] Time next_deadline() const { return timers_.next_deadline(); }

  /// For a thread that takes over from one that is inside a MayBlock. The burst's program is held
  /// until resume_burst(), which that thread calls once it has the engine again.
  [[nodiscard]] Burst suspend_burst();
  void resume_burst(Burst burst);
  /// The identity of the domain of each XRC receive QP whose burst is suspended. That burst may be
  /// in the SRQ of any program that has the domain.
  [[nodiscard]] std::span<const void* const> stalled_xrc_domains() const {
    return stalled_xrc_domains_;
  }

  [[nodiscard]] uint8_t index() const { return setup_.index; }
  [[nodiscard]] Time now() const { return now_; }
  /// This engine's copy.
  [[nodiscard]] const Port& port() const { return setup_.port; }
  Port& port() { return setup_.port; }
  [[nodiscard]] const CongestionSettings& congestion() const { return setup_.congestion; }
  [[nodiscard]] std::optional<wire::Trust> modelled_link() const { return setup_.modelled_link; }
  Counters& counters() { return counters_; }
  [[nodiscard]] DeviceTables& tables() const { return tables_; }

  /// Has `alert` called, on the engine's thread, when it has a new incident.
  void watch_incidents(std::function<void()> alert) { incidents_.watch(std::move(alert)); }
  /// Moves this engine's incidents to `taken`, and returns how many more it had no room for.
  uint64_t take_incidents(std::vector<Incident>& taken) { return incidents_.take(taken); }

  /// The MemoryHolds of this engine's queues.
  struct Holds {
    uint32_t count = 0;         ///< of those that are held
    bool is_half_full = false;  ///< one has kept half of what it can, since none was held
    std::vector<std::shared_ptr<MemoryHold>> released;  ///< those that have frames to deliver
  };
  Holds& holds() { return holds_; }
  [[nodiscard]] bool has_holds() const { return holds_.count != 0; }

  /// Has the next pass land the late writes of the QPs and regions of the context with that check.
  /// False if there are none.
  bool hasten_late_writes(const ContextCheck& check);

  // What queue pairs ask of the engine.

  KeyTable& keys() { return tables_.keys; }
  DmaQueue& dma() { return burst_.dma; }
  CompletionStage& completions() { return burst_.completions; }
  uint64_t& shadow_matches_until() { return burst_.shadow_matches_until; }
  LateWrite::List& late_writes() { return late_writes_; }
  Scheduler& scheduler() { return scheduler_; }
  IncidentLog& incidents() { return incidents_; }

  /// Calls the QP's handle_timeout() no later than `deadline`, and perhaps earlier.
  void wake_by(QueuePair& qp, Time deadline);
  /// Makes up for any turn, acknowledgement or timeout that the QP has missed. A turn with nothing
  /// to send, or an early timeout, does no harm.
  void catch_up(QueuePair& qp);
  /// Cancels the QP's turn, acknowledgement and timer.
  void withdraw(QueuePair& qp);
  /// The window that all reliable QPs with this peer share. It allocates.
  std::shared_ptr<SendWindow> window_for(const wire::IpAddress& peer);
  /// Leaves `source`, the whole payload of the newest frame, to be copied to `payload` when the
  /// frame is finished. False if the caller must read it instead. `may_lend` is as in the frame.
  bool defer_payload(TxBatch& batch, const Extent& source, const uint8_t* payload, bool may_lend);
  /// For when a window has lost its key. No payload is then still to be read through that key,
  /// and no late write that came through it is left to land after the burst.
  void note_revoked_key();
  [[nodiscard]] Origin origin(QueuePair& qp, Origin::Role role, uint32_t marker,
                              uint32_t frame = 0) const {
    return {&qp, role, marker, burst_.completions.size(), frame};
  }

 private:
  bool join_burst_of_another(const QueuePair& qp);
  void expire_timers();
  bool is_taken_by(QueuePair& qp, const wire::RocePacket& packet, uint32_t flow_tag);
  void finish_copies(std::span<TxBatch::Frame> frames);
  void finish_frames(TxBatch& batch);
  [[gnu::noinline]] void note_priorities(TxBatch& batch, wire::Trust trust) const;
  void publish();
  [[gnu::cold, gnu::noinline]] void land_late_writes_through_windows();

  Setup setup_;
  Time now_{};
  Counters counters_;
  DeviceTables& tables_;
  Burst burst_;
  Holds holds_;
  std::vector<const void*> stalled_xrc_domains_;
  Scheduler scheduler_{setup_.modelled_link.has_value()};
  Timers timers_;
  std::map<decltype(wire::IpAddress::bytes), std::weak_ptr<SendWindow>> windows_;
  size_t windows_after_sweep_ = 0;
  IncidentLog incidents_;
  LateWrite::List late_writes_;
};

}  // namespace urnic::transport
