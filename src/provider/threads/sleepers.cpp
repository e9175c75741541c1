#include "provider/threads/sleepers.h"

#include <sys/stat.h>

#include "provider/linking/dynamic_linker.h"

namespace urnic::provider {
namespace {

constexpr size_t kMaxSleepers = 1024;

/// How far below its record a thread may be asleep. A signal's frame takes more than this, so a
/// thread that sleeps in a handler is not taken to be in the wait that the signal interrupted.
constexpr size_t kMaxWaitDepth = 1024;
/// Room for the hook's frame, from its record up to its return address.
constexpr size_t kMaxHookFrame = 512;

std::array<uint32_t, kMaxSleepers> listed_threads;
std::array<Sleeper, kMaxSleepers> found_sleepers;

/// Only the C library is known to run almost no code between a system call's return and its own.
Range trusted_callees;
[[gnu::constructor]] void find_trusted_callees() { trusted_callees = libc_code(); }

bool is_trusted(const void* callee) {
  return callee == reinterpret_cast<void*>(plain_syscall) ||
         trusted_callees.overlaps(bytes_at(callee, 1));
}

/// What /proc/PID/task/TID/syscall says of a thread that is blocked in a system call.
struct BlockedCall {
  long number;
  std::array<uint64_t, 6> arguments;
  uint64_t stack_pointer;
  uint64_t instruction;
};

std::string_view read_thread_file(const ProcFile& threads, uint32_t thread, std::string_view name,
                                  std::span<char> buffer) {
  std::array<char, 32> path{};
  constexpr size_t kMaxDigits = 10;
  std::ranges::copy(name, std::to_chars(path.data(), path.data() + kMaxDigits, thread).ptr);
  return ProcFile(threads, path.data()).read(buffer);
}

/// The text is "running", or starts with -1, for a thread that is in no such call.
std::optional<BlockedCall> parse_blocked_call(std::string_view text) {
  std::array<uint64_t, 9> words{};
  for (uint64_t& word : words) {
    const std::optional<uint64_t> number = take_proc_number(text);
    if (!number) return std::nullopt;
    word = *number;
  }
  const auto [number, first, second, third, fourth, fifth, sixth, stack, instruction] = words;
  return BlockedCall{
      static_cast<long>(number), {first, second, third, fourth, fifth, sixth}, stack, instruction};
}

/// Whether the thread is in the call that the record describes, and not in one that it made after
/// it had jumped out of that.
bool is_call_of(const BlockedCall& call, const WaitRecord& record) {
  const WaitKind kind = wait_kind_of(call.number);
  if (kind == WaitKind::kFutex &&
      call.arguments[0] == reinterpret_cast<uintptr_t>(&PauseGate::closer))
    return true;
  // On AArch64 a call pushes no return address, so a stale record can outlast it whole.
  const bool is_in_libc = trusted_callees.overlaps({call.instruction, call.instruction + 1});
  if (!is_in_libc && record.callee != reinterpret_cast<void*>(plain_syscall)) return false;
  const auto is_recorded = [&](uint64_t address) {
    return std::ranges::any_of(record.memory, [&](Range range) {
      return address == range.start || (address > range.start && address < range.end);
    });
  };
#ifdef __aarch64__
  // There is no pause system call here.
  if (kind == WaitKind::kPoll && record.kind == WaitKind::kSignal) return call.arguments[0] == 0;
#endif
  if (kind != record.kind) return false;
  // These are the calls that the C library also makes for itself, past the hooks.
  switch (kind) {
    case WaitKind::kFutex:
    case WaitKind::kPoll: return is_recorded(call.arguments[0]);
    case WaitKind::kChild:
    case WaitKind::kRead:
    case WaitKind::kReceive: return is_recorded(call.arguments[1]);
    default: return kind != WaitKind::kNone;
  }
}

}  // namespace

SleeperSearch::SleeperSearch() {
  std::array<char, 64> buffer{};
  bare_call(SYS_readlinkat, AT_FDCWD, "/proc/thread-self", buffer.data(), buffer.size() - 1);
  std::string_view link = buffer.data();
  link.remove_prefix(link.rfind('/') + 1);
  own_id_ = take_proc_number(link).value_or(0);
}

std::optional<std::span<const Sleeper>> SleeperSearch::find_all() const {
  // The threads are listed first, so that one which ends later and wakes its joiner is noticed.
  size_t listed = 0;
  const bool is_listed = threads_.all_entries([&](std::string_view name) {
    const uint64_t thread = take_proc_number(name).value_or(0);
    if (thread == own_id_) return true;
    if (listed == listed_threads.size()) return false;
    listed_threads[listed++] = thread;
    return true;
  });
  if (!is_listed) return std::nullopt;

  size_t count = 0;
  for (const uint32_t thread : std::span(listed_threads.data(), listed)) {
    if (const std::optional<Sleeper> sleeper = find(thread)) {
      found_sleepers[count++] = *sleeper;
    } else if (!has_ended(thread)) {
      return std::nullopt;
    }
  }
  // A listing can miss threads while others start or end.
  if (count_threads() != listed + 1) return std::nullopt;
  return std::span(found_sleepers.data(), count);
}

std::optional<Sleeper> SleeperSearch::find(uint32_t thread) const {
  std::array<char, kMaxWaitDepth + kMaxHookFrame> buffer;
  const std::optional<BlockedCall> call =
      parse_blocked_call(read_thread_file(threads_, thread, "/syscall", buffer));
  if (!call) return std::nullopt;

  const std::string_view stack = memory_.read(buffer, call->stack_pointer);
  const auto holds = [&](uintptr_t address, uintptr_t word) {
    const size_t offset = address - call->stack_pointer;
    return offset < stack.size() && stack.size() - offset >= sizeof(word) &&
           std::memcmp(&stack[offset], &word, sizeof(word)) == 0;
  };
  for (size_t depth = 0; depth < kMaxWaitDepth && depth + sizeof(WaitRecord) <= stack.size();
       depth += alignof(WaitRecord)) {
    const uintptr_t address = call->stack_pointer + depth;
    if (!holds(address, address ^ WaitRecord::kSeal)) continue;
    WaitRecord record{};
    std::memcpy(&record, &stack[depth], sizeof(record));
    if (holds(reinterpret_cast<uintptr_t>(record.return_slot), record.return_address) &&
        is_trusted(record.callee) && is_call_of(*call, record))
      return Sleeper{call->stack_pointer, record};
  }
  return std::nullopt;
}

/// Only the main thread stays listed for long after it has ended. Another may have woken its joiner
/// a moment ago.
bool SleeperSearch::has_ended(uint32_t thread) const {
  if (thread != listed_threads[0]) return false;
  std::array<char, 128> buffer;
  const std::string_view text = read_thread_file(threads_, thread, "/stat", buffer);
  const size_t name_end = text.rfind(')');
  return name_end != std::string_view::npos && text.substr(name_end).starts_with(") Z");
}

size_t count_threads() {
  // The folder has a link for each thread, and two more.
  struct statx status{};
  bare_call(SYS_statx, AT_FDCWD, "/proc/self/task", 0, STATX_NLINK, &status);
  return std::max<size_t>(status.stx_nlink, 2) - 2;
}

}  // namespace urnic::provider
