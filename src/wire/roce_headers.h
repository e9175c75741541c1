// The InfiniBand transport headers that RoCEv2 carries in UDP, laid out as on the wire.
#pragma once

#include <cstdint>

#include "wire/bytes.h"
#include "wire/psn.h"

namespace urnic::wire {

inline constexpr size_t kIcrcBytes = 4;
inline constexpr uint16_t kDefaultPkey = 0xffff;

/// Base transport header.
struct Bth {
  static constexpr uint8_t kSolicited = 0x80;
  static constexpr uint8_t kMigrated = 0x40;
  static constexpr unsigned kPadShift = 4;
  static constexpr uint8_t kBecn = 0x40;
  static constexpr uint8_t kAckRequest = 0x80;

  uint8_t opcode;
  uint8_t flags;  // solicited(1) migrated(1) pad(2) version(4)
  Be16 pkey;
  uint8_t congestion;  // FECN(1) BECN(1) reserved(6)
  Be24 destination_qp;
  uint8_t ack_flags;  // ack request(1) reserved(7)
  Be24 psn;

  [[nodiscard]] bool solicited() const { return (flags & kSolicited) != 0; }
  [[nodiscard]] unsigned pad_bytes() const { return (flags >> kPadShift) & 3U; }
  [[nodiscard]] unsigned version() const { return flags & 0xfU; }
  [[nodiscard]] bool ack_requested() const { return (ack_flags & kAckRequest) != 0; }
};
static_assert(sizeof(Bth) == 12);

/// Datagram extended transport header.
struct Deth {
  Be32 qkey;
  uint8_t reserved;
  Be24 source_qp;
};
static_assert(sizeof(Deth) == 8);

struct XrcEth {
  uint8_t reserved;
  Be24 srq_number;
};
static_assert(sizeof(XrcEth) == 4);

/// FLUSH extended transport header.
struct Feth {
  Be32 bits;  // reserved(26) level(2) placement(4)

  [[nodiscard]] bool whole_region() const { return ((bits.get() >> 4) & 3) == 1; }
  [[nodiscard]] bool wants_persistence() const { return (bits.get() & 2) != 0; }
};
static_assert(sizeof(Feth) == 4);

/// RDMA extended transport header.
struct Reth {
  Be64 address;
  Be32 rkey;
  Be32 length;
};
static_assert(sizeof(Reth) == 16);

struct AtomicEth {
  Be64 address;
  Be32 rkey;
  Be64 swap_or_add;
  Be64 compare;
};
static_assert(sizeof(AtomicEth) == 28);

/// The values of an AETH syndrome that are not ranges.
enum class Nak : uint8_t {
  kSequenceError = 0x60,
  kInvalidRequest = 0x61,
  kRemoteAccessError = 0x62,
  kRemoteOperationalError = 0x63,
};

/// ACK extended transport header.
struct Aeth {
  static constexpr uint8_t kAckWithoutCredits = 0x1f;
  static constexpr uint8_t kRnrNak = 0x20;  // plus the timer code

  uint8_t syndrome;
  Be24 msn;

  [[nodiscard]] bool is_ack() const { return syndrome < kRnrNak; }
  [[nodiscard]] bool is_rnr_nak() const { return (syndrome & 0xe0) == kRnrNak; }
  [[nodiscard]] uint8_t rnr_timer() const { return syndrome & 0x1f; }
};
static_assert(sizeof(Aeth) == 4);

struct AtomicAckEth {
  Be64 original;
};

/// Immediate data. Verbs keeps it in network order, so it is never swapped.
struct ImmDt {
  std::array<uint8_t, 4> bytes;
};

/// Invalidate extended transport header.
struct Ieth {
  Be32 rkey;
};

/// Whether a packet's P_Key admits it to a queue pair that holds `own`.
constexpr bool pkeys_match(uint16_t own, uint16_t packet) {
  constexpr uint16_t kFullMember = 0x8000;
  const unsigned partition = own & ~kFullMember;
  return partition != 0 && partition == static_cast<unsigned>(packet & ~kFullMember) &&
         ((own | packet) & kFullMember) != 0;
}

}  // namespace urnic::wire
