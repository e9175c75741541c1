// Send and receive queues in shared memory. The program writes entries and then one doorbell
// record per batch; the daemon only reads entries, and never believes them.
//
// A send entry is a run of 64-byte blocks: a control segment, the address segment that its
// operation needs, then either data segments or inline bytes. An entry that starts near the end of
// the ring runs on into spare blocks, so neither side ever handles a wrapped entry.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <string_view>

#include "abi/capacity.h"
#include "abi/shadow.h"

namespace urnic::abi {

inline constexpr uint32_t kBlockBytes = 64;

/// Starts every work queue. Each side writes its own cache line. Counts run freely and wrap.
struct QueueRecord {
  alignas(kBlockBytes) std::atomic<uint32_t> posted;
  /// Set while the daemon is not looking at `posted`, so that a post must ring the doorbell.
  alignas(kBlockBytes) std::atomic<uint32_t> wants_doorbell;
  /// Entries that the daemon has copied. Kept only for shared receive queues.
  std::atomic<uint32_t> taken;
};

struct ControlSegment {
  uint8_t opcode;  ///< ibv_wr_opcode
  uint8_t flags;   ///< ibv_send_flags
  uint8_t blocks;
  uint8_t sge_count;
  uint32_t length;
  /// Immediate data in network order, or the key to invalidate. In a checked context, a READ's or
  /// an atomic's ShadowPosition.
  uint32_t operand;
  uint32_t srq_number;
  uint64_t wr_id;
};

struct RdmaSegment {
  uint64_t address;
  uint32_t rkey;
};

struct AtomicSegment {
  RdmaSegment target;
  uint64_t swap_or_add;
  uint64_t compare;
};

/// A resolved destination. It is copied into each entry, so the handle may go right after a post.
struct AddressVector {
  std::array<uint8_t, 16> gid;
  std::array<uint8_t, 6> mac;
  uint16_t udp_source_port;
  uint32_t flow_label;
  uint8_t source_gid_index;
  uint8_t traffic_class;
  uint8_t hop_limit;
  uint8_t service_level;
};

struct DatagramSegment {
  AddressVector vector;
  uint32_t qp_number;
  uint32_t qkey;
};

struct BindSegment {
  uint64_t address;
  uint64_t length;
  uint32_t window_key;  ///< the key that the window is to have
  uint32_t region_key;
  uint32_t access;
};

/// The front of a send entry. Its data starts at data_offset(), inside the unused part of this.
struct SendHeader {
  ControlSegment control;
  union {
    RdmaSegment rdma;
    AtomicSegment atomic;
    DatagramSegment datagram;
    BindSegment bind;
  };
};
static_assert(sizeof(SendHeader) == kBlockBytes);

/// What both ends of a send queue know about a work request's opcode.
struct WorkOpcode {
  /// The segment that follows the control segment, except on a UD QP.
  enum class Segment : uint8_t { kNone, kRdma, kAtomic, kBind };
  /// What the entry's buffers are for. Only a source may be inline.
  enum class Buffers : uint8_t { kNone, kSource, kTarget };
  static constexpr uint8_t kNoPacket = 0xff;

  ibv_wr_opcode opcode;
  std::string_view name;
  uint32_t qp_types;  ///< a bit for each ibv_qp_type that may post it
  Segment segment;
  Buffers buffers;
  ibv_wc_opcode completion;
  /// The low five bits of the BTH opcode, for a message of one packet. All else that the transport
  /// needs follows from that opcode's row in wire/opcode.h.
  uint8_t bth_code = kNoPacket;
};

/// By opcode. No type of QP may post the opcodes that have no row, of which the last is one.
inline constexpr auto kWorkOpcodes = [] {
  using Segment = WorkOpcode::Segment;
  using enum WorkOpcode::Buffers;
  constexpr uint32_t kReliable = 1U << IBV_QPT_RC | 1U << IBV_QPT_XRC_SEND;
  constexpr uint32_t kConnected = kReliable | 1U << IBV_QPT_UC;
  constexpr uint32_t kRoce = kConnected | 1U << IBV_QPT_UD;
  constexpr uint32_t kAll = kRoce | 1U << IBV_QPT_RAW_PACKET;
  // clang-format off
  constexpr WorkOpcode kRows[] = {
    {IBV_WR_SEND, "SEND", kAll, Segment::kNone, kSource, IBV_WC_SEND, 0x04},
    {IBV_WR_SEND_WITH_IMM, "SEND_WITH_IMM", kRoce, Segment::kNone, kSource, IBV_WC_SEND, 0x05},
    {IBV_WR_SEND_WITH_INV, "SEND_WITH_INV", kReliable, Segment::kNone, kSource, IBV_WC_SEND, 0x17},
    {IBV_WR_RDMA_WRITE, "RDMA_WRITE", kConnected, Segment::kRdma, kSource, IBV_WC_RDMA_WRITE, 0x0a},
    {IBV_WR_RDMA_WRITE_WITH_IMM, "RDMA_WRITE_WITH_IMM", kConnected, Segment::kRdma, kSource,
     IBV_WC_RDMA_WRITE, 0x0b},
    {IBV_WR_RDMA_READ, "RDMA_READ", kReliable, Segment::kRdma, kTarget, IBV_WC_RDMA_READ, 0x0c},
    {IBV_WR_ATOMIC_CMP_AND_SWP, "ATOMIC_CMP_AND_SWP", kReliable, Segment::kAtomic, kTarget,
     IBV_WC_COMP_SWAP, 0x13},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, "ATOMIC_FETCH_AND_ADD", kReliable, Segment::kAtomic, kTarget,
     IBV_WC_FETCH_ADD, 0x14},
    {IBV_WR_ATOMIC_WRITE, "ATOMIC_WRITE", kReliable, Segment::kRdma, kSource, IBV_WC_ATOMIC_WRITE,
     0x1d},
    {IBV_WR_LOCAL_INV, "LOCAL_INV", kConnected, Segment::kNone, kNone, IBV_WC_LOCAL_INV},
    {IBV_WR_BIND_MW, "BIND_MW", kConnected, Segment::kBind, kNone, IBV_WC_BIND_MW},
  };
  // clang-format on
  std::array<WorkOpcode, 32> table{};
  // GCC 12 loses the default of `bth_code` in the rows that are never assigned.
  table.fill({.bth_code = WorkOpcode::kNoPacket});
  for (const WorkOpcode& row : kRows) table.at(row.opcode) = row;
  return table;
}();
static_assert(kWorkOpcodes.back().qp_types == 0);

