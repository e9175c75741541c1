// Lets a program keep the engines away from its regions while it moves or copies their pages.
//
// A hold costs the same however many queue pairs the program has. A QP is set aside only when it
// next has a frame, a turn or a timeout, and from then on its frames are kept, in order. They are
// copied, so that a hold which never ends takes no buffer from anyone else.
#pragma once

#include <array>
#include <list>
#include <memory>

#include "transport/timeouts.h"
#include "wire/packet.h"

namespace urnic::transport {

class Engine;
class QueuePair;
struct RawFrame;

class MemoryHold {
 public:
  // What one hold may keep, and what all the holds on a device may keep together.
  static constexpr size_t kMaxFrames = 16384;
  static constexpr size_t kMaxBytes = size_t{16} << 20;
  static constexpr size_t kMaxBytesOnDevice = size_t{256} << 20;

  /// The memory is held while any of these lives. They are made and destroyed between bursts. The
  /// last to go delivers the frames that were kept.
  class Guard {
   public:
    /// `engine` is any of the device's. Throws abi::Error if there is no memory for the frames.
    Guard(std::shared_ptr<MemoryHold> hold, Engine& engine);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard();

   private:
    std::shared_ptr<MemoryHold> hold_;
    Engine& engine_;
  };

  /// One queue pair's place among those that wait for a release.
  class Waiter {
   public:
    explicit Waiter(QueuePair& qp) : parked_{&qp}, place_(parked_.begin()) {}

    /// Null unless the QP is waiting.
    [[nodiscard]] MemoryHold* awaited() const { return awaited_; }
    void join(MemoryHold& hold);
    /// The frames that are still kept for the QP will be dropped.
    void leave();

   private:
    friend MemoryHold;

    std::list<QueuePair*> parked_;  ///< holds the node while the QP is not waiting
    std::list<QueuePair*>::iterator place_;
    MemoryHold* awaited_ = nullptr;
    size_t first_frame_ = 0;  ///< earlier frames were for an earlier life of the QP or its number
  };

  /// For queues that no program can hold.
  static const std::shared_ptr<MemoryHold>& never();

  [[nodiscard]] bool is_held() const { return guards_ != 0; }
  /// The sum of the holds that have ended.
  [[nodiscard]] Time time_held() const { return time_held_; }

  // For a QP that waits for this hold. A frame that does not fit is dropped.
  void keep(const QueuePair& qp, const wire::RocePacket& packet, uint32_t flow_tag);
  void keep(const QueuePair& qp, const RawFrame& frame);

 private:
  struct KeptFrame {
    wire::Qpn qp_number;
    uint32_t flow_tag;
    wire::RocePacket packet;  ///< of a raw frame, only `datagram` is set, to the whole frame
    bool checksums_are_right;
    QueuePair* receiver;  ///< looked up at the release
  };

  /// A mapping that lasts from the first hold on. Its pages exist only while they keep frames.
  struct Store {
    std::array<KeptFrame, kMaxFrames> frames;
    std::array<uint8_t, kMaxBytes> bytes;
  };
  struct Unmap {
    void operator()(Store* store) const;
  };

  void begin(Engine& engine);
  void end(Engine& engine);
  /// Null if there is no room, in which case the drop is counted.
  const uint8_t* copy_in(const QueuePair& qp, wire::Bytes bytes);
  void deliver_kept_frames();

  unsigned guards_ = 0;
  Time held_since_{};
  Time time_held_{};
  std::list<QueuePair*> waiting_;
  std::unique_ptr<Store, Unmap> store_;
  size_t frames_used_ = 0;
  size_t bytes_used_ = 0;
};

}  // namespace urnic::transport
