// What the checker in the shim needs of the daemon: the accesses that only a NIC sees.
#pragma once

#include "abi/commands.h"

namespace urnic::abi {

/// Comes before the context's first object, and passes the process's tally (findings.h). From then
/// on, the daemon heeds the shadows (shadow.h) that the context's requests name.
struct StartCheck {
  static constexpr Op kOp = Op::kStartCheck;
  using Reply = Done;
  /// Whether to answer peers' READs late, and to place their WRITEs out of order in regions with
  /// IBV_ACCESS_RELAXED_ORDERING.
  uint32_t reorders_writes;
};

/// Passes a memfd of shadow_segment_bytes(), sealed against shrinking. Each segment is added once.
struct AddShadowSegment {
  static constexpr Op kOp = Op::kAddShadowSegment;
  using Reply = Done;
  uint32_t segment;
};

/// Has the daemon count peers' accesses to bytes of a region, through its own key or a window's.
/// The accesses still succeed. Marks that the range overlaps lose that part, and all marks go when
/// the region is given other memory.
struct MarkFreed {
  static constexpr Op kOp = Op::kMarkFreed;
  using Reply = Done;
  /// The most marks that a context can have.
  static constexpr uint32_t kMaxMarks = 1U << 16;

  Handle region;
  uint32_t finding;  ///< the index in the tally, or Finding::kNone to leave the range unmarked
  uint64_t address;  ///< as it was registered
  uint64_t length;
};

}  // namespace urnic::abi
