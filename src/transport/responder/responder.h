// The receiving half of a connected queue pair: it checks each request packet and carries it out.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "transport/check/late_write.h"
#include "transport/packet_run.h"
#include "transport/qp/receiver.h"
#include "transport/responder/reply_queue.h"

namespace urnic::transport {

class Responder {
 public:
  Responder(QueuePair& qp, const Path& path, ReplyQueue& replies)
      : qp_(qp), path_(path), replies_(replies) {}

  void start(wire::Psn first);
  void handle_request(const wire::RocePacket& packet, uint32_t flow_tag);
  /// Takes packets from the front of a run whose last packet, `accepted`, was carried out. It stops
  /// before any that needs more than placing, and returns how many it took.
  uint32_t continue_run(const wire::RocePacket& accepted, PacketRun& run);

  [[nodiscard]] wire::Psn expected() const { return expected_; }
  [[nodiscard]] uint32_t msn() const { return msn_; }

  // Late writes, in checked_access.cpp.

  /// It allocates.
  void allow_late_writes();
  [[nodiscard]] bool has_late_write() const { return has_late_write_; }
  /// Requires a late write. It settles the engine's burst.
  [[gnu::noinline]] void handle_late_write_timer();
  /// Requires a late write, a burst that the QP may join, and memory that is not held.
  [[gnu::noinline]] void land_late_write();
  /// Has the late write, if there is one, land at the engine's next look at its timers.
  void hasten_late_write();
  /// For a QP that is about to be reset or destroyed.
  void end_late_write();
  /// For a message that has failed.
  void forget_late_write();
  void move_late_write_to(Engine& engine);

 private:
  /// What became of a packet that was in sequence.
  struct Verdict {
    /// What a packet without a fault may have to wait for, before the responder moves past it.
    enum class Wait : uint8_t { kNothing, kReceive, kLateWrite };

    // NOLINTNEXTLINE(google-explicit-constructor)
    Verdict(Fault fault = Fault::kNone, Wait wait = Wait::kNothing) : fault(fault), wait(wait) {}
    static Verdict not_ready() { return {Fault::kNone, Wait::kReceive}; }
    static Verdict unfinished() { return {Fault::kNone, Wait::kLateWrite}; }
    [[nodiscard]] bool lacks_receive() const { return wait == Wait::kReceive; }

    Fault fault;
    Wait wait;
  };

  /// The WRITE in progress.
  struct Target {
    static Target of(const wire::Reth& reth) {
      return {reth.address.get(), reth.rkey.get(), reth.length.get(), reth.length.get()};
    }
    /// Whether a packet of that many bytes leaves as many as its opcode says.
    [[nodiscard]] bool fits(uint32_t bytes, bool is_last) const {
      return is_last ? bytes == remaining : bytes < remaining;
    }

    uint64_t address;
    uint32_t rkey;
    uint32_t remaining;
    uint32_t length;
  };

  struct AtomicRecord {
    std::optional<wire::Psn> psn;
    uint64_t original;
  };

  void handle_in_turn(const wire::RocePacket& packet);
  void handle_reliable(const wire::RocePacket& packet);
  void handle_unreliable(const wire::RocePacket& packet);
  void replay_duplicate(const wire::RocePacket& packet);
  void advance(const wire::RocePacket& packet);

  Verdict execute(const wire::RocePacket& packet);
  [[nodiscard]] bool allows(uint32_t access) const;
  [[nodiscard]] KeyTable::Claimant claimant() const;
  [[nodiscard]] bool may_follow(const wire::OpcodeInfo& info) const;
  [[nodiscard]] bool has_proper_length(const wire::RocePacket& packet) const;
  [[nodiscard]] Fault admit_read_or_atomic(uint32_t access) const;
  Verdict execute_send(const wire::RocePacket& packet);
  Verdict execute_write(const wire::RocePacket& packet);
  [[gnu::cold, gnu::noinline]] void delay_read();
  uint32_t continue_send(const wire::RocePacket& accepted, PacketRun& run);
  uint32_t continue_writes(const wire::RocePacket& accepted, PacketRun& run);
  void place_write(const wire::RocePacket& packet, const Extent& destination);
  Fault execute_read(const wire::RocePacket& packet);
  Fault execute_atomic(const wire::RocePacket& packet);
  Fault execute_atomic_write(const wire::RocePacket& packet);
  Fault execute_flush(const wire::RocePacket& packet);
  [[nodiscard]] uint32_t right_to_flush(uint32_t rkey) const;

  // For watched regions, in checked_access.cpp.
  // NOLINTNEXTLINE(modernize-use-nodiscard): only a message of several packets needs the result.
  [[gnu::noinline]] bool count_if_freed(const MemoryKey& region, const Extent& extent,
                                        uint32_t right) const;
  [[gnu::noinline]] Verdict place_watched_write(const wire::RocePacket& packet,
                                                const MemoryKey& region, const Extent& rest);
  void keep_front(const wire::RocePacket& packet, const MemoryKey& region,
                  const Extent& destination);
  [[gnu::noinline]] void handle_behind_late_write(const wire::RocePacket& packet);
  [[nodiscard]] bool leaves_write_late(const wire::RocePacket& packet) const;
  bool resolve_late_write(Extents& extents) const;
  void finish_late_write();

  [[nodiscard, gnu::cold, gnu::noinline]] Evidence evidence(Fault fault,
                                                            const wire::RocePacket& packet) const;
  bool take_receive();
  abi::Completion& complete_receive(const wire::RocePacket& packet, ibv_wc_opcode opcode);
  [[nodiscard]] std::optional<Extent> resolve(uint32_t rkey, uint64_t address, uint32_t length,
                                              uint32_t access,
                                              const MemoryKey** watched = nullptr) const;
  [[nodiscard]] Reply reply_to(const wire::RocePacket& packet, uint32_t msn) const;

  QueuePair& qp_;
  const Path& path_;
  ReplyQueue& replies_;
  wire::Psn expected_;
  uint32_t msn_ = 0;
  std::optional<wire::Operation> in_progress_;
  bool nak_sent_ = false;  ///< for `expected_`, so later packets are dropped with no further NAK
  bool has_late_write_ = false;
  Target target_{};
  // Of the packet in hand.
  uint32_t srq_number_ = 0;
  uint32_t flow_tag_ = 0;
  std::array<AtomicRecord, abi::kMaxReadsInFlight> atomics_{};
  uint32_t atomic_count_ = 0;
  bool is_write_counted_ = false;  ///< the WRITE in progress has been found to reach freed memory
  std::unique_ptr<LateWrite> late_write_;  ///< null unless the QP's context reorders writes
};

}  // namespace urnic::transport
