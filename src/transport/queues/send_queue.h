// The daemon's end of a send queue. Like hardware, it keeps no copy of the entries in flight: it
// reads one again to resend or complete it, and checks it again each time.
#pragma once

#include "transport/diagnostics/activity.h"
#include "transport/diagnostics/fault.h"
#include "transport/event.h"
#include "transport/memory/memory_keys.h"
#include "wire/opcode.h"

namespace urnic::transport {

/// A work request's row in abi/work_queue.h, joined with its packets' rows in wire/opcode.h.
struct WorkKind {
  uint32_t qp_types;  ///< a bit for each ibv_qp_type that may post it
  ibv_wc_opcode completion;
  wire::Operation operation;  ///< kUnknown if it sends no packet
  wire::Payload payload;
  wire::Answer answer;
  bool takes_receive;  ///< at the responder
  // The code of a message's only packet, and the codes of the packets of a longer one.
  wire::Code only, first, middle, last;

  [[nodiscard]] bool is_local() const { return operation == wire::Operation::kUnknown; }
  /// Whether it is completed by a response of its own, not by an ACK.
  [[nodiscard]] bool awaits_response() const { return !is_local() && answer != wire::Answer::kAck; }
  /// Whether its buffer must have exactly eight bytes.
  [[nodiscard]] bool moves_one_word() const {
    return payload == wire::Payload::kWord || answer == wire::Answer::kOriginal;
  }
  [[nodiscard]] wire::Code code_for(bool is_first, bool is_last) const {
    if (is_last) return is_first ? only : last;
    return is_first ? first : middle;
  }
};

/// An unknown opcode gives a kind that no type of QP may post.
const WorkKind& kind_of(uint8_t opcode);

/// A private copy of a send entry. Inline data stays in the queue, since nothing depends on it.
struct SendRequest {
  union {
    abi::SendHeader header;
    std::array<uint8_t, sizeof(abi::SendHeader) + abi::kMaxSge * sizeof(ibv_sge)> bytes;
  };
  std::span<const ibv_sge> list;
  const uint8_t* inline_data;  ///< null unless the data is inline

  [[nodiscard]] const abi::ControlSegment& control() const { return header.control; }
  [[nodiscard]] const WorkKind& kind() const { return kind_of(header.control.opcode); }
  [[nodiscard]] bool has(ibv_send_flags flag) const { return (header.control.flags & flag) != 0; }
};

class SendQueue {
 public:
  struct Position {
    uint32_t entry = 0;
    uint32_t block = 0;

    void step_over(const abi::ControlSegment& control) {
      ++entry;
      block += control.blocks;
    }
  };

  SendQueue(Mapped<abi::SendRing> memory, ibv_qp_type type);

  /// The oldest entry that has not completed.
  [[nodiscard]] Position head() const { return head_; }
  void pop(const abi::ControlSegment& control) { head_.step_over(control); }
  void pop_to(Position position) { head_ = position; }
  /// Of the entries that are posted and have not completed.
  [[nodiscard]] Occupancy occupancy() const;

  /// Whether the program has posted that entry.
  bool has(uint32_t entry) { return entry != posted_ || (refresh() && entry != posted_); }
  [[nodiscard]] abi::ControlSegment control_at(Position position) const;
  /// The control segment is copied even if the entry is at fault.
  Fault fetch(Position position, SendRequest& request) const;
  /// Copies the entry's first block, unchecked, and returns where the entry is.
  const uint8_t* fetch_header(Position position, abi::SendHeader& header) const;

  /// Asks for a doorbell at the next post. False if one has slipped in, which needs attention now.
  bool await_doorbell();
  /// Spares the program the doorbell while the queue is being served anyway.
  void waive_doorbell();
  /// While a queue is followed it asks for no doorbell, as its follower polls has_new_posts()
  /// instead.
  void follow();
  /// Whether the program has posted since the last call, or since follow().
  bool has_new_posts() {
    // An idle queue's next entry is then fetched together with the count, and not after it.
    if (posted_ == head_.entry) __builtin_prefetch(memory_.ring.block(head_.block));
    const uint32_t count = claimed();
    return std::exchange(followed_to_, count) != count;
  }
  /// False if a post has slipped in, which needs attention now.
  bool unfollow();
  void reset();

 private:
  /// The program's count of entries, unchecked.
  [[nodiscard]] uint32_t claimed() const {
    // Acquire: the entries were written before the count.
    return memory_.ring.depth() == 0 ? 0
                                     : memory_.ring.record().posted.load(std::memory_order_acquire);
  }
  bool refresh();

  Mapped<abi::SendRing> memory_;
  ibv_qp_type type_;
  Position head_;
  uint32_t posted_ = 0;  ///< as last read
  uint32_t followed_to_ = 0;
  bool is_followed_ = false;
  bool wants_doorbell_ = false;
};

}  // namespace urnic::transport
