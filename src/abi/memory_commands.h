// How the shim tells the daemon where a region's bytes are, at registration and whenever that
// changes. A region is a list of extents, and the daemon reaches each in its own way.
#pragma once

#include "abi/commands.h"

namespace urnic::abi {

/// Why an extent is copied by address, and not shared with the daemon.
enum class CopyReason : uint8_t {
  kCopyMode,        ///< the daemon runs with `--dma copy`
  kOnDemand,        ///< the region follows the address space
  kPartialPage,     ///< the region covers only a part of the page
  kThreadsRunning,  ///< another thread could have used the pages during a move
  kKernelAccess,    ///< asynchronous I/O, another device or a userfaultfd may use the pages
  kStack,
  kPrivateFile,    ///< a private mapping of a file
  kSharedMapping,  ///< a shared mapping whose file the daemon cannot map
  kHugePages,      ///< private hugetlb pages
  kLocked,
  kProtection,  ///< the pages are executable, or not writable
  kAdvice,      ///< they have advice or a protection key that a move would lose
  kForked,      ///< they were shared until the program forked with other threads running
  kUnmapped,    ///< the program has unmapped them, and the shim keeps them for the key
  kLimit,       ///< the process or the daemon has too many mappings
  kNoPageFile,  ///< the system refused a memfd, or has no /proc
};
inline constexpr size_t kCopyReasons = static_cast<size_t>(CopyReason::kNoPageFile) + 1;

struct RegionExtent {
  enum class Kind : uint8_t {
    kCopied,  ///< `source` is an address in the program
    kShared,  ///< `source` is an offset in the file that the command passes
    kLost,    ///< the pages could not be kept, so any access fails
  };

  uint64_t offset;  ///< from the region's first byte; nothing here need be aligned
  uint64_t length;
  uint64_t source;
  Kind kind;
  CopyReason reason;  ///< for kCopied
  /// For kShared: the file is the program's own, so its pages stay right once the shim has gone.
  uint8_t is_lasting;
};

/// In order of offset, with no overlap. There may be gaps.
struct ExtentList {
  uint32_t count;
  std::array<RegionExtent, 16> extents;
};

/// Registers a region. Bytes that the list leaves out are copied at their own address.
struct RegisterExtents {
  static constexpr Op kOp = Op::kRegisterExtents;
  struct Reply {
    Created created;
    uint32_t is_mapped;  ///< as in SetExtents
  };
  RegisterRegion region;
  ExtentList list;
};

/// Registers bytes of the file that it passes, which the daemon maps in either mode. The region's
/// address is their offset. It needs nothing more of the program, and has no list to change.
struct RegisterFile {
  static constexpr Op kOp = Op::kRegisterFile;
  struct Reply {
    Created created;
    uint32_t is_mapped;  ///< if 0, the daemon cannot map the file, and has made no region
  };
  RegisterRegion region;
};

/// Replaces parts of a region's list. Once it is answered, the daemon has finished with what those
/// parts were. If it fails for a region that exists, the whole region is lost.
struct SetExtents {
  static constexpr Op kOp = Op::kSetExtents;
  struct Reply {
    /// If 0, the daemon cannot map the file, and the bytes of all the shared extents are still
    /// reached as they were.
    uint32_t is_mapped;
  };
  Handle region;
  ExtentList list;
};

/// From its answer until it is sent with 0, or the connection ends, the daemon touches none of the
/// context's regions. Work that needs them waits, and other contexts' work goes on.
struct HoldMemory {
  static constexpr Op kOp = Op::kHoldMemory;
  using Reply = Done;
  uint32_t is_held;
};

}  // namespace urnic::abi
