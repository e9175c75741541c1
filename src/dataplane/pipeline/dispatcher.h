// The last stage of receiving: it takes each steered frame to its queue pair, on this lcore or on
// another.
//
// Frames for this lcore are listed first and delivered afterwards. A delivery can wait for a page,
// and the list is how a thread that takes over finds the rest of the burst.
#pragma once

#include <vector>

#include "dataplane/pipeline/lane_state.h"

namespace urnic::dataplane {

class Dispatcher {
 public:
  /// How many frames are parsed before they are delivered, so that their headers stay in cache.
  static constexpr size_t kMaxParsed = 32;

  struct Pending {
    Frame frame;
    // These two are null if they have to be found again.
    const wire::Packet* packet;
    transport::QueuePair* qp;
    steering::Delivery delivery;
    SteeredBy steered_by;
    bool is_recorded;  ///< captures have it already, and are to hear only of a drop
  };

  /// All that a delivery in progress may refer to.
  struct Burst {
    Burst();

    std::vector<wire::Packet> parsed;
    std::vector<Pending> pending;
    size_t next = 0;     ///< among `pending`
    FrameQueue buffers;  ///< in use until the engine settles
  };

  explicit Dispatcher(LaneState& lane) : lane_(lane) {}

  /// Room for kMaxParsed packets. Those that have been added must be delivered before it is reused.
  [[nodiscard]] wire::Packet* room_for_packets() { return burst_.parsed.data(); }
  /// Takes over a reference to the buffer, and keeps it until finish().
  void keep(rte_mbuf* buffer) { burst_.buffers.push(buffer); }
  /// The buffer must be kept. `packet` may be null. False if the device has no such queue pair.
  bool add(const Frame& frame, const wire::Packet* packet, const steering::Delivery& delivery,
           SteeredBy steered_by);
  /// The same for each of a verdict's deliveries. It counts the frames that go nowhere.
  void add_deliveries(const Frame& frame, const wire::Packet* packet,
                      const steering::Verdict& verdict);
  void take_handover(const Handover& handover);

  /// Gives the listed frames to their queue pairs.
  void deliver();
  /// Delivers, has the engine settle, and frees the buffers. False if there was nothing to do.
  bool finish() {
    if (burst_.buffers.empty() && !lane_.engine.has_kept_frames()) return false;
    finish_burst();
    return true;
  }

  /// Takes the burst away, but for the frames that are still to be delivered.
  [[nodiscard]] Burst suspend();
  void resume(Burst burst);

 private:
  void finish_burst();
  void deliver_next(transport::QueuePair& qp);
  void deliver_unparsed(transport::QueuePair& qp, const Pending& pending);
  void deliver_to(transport::QueuePair& qp, const Pending& pending, const wire::Packet& packet);
  [[nodiscard]] bool is_own_frame(const Pending& pending, const transport::QueuePair& qp,
                                  const wire::Packet& packet) const;
  void pass_on(const Pending& pending);
  bool hand_over(const Frame& frame, const steering::Delivery& delivery, SteeredBy steered_by);

  LaneState& lane_;
  Burst burst_;
};

inline bool Dispatcher::add(const Frame& frame, const wire::Packet* packet,
                            const steering::Delivery& delivery, SteeredBy steered_by) {
  transport::QueuePair* qp = lane_.engine.find_qp(delivery.qpn);
  if (qp == nullptr) [[unlikely]] {
    return hand_over(frame, delivery, steered_by);
  }
  // Member by member, since a copy of the whole would have to wait for these small stores.
  Pending& pending = burst_.pending.emplace_back();
  pending.frame = frame;
  pending.packet = packet;
  pending.qp = qp;
  pending.delivery.qpn = delivery.qpn;
  pending.delivery.tag = delivery.tag;
  pending.delivery.decapsulate = delivery.decapsulate;
  pending.steered_by = steered_by;
  return true;
}

}  // namespace urnic::dataplane
