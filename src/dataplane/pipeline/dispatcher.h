// The last stage of receiving: it takes each steered frame to its queue pair, on this lcore or on
// another.
//
// Frames for this lcore are listed first and delivered afterwards. A delivery can wait for a page,
// and the list is how a thread that takes over finds the rest of the burst.
#pragma once

#include <vector>

#include "dataplane/links/unfinished_frame.h"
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
    /// The frames that follow it in a run, as a range of the burst's buffers.
    uint16_t followers;
    uint32_t first_follower;
  };

  /// All that a delivery in progress may refer to.
  struct Burst {
    Burst();

    [[nodiscard]] std::span<rte_mbuf*> followers_of(const Pending& first) {
      return buffers.all().subspan(first.first_follower, first.followers);
    }

    std::vector<wire::Packet> parsed;
    std::vector<Pending> pending;
    size_t next = 0;     ///< among `pending`
    FrameQueue buffers;  ///< in use until the engine settles
    /// The run that the engine is working through, which is that of the frame before `next`.
    std::unique_ptr<transport::PacketRun> run = std::make_unique<transport::PacketRun>();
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
  /// Whether the last thing added was this packet, for the QP that it names.
  [[nodiscard]] bool can_extend_run(const wire::Packet& packet) const {
    return !burst_.pending.empty() && burst_.pending.back().packet == &packet &&
           burst_.pending.back().steered_by == SteeredBy::kQpNumber;
  }
  /// The last `count` buffers that were kept have that packet's headers, and follow it.
  void extend_run(size_t count) {
    burst_.pending.back().followers = count;
    burst_.pending.back().first_follower = burst_.buffers.size() - count;
  }
  void take_handover(const Handover& handover);

  [[nodiscard]] bool is_idle() const {
    return burst_.buffers.empty() && !lane_.engine.has_kept_frames();
  }
  /// Gives the listed frames to their queue pairs.
  void deliver();
  /// Delivers, has the engine settle, and frees the buffers. False if there was nothing to do.
  bool finish() {
    if (is_idle()) return false;
    finish_burst();
    return true;
  }

  /// Of the frames that the engine has not been given.
  void copy_lent_payloads();
  /// Takes the burst away, but for the frames that are still to be delivered. It must follow
  /// copy_lent_payloads().
  [[nodiscard]] Burst suspend();
  void resume(Burst burst);

 private:
  void finish_burst();
  void deliver_next(transport::QueuePair& qp);
  void deliver_unparsed(transport::QueuePair& qp, const Pending& pending);
  void deliver_to(transport::QueuePair& qp, const Pending& pending, const wire::Packet& packet);
  void deliver_run(transport::QueuePair& qp, const Pending& pending, const wire::RocePacket& first);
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
  if (steered_by != SteeredBy::kQpNumber) finish_frame(frame.buffer);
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
