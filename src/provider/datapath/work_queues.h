// The program's end of send and receive queues. None of this makes a system call unless the daemon
// must be woken.
#pragma once

#include <atomic>
#include <cstring>
#include <mutex>
#include <span>

#include "abi/completion_queue.h"
#include "provider/verbs/context.h"

namespace urnic::provider {

/// A mutex that a program can do without, by promising to use one thread at a time. It is
/// recursive because a program may arm a CQ between ibv_start_poll and ibv_end_poll.
class QueueLock {
 public:
  void disable() { needed_ = false; }
  void lock() {
    if (needed_) mutex_.lock();
  }
  void unlock() {
    if (needed_) mutex_.unlock();
  }

 private:
  std::recursive_mutex mutex_;
  bool needed_ = true;
};

/// As on mlx5, a queue's entries are free again only when their completion has been polled. The
/// cookie in a completion is the address of this object.
class Credits {
 public:
  /// Called under the completion queue's lock. The release pairs with freed() in a thread that
  /// posts, and passes on that the daemon has finished reading those entries.
  void free_through(uint16_t index) {
    const uint32_t before = freed_.load(std::memory_order_relaxed);
    freed_.store(before + static_cast<uint16_t>(index + 1 - before), std::memory_order_release);
  }
  [[nodiscard]] uint32_t freed() const { return freed_.load(std::memory_order_acquire); }
  void reset() { freed_ = 0; }
  [[nodiscard]] uint64_t cookie() const { return reinterpret_cast<uintptr_t>(this); }

 private:
  std::atomic<uint32_t> freed_ = 0;
};

inline constexpr const char* kInheritedQueue =
    "the queue was made before fork(), and only the parent can use it";

/// Builds entries in place. Errors are errno values. All but the constructor need the lock.
class SendQueue {
 public:
  SendQueue(Context& context, ibv_qp_type type, const ibv_qp_cap& cap);

  /// Starts an entry, with no data yet. Null if the queue is full.
  abi::SendHeader* begin(ibv_wr_opcode opcode, unsigned flags, uint64_t wr_id) {
    if (is_full()) return refuse_as_full();
    newest_ = tail_;
    starts_[tail_.entry & (ring_.depth() - 1)] = tail_.block;
    tail_ = {tail_.entry + 1, tail_.block + 1};
    abi::SendHeader& header = newest();
    header.control = {.opcode = static_cast<uint8_t>(opcode),
                      .flags = static_cast<uint8_t>(flags & ~IBV_SEND_INLINE),
                      .blocks = 1,
                      .wr_id = wr_id};
    return &header;
  }
  [[nodiscard]] abi::SendHeader& newest() const {
    return *reinterpret_cast<abi::SendHeader*>(ring_.block(newest_.block));
  }
  [[nodiscard]] bool has_unpublished() const { return tail_.entry != published_.entry; }
  [[nodiscard]] bool is_full() const { return tail_.entry - credits.freed() >= ring_.depth(); }
  /// The index that the next entry will have.
  [[nodiscard]] uint32_t next_index() const { return tail_.entry; }
  /// Calls `visit` with each entry's index, header and scatter list, which is empty if it is
  /// inline.
  template <typename Visit>
  void visit_unpublished(const Visit& visit) const {
    for (uint32_t index = published_.entry; index != tail_.entry; ++index) {
      uint8_t* const start = ring_.block(starts_[index & (ring_.depth() - 1)]);
      auto& header = *reinterpret_cast<abi::SendHeader*>(start);
      const auto* list =
          reinterpret_cast<const ibv_sge*>(start + abi::data_offset(type_, header.control.opcode));
      const bool is_inline = (header.control.flags & IBV_SEND_INLINE) != 0;
      visit(index, header, std::span(list, is_inline ? 0 : header.control.sge_count));
    }
  }

