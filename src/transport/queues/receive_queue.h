// The daemon's end of a receive queue, whether one QP's own or shared.
#pragma once

#include <array>
#include <memory>

#include "transport/memory/memory_hold.h"
#include "transport/memory/memory_keys.h"
#include "transport/queues/completion_queue.h"

namespace urnic::transport {

class Engine;
struct DeviceTables;

/// One opening of an XRC domain. Openings of the same domain share an identity.
struct XrcDomain {
  std::shared_ptr<void> identity;
};

/// A private copy of a receive entry.
struct ReceiveRequest {
  abi::ReceiveHeader header;
  std::array<ibv_sge, abi::kMaxSge> sges;
  uint64_t capacity;
  uint32_t index;

  [[nodiscard]] std::span<const ibv_sge> list() const { return {sges.data(), header.sge_count}; }
};

class ReceiveQueue {
 public:
  struct Setup {
    Mapped<abi::ReceiveRing> memory;
    uint64_t cookie = 0;
    std::shared_ptr<ProtectionDomain> pd;
    bool shared = false;
    Notifier events;
    // An XRC SRQ has both of these, and a number by which peers name it.
    std::shared_ptr<XrcDomain> xrcd;
    std::shared_ptr<CompletionQueue> cq;
  };

  /// An XRC SRQ stays with this engine. Any other queue is used by the engine of its QPs.
  ReceiveQueue(Engine& engine, Setup setup);
  ReceiveQueue(const ReceiveQueue&) = delete;
  ReceiveQueue& operator=(const ReceiveQueue&) = delete;
  ~ReceiveQueue();

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] uint32_t number() const { return number_; }
  /// Of the entries that are posted and that no message has taken.
  [[nodiscard]] Occupancy occupancy() const {
    return {std::min(ring().record().posted.load() - taken_, ring().depth()), ring().depth()};
  }

  /// Copies the next entry and leaves it posted. False if there is none.
  bool peek(ReceiveRequest& request);
  /// Takes the entry that peek() gave.
  void consume();

  /// Whether each post should ring the doorbell, as it must for the entry to be flushed.
  void watch_posts(bool watch) const;
  void reset();

  // For shared queues.
  /// The hold on the memory of the queue's program, which an XRC receive QP of any program obeys.
  void set_memory_hold(std::shared_ptr<MemoryHold> hold) { memory_hold_ = std::move(hold); }
  [[nodiscard]] MemoryHold& memory_hold() const { return *memory_hold_; }
  /// For an XRC SRQ, the check of its context, if that has one.
  void set_check(std::shared_ptr<ContextCheck> check) { check_ = std::move(check); }
  [[nodiscard]] const ContextCheck* check() const { return check_.get(); }
  [[nodiscard]] ibv_srq_attr attributes() const;
  /// Moves to `memory`, if there is any. Throws abi::Error if the limit or the receives don't fit.
  void modify(std::optional<Mapped<abi::ReceiveRing>> memory, uint32_t limit);

 private:
  [[nodiscard]] const abi::ReceiveRing& ring() const { return setup_.memory.ring; }
  uint32_t count_posted();

  DeviceTables& tables_;
  Setup setup_;
  std::shared_ptr<MemoryHold> memory_hold_ = MemoryHold::never();
  uint32_t number_ = 0;
  uint32_t posted_ = 0;  ///< as last read
  uint32_t taken_ = 0;
  uint32_t limit_ = 0;
  std::shared_ptr<ContextCheck> check_;
};

}  // namespace urnic::transport
