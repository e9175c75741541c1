// How a checked process tells the `urnic` that started it what the checker has found.
//
// The process connects to a SOCK_SEQPACKET socket as it first opens a device. Each message is one
// of the structures below, and the first is Hello. A finding is described once, and its occurrences
// are counted in shared memory, so the counts outlast a process that is killed.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "abi/fingerprint.h"

namespace urnic::abi {

/// The path of the socket. The checker is on if this is set.
inline constexpr const char* kCheckVariable = "URNIC_CHECK";
/// The seed of --check=timing, in decimal. The NIC's timing is ordinary unless this is set.
inline constexpr const char* kCheckSeedVariable = "URNIC_CHECK_SEED";
/// If this is set, send buffers are marked for Valgrind and ASan too.
inline constexpr const char* kCheckMarkSendsVariable = "URNIC_CHECK_MARK_SENDS";

enum class FindingKind : uint8_t {
  kSendBufferChanged,
  kReceiveBufferWritten,
  kReadBufferWritten,
  kBufferPostedTwice,
  kDeregisteredInUse,
  kFreedInUse,
  kKeyUsedAfterFree,
  kMissingFence,
  kCqTooSmall,
  kNoSignalledRequest,
  kCapacityExceeded,
  kFailedCompletionRead,
  kEventNotAcknowledged,
  kObjectNotDestroyed,
};

/// By kind, the names that reports, suppressions and the manual use.
inline constexpr auto kFindingNames = std::to_array<std::string_view>({
    "send-buffer-changed",
    "receive-buffer-written",
    "read-buffer-written",
    "buffer-posted-twice",
    "deregistered-in-use",
    "freed-in-use",
    "key-used-after-free",
    "missing-fence",
    "cq-too-small",
    "no-signalled-request",
    "capacity-exceeded",
    "failed-completion-read",
    "event-not-acknowledged",
    "object-not-destroyed",
});
static_assert(kFindingNames.size() == static_cast<size_t>(FindingKind::kObjectNotDestroyed) + 1);

/// The most findings that one process can describe.
inline constexpr uint32_t kMaxFindings = 1U << 15;

/// One finding's place in the process's tally, which is an array of kMaxFindings of these.
struct FindingCount {
  /// The occurrences. For kObjectNotDestroyed, the objects that exist now.
  std::atomic<uint64_t> count;
  // For Finding::When::kOnPeerAccess, the daemon fills in the first access, and then releases the
  // count.
  uint64_t address;    ///< in the process
  uint32_t length;     ///< of that packet's part of the access
  uint32_t qp_number;  ///< the process's own QP
  uint32_t access;     ///< IBV_ACCESS_REMOTE_WRITE, _READ or _ATOMIC
};
inline constexpr size_t kTallyBytes = kMaxFindings * sizeof(FindingCount);

enum class CheckMessage : uint8_t { kHello, kModule, kFinding, kTooManyFindings };

/// Passes the tally, in a memfd that is sealed against shrinking. The listener answers with one
/// zero byte, or with the text of why it cannot check the process.
struct CheckHello {
  CheckMessage type = CheckMessage::kHello;
  ShortFingerprint fingerprint = short_fingerprint();
  int32_t pid;                ///< as the process knows it
  std::array<char, 68> host;  ///< empty unless the process is on a host of a cluster
};

/// A program or a library, which is described before the first finding with a frame in it. Number 0
/// is the program, which follows Hello.
struct CheckModule {
  CheckMessage type = CheckMessage::kModule;
  uint32_t number;
  std::array<char, 4096> path;
};

struct CodeAddress {
  static constexpr uint32_t kNoModule = UINT32_MAX;

  uint32_t module;
  /// A return address, less the module's load bias, and so as in its ELF file.
  uint64_t address;
};

struct FindingStack {
  static constexpr uint32_t kMaxFrames = 24;

  std::array<char, 64> title;  ///< such as "the request was posted"
  uint32_t frame_count;
  std::array<CodeAddress, kMaxFrames> frames;  ///< the innermost first, without the shim's own
};

/// Texts are padded with zeros. The details are those of the first occurrence.
struct Finding {
  static constexpr uint32_t kNone = UINT32_MAX;

  enum class When : uint8_t {
    kNow,
    /// It has happened only once its count is not 0. Its request and bytes are then in the count.
    kOnPeerAccess,
    /// It stands if its count is not 0 when the process ends. `text` is then the objects' type.
    kAtEnd,
    /// It has not happened, and has no index. The listener answers with one byte, which is 1 if a
    /// suppression would take it.
    kNever,
  };

  CheckMessage type = CheckMessage::kFinding;
  FindingKind kind;
  When when;
  uint8_t has_wr_id;
  uint8_t qp_type;  ///< the ibv_qp_type of the request's queue, or 0
  uint32_t index;   ///< in the tally
  /// A kOnPeerAccess finding that this one describes better, and that is then left out.
  uint32_t replaces = kNone;
  /// What happened, as a sentence that starts in lower case and has no full stop.
  std::array<char, 320> text;
  std::array<char, 64> device;
  uint32_t qp_number;  ///< 0 for none
  uint64_t wr_id;
  // The bytes that the finding is about. The length is 0 if there are none.
  uint64_t address;
  uint64_t length;
  uint8_t stack_count;
  /// Two findings of one kind are the same if so many of their first stacks are.
  uint8_t identifying_stacks;
  std::array<FindingStack, 4> stacks;
};

/// The process has found more than kMaxFindings different things, and describes no more.
struct TooManyFindings {
  CheckMessage type = CheckMessage::kTooManyFindings;
};

}  // namespace urnic::abi