  // These give the newest entry its data.
  int set_list(std::span<const ibv_sge> list);
  template <typename Buffer>
  int set_inline(std::span<const Buffer> buffers, size_t limit) {
    uint8_t* const start = data();
    size_t length = 0;
    for (const Buffer& buffer : buffers) {
      if (buffer.length > limit - length) {
        for (const Buffer& rest : std::span(&buffer, buffers.data() + buffers.size()))
          length += rest.length;
        return refuse(ENOMEM, "%zu inline bytes are more than max_inline_data, which is %zu",
                      length, limit);
      }
      if (buffer.length == 0) continue;
      std::memcpy(start + length, reinterpret_cast<const void*>(buffer.addr), buffer.length);
      length += buffer.length;
    }
    newest().control.flags |= IBV_SEND_INLINE;
    finish_data(start + length, length);
    return 0;
  }

  void drop_newest() { tail_ = newest_; }
  void drop_unpublished() { tail_ = published_; }
  /// True if the doorbell must be rung.
  bool publish();
  /// Like publish(), but the daemon sees the entries only after reveal() with the result.
  uint32_t publish_later();
  /// It needs no lock, but the counts must come in order. True if the doorbell must be rung.
  [[nodiscard]] bool reveal(uint32_t count) const;
  void reset();
  /// Once the daemon has gone: flushes up to `room` of the entries whose completions have not been
  /// polled. It needs no lock.
  void flush(size_t room, std::vector<abi::Completion>& flushed);

  [[nodiscard]] const abi::Placement& placement() const { return memory_.placement(); }

  QueueLock lock;
  Credits credits;
  PostRefuser refuse;

 private:
  struct Position {
    uint32_t entry = 0;
    uint32_t block = 0;
  };

  [[nodiscard]] uint8_t* data() const {
    return ring_.block(newest_.block) + abi::data_offset(type_, newest().control.opcode);
  }
  std::nullptr_t refuse_as_full();
  void finish_data(const uint8_t* end, uint64_t length);
  void claim_blocks();

  ibv_qp_type type_;
  uint32_t max_sge_;
  abi::SendRing ring_;
  Arena::Block memory_;
  std::unique_ptr<uint32_t[]> starts_;  ///< each entry's first block, for flush()
  Position published_;
  Position newest_;
  Position tail_;
  uint32_t claimed_end_ = 0;  ///< the blocks before it are in this core's cache
};

class ReceiveQueue : private ForkGeneration {
 public:
  /// A shared queue's entries complete out of order, so they are free once the daemon has copied
  /// them.
  ReceiveQueue(Context& context, uint32_t max_wr, uint32_t max_sge, bool shared);

  /// Takes the lock. Rings `doorbell` only if the daemon wants to flush what is posted.
  int post(ibv_recv_wr* request, ibv_recv_wr** bad_request, uint32_t doorbell);

  /// Sees each request before the queue takes or refuses it.
  class Inspector {
   public:
    /// `waiting` entries are in the queue already.
    virtual void before_post(const ibv_recv_wr& request, uint32_t waiting) = 0;
    /// The queue has taken the request, but the daemon cannot see it yet.
    virtual abi::ShadowPosition admit(const ibv_recv_wr& request, uint32_t index) = 0;

   protected:
    ~Inspector() = default;
  };
  int post(ibv_recv_wr* request, ibv_recv_wr** bad_request, uint32_t doorbell,
           Inspector& inspector);
  /// Needs the lock.
  void reset();
  /// As SendQueue::flush(). Takes the lock.
  void flush(size_t room, std::vector<abi::Completion>& flushed);
  [[nodiscard]] bool is_shared() const { return shared_; }
  /// Has `move` tell the daemon of a new ring of that size, and switches to it. Takes the lock.
  template <typename Move>
  void resize(uint32_t max_wr, const Move& move) {
    abi::ReceiveRing ring(max_wr, ring_.max_sge());
    Arena::Block memory = context_.arena().place(ring);
    const std::scoped_lock guard(lock);
    move(memory.placement());
    ring_ = ring;
    memory_ = std::move(memory);
  }

  [[nodiscard]] const abi::Placement& placement() const { return memory_.placement(); }

  QueueLock lock;
  Credits credits;
  PostRefuser refuse;

 private:
  template <bool kIsInspected>
  int post_requests(ibv_recv_wr* request, ibv_recv_wr** bad_request, uint32_t doorbell,
                    Inspector* inspector);

  Context& context_;
  abi::ReceiveRing ring_;
  Arena::Block memory_;
  uint32_t posted_ = 0;
  bool shared_;
};

}  // namespace urnic::provider