constexpr const WorkOpcode& work_opcode(uint32_t opcode) {
  return kWorkOpcodes[std::min<size_t>(opcode, kWorkOpcodes.size() - 1)];
}

constexpr uint32_t data_offset(ibv_qp_type type, uint8_t opcode) {
  constexpr uint32_t kStart = sizeof(ControlSegment);
  if (type == IBV_QPT_UD) return kStart + sizeof(DatagramSegment);
  switch (work_opcode(opcode).segment) {
    case WorkOpcode::Segment::kRdma: return kStart + sizeof(RdmaSegment);
    case WorkOpcode::Segment::kAtomic: return kStart + sizeof(AtomicSegment);
    case WorkOpcode::Segment::kBind: return kStart + sizeof(BindSegment);
    case WorkOpcode::Segment::kNone: break;
  }
  return kStart;
}

constexpr uint32_t blocks_for(uint32_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

static_assert(kMaxSge * sizeof(ibv_sge) <= kMaxInlineBytes);

/// A queue holds a power of two of entries, or none.
constexpr uint32_t granted_depth(uint32_t requested) {
  return requested == 0 ? 0 : std::bit_ceil(requested);
}

/// Where things are in a send queue's memory.
class SendRing {
 public:
  SendRing() = default;
  explicit SendRing(const ibv_qp_cap& cap)
      : depth_(granted_depth(cap.max_send_wr)),
        entry_blocks_(1 + blocks_for(std::max<uint32_t>(cap.max_send_sge * sizeof(ibv_sge),
                                                        cap.max_inline_data))),
        block_mask_(std::bit_ceil(depth_ * entry_blocks_) - 1) {}

  [[nodiscard]] size_t bytes() const {
    return sizeof(QueueRecord) + size_t{block_mask_ + entry_blocks_} * kBlockBytes;
  }
  void place_at(uint8_t* memory) { memory_ = memory; }

  [[nodiscard]] uint32_t depth() const { return depth_; }
  /// The most blocks that one entry may have.
  [[nodiscard]] uint32_t entry_blocks() const { return entry_blocks_; }
  [[nodiscard]] QueueRecord& record() const { return *reinterpret_cast<QueueRecord*>(memory_); }
  [[nodiscard]] uint8_t* block(uint32_t index) const {
    return memory_ + sizeof(QueueRecord) + size_t{index & block_mask_} * kBlockBytes;
  }

 private:
  uint8_t* memory_ = nullptr;
  uint32_t depth_ = 0;
  uint32_t entry_blocks_ = 0;
  uint32_t block_mask_ = 0;
};

/// The front of a receive entry. Its data segments follow.
struct ReceiveHeader {
  uint64_t wr_id;
  uint32_t sge_count;
  ShadowPosition shadow;
};

/// Where things are in a receive queue's memory.
class ReceiveRing {
 public:
  ReceiveRing() = default;
  ReceiveRing(uint32_t max_wr, uint32_t max_sge)
      : depth_(granted_depth(max_wr)), max_sge_(max_sge) {}

  [[nodiscard]] size_t bytes() const { return sizeof(QueueRecord) + depth_ * entry_bytes(); }
  void place_at(uint8_t* memory) { memory_ = memory; }

  [[nodiscard]] uint32_t depth() const { return depth_; }
  [[nodiscard]] uint32_t max_sge() const { return max_sge_; }
  [[nodiscard]] size_t entry_bytes() const {
    return sizeof(ReceiveHeader) + max_sge_ * sizeof(ibv_sge);
  }
  [[nodiscard]] QueueRecord& record() const { return *reinterpret_cast<QueueRecord*>(memory_); }
  [[nodiscard]] uint8_t* entry(uint32_t index) const {
    return memory_ + sizeof(QueueRecord) + (index & (depth_ - 1)) * entry_bytes();
  }

 private:
  uint8_t* memory_ = nullptr;
  uint32_t depth_ = 0;
  uint32_t max_sge_ = 0;
};

}  // namespace urnic::abi
