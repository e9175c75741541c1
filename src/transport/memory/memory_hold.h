// Keeps an engine away from one program's regions: while the program moves or copies their pages,
// while a command changes them, or while a copy waits for one of their pages.
//
// A hold costs the same however many queue pairs the program has. A QP is set aside only when it
// next has a frame, a turn or a timeout, and from then on its frames are kept, in order. They are
// copied, so that a hold which never ends takes no buffer from anyone else.
#pragma once

#include <array>
#include <memory>

#include "transport/engine/qp_list.h"
#include "transport/timeouts.h"
#include "wire/packet.h"

namespace urnic::transport {

class Engine;
struct RawFrame;

class MemoryHold : public std::enable_shared_from_this<MemoryHold> {
 public:
  // What one hold may keep, and what all the holds on a device may keep together.
  static constexpr size_t kMaxFrames = 16384;
  static constexpr size_t kMaxBytes = size_t{16} << 20;
  static constexpr size_t kMaxBytesOnDevice = size_t{256} << 20;

  /// One queue pair's place among those that wait for a release.
  class Waiter {
   public:
    explicit Waiter(QueuePair& qp) : link_(qp) {}

    /// Null unless the QP is waiting.
    [[nodiscard]] MemoryHold* awaited() const { return awaited_; }
    /// Whether a hold stands in the way of the QP's next frame, turn or timeout. If so, the QP is
    /// now waiting for it. `through_srq` is the hold of the XRC SRQ that the work needs, if any.
    [[gnu::cold, gnu::noinline]] bool wait_if_held(MemoryHold* through_srq = nullptr);
    void leave();

   private:
    QpList::Link link_;
    MemoryHold* awaited_ = nullptr;
  };

  /// For queues that no program can hold.
  static const std::shared_ptr<MemoryHold>& never();

  /// The memory is held until each begin() has had its end(). Both are called between the bursts of
  /// the engine that serves the queues. That engine's deliver_kept_frames() then catches up.
  void begin(Engine& engine);
  void end(Engine& engine);
  /// The same, for a burst that waits in a copy.
  void begin_stall(Engine& engine);
  void end_stall(Engine& engine);
  /// For queues that move to another engine. Both engines are between bursts.
  void move(Engine& from, Engine& to);

  [[nodiscard]] bool is_held() const { return holders_ != 0; }
  /// If so, the queue pairs are in the middle of their work, and no command may change them.
  [[nodiscard]] bool is_stalled() const { return is_stalled_; }
  /// The sum of the holds that have ended.
  [[nodiscard]] Time time_held() const { return time_held_; }

  // For a QP that waits for this hold. A frame that does not fit is dropped.
  void keep(const QueuePair& qp, const wire::RocePacket& packet, uint32_t flow_tag);
  void keep(const QueuePair& qp, const RawFrame& frame);
  /// For the engine. It stops early if the memory is held again.
  void deliver_kept_frames(Engine& engine);

 private:
  struct KeptFrame {
    wire::Qpn qp_number;
    uint32_t incarnation;
    uint32_t flow_tag;
    wire::RocePacket packet;  ///< of a raw frame, only `datagram` is set, to the whole frame
    bool checksums_are_right;
  };

  /// A mapping that lasts from the first kept frame on. Its pages exist only while they keep
  /// frames.
  struct Store {
    std::array<KeptFrame, kMaxFrames> frames;
    std::array<uint8_t, kMaxBytes> bytes;
  };
  struct Unmap {
    void operator()(Store* store) const;
  };

  bool map_store();
  void deliver_burst(Engine& engine);
  /// Null if there is no room, in which case the drop is counted.
  uint8_t* copy_in(const QueuePair& qp, wire::Bytes bytes);

  unsigned holders_ = 0;
  bool is_stalled_ = false;
  Time held_since_{};
  Time time_held_{};
  QpList waiting_;
  std::unique_ptr<Store, Unmap> store_;
  size_t frames_used_ = 0;
  size_t frames_delivered_ = 0;
  size_t bytes_used_ = 0;
  unsigned deliverers_ = 0;  ///< threads in deliver_kept_frames(), whose copies may read the store
};

}  // namespace urnic::transport
