// One lcore's share of one device: the engine for its queue pairs, and the buffers that it fills.
//
// The first lcore calls its own lane directly. Any other gets its frames, already steered, on one
// ring and gives back finished frames on another. The ICRC and the copies, which are most of the
// work, are done by the lane.
#pragma once

#include <array>
#include <memory>

#include "dataplane/lcore/lcore.h"
#include "dataplane/links/link.h"
#include "steering/flow_table.h"
#include "transport/queue_pair.h"

namespace urnic::dataplane {

/// The counter for a frame that is dropped for its defect.
transport::Counter counter_for(wire::Defect defect);

class Lane {
 public:
  using Time = transport::Time;

  /// The most buffers that a lane holds.
  static constexpr unsigned kBuffers = 22 * kBurst;

  Lane(std::unique_ptr<transport::Engine> engine, const Mempool& pool, Lcores& lcores,
       unsigned index);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  [[nodiscard]] transport::Engine& engine() const { return *engine_; }

  /// The empty buffers that it keeps ready. Its lcore must be paused.
  [[nodiscard]] unsigned spares() const { return kBurst - spent_; }

  // For the lane's own lcore.

  /// Gives a frame to one of the lane's queue pairs. It must stay until the engine settles.
  void deliver(transport::QueuePair& qp, const rte_mbuf* frame, const wire::Packet& packet,
               const steering::Delivery& delivery);
  /// Fills `frames` with what the engine has to send, and returns how many that was.
  unsigned build(std::span<rte_mbuf*, kBurst> frames);
  /// A pass of any lcore but the first. False if there was nothing to do.
  bool poll(Time now);
  [[nodiscard]] Time next_deadline() const;

  // For the first lcore, on another's lane.

  [[nodiscard]] bool has_room_for_burst() const;
  /// The lane takes a reference of its own. False if it has no room.
  bool hand_over(rte_mbuf* frame, const steering::Delivery& delivery, bool reports_drop);
  /// Ends a burst of hand-overs.
  void wake_if_handed();
  [[nodiscard]] bool has_built() const;
  unsigned take_built(std::span<rte_mbuf*, kBurst> frames);

  /// A frame that was handed over with `reports_drop`, and was dropped.
  struct Casualty {
    rte_mbuf* frame;
    transport::Counter reason;
  };
  [[nodiscard]] bool has_casualties() const;
  std::optional<Casualty> take_casualty();

 private:
  struct Parcel {
    rte_mbuf* frame;
    steering::Delivery delivery;
    bool reports_drop;
  };

  bool receive_parcels();
  void report_drop(rte_mbuf* frame);
  bool refill_buffers();
  [[nodiscard]] bool can_send() const;

  std::unique_ptr<transport::Engine> engine_;
  const Mempool& pool_;
  Lcore& first_;
  Lcore& own_;
  // An enqueue releases the element and its frame, and a dequeue acquires them. A ring's counts are
  // read with no order: they only decide whether to try, or to sleep behind the fence in Lcore.
  Ring parcels_;
  Ring built_;
  Ring casualties_;
  bool was_handed_ = false;
  // Buffers ready for the transport. The first `spent_` have been sent and await replacement.
  std::array<rte_mbuf*, kBurst> spares_{};
  std::array<uint8_t*, kBurst> buffers_{};
  uint32_t spent_ = kBurst;
};

}  // namespace urnic::dataplane
