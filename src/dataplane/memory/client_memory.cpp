#include "dataplane/memory/client_memory.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <climits>

#include "dataplane/memory/confinement.h"

namespace urnic::dataplane {
namespace {

using transport::Direction;

/// The ranges on one side of a copy that are still to do.
class PendingRanges {
 public:
  // NOLINTNEXTLINE(*-member-init): the slots are many, and each is written before it is read.
  explicit PendingRanges(std::span<const iovec> ranges) : end_(first_ + ranges.size()) {
    std::ranges::copy(ranges, &slots_[first_]);
  }

  [[nodiscard]] bool empty() const { return first_ == end_; }
  [[nodiscard]] std::span<const iovec> all() const {
    return {slots_.data() + first_, end_ - first_};
  }

  /// `guard`, and then as many of the ranges as one call takes.
  std::span<const iovec> behind(iovec guard) {
    slots_[first_ - 1] = guard;
    return {&slots_[first_ - 1], std::min<size_t>(end_ - first_ + 1, IOV_MAX)};
  }

  void advance(size_t bytes) {
    for (; !empty() && bytes >= slots_[first_].iov_len; ++first_) bytes -= slots_[first_].iov_len;
    if (empty()) return;
    iovec& range = slots_[first_];
    range = {static_cast<uint8_t*>(range.iov_base) + bytes, range.iov_len - bytes};
  }

 private:
  std::array<iovec, IOV_MAX + 1> slots_;
  size_t first_ = 1;
  size_t end_;
};

/// Takes a call for each range of the program's. Each is made up of whole local ranges.
size_t copy_through(const abi::Fd& file, Direction direction, std::span<const iovec> local,
                    std::span<const iovec> program) {
  const auto call = direction == Direction::kToProgram ? pwritev : preadv;
  size_t total = 0;
  for (const iovec& range : program) {
    int count = 0;
    for (size_t bytes = 0; bytes < range.iov_len; ++count) bytes += local[count].iov_len;
    const size_t copied = std::max<ssize_t>(
        call(file.get(), local.data(), count, reinterpret_cast<off_t>(range.iov_base)), 0);
    total += copied;
    if (copied != range.iov_len) break;
    local = local.subspan(count);
  }
  return total;
}

/// A process, for as long as it runs the program that mapped the guard.
class GuardedPid {
 public:
  GuardedPid(pid_t pid, const abi::MemoryProbe& guard) : pid_(pid), guard_(guard) {}

  /// Makes one call, and returns the bytes that it copied. Nothing if it failed at the guard.
  std::optional<size_t> copy(Direction direction, PendingRanges& local,
                             PendingRanges& program) const {
    const bool writes = direction == Direction::kToProgram;
    uint64_t word = writes ? guard_.value : ~guard_.value;
    const auto here = local.behind({&word, sizeof(word)});
    const auto there = program.behind({reinterpret_cast<void*>(guard_.address), sizeof(word)});
    const auto call = writes ? process_vm_writev : process_vm_readv;
    const ssize_t copied = call(pid_, here.data(), here.size(), there.data(), there.size(), 0);
    if (copied < static_cast<ssize_t>(sizeof(word)) || word != guard_.value) return std::nullopt;
    return copied - sizeof(word);
  }

  [[nodiscard]] bool reaches_guard(Direction direction) const {
    PendingRanges local({});
    PendingRanges program({});
    return copy(direction, local, program).has_value();
  }

 private:
  pid_t pid_;
  abi::MemoryProbe guard_;
};

/// The two ways to a program. At least one works at first.
struct MemoryRoutes {
  GuardedPid pid;
  std::atomic<bool> uses_pid;
  abi::Fd file;
};

class ProgramMemory final : public transport::AddressSpace {
 public:
  ProgramMemory(std::shared_ptr<MemoryRoutes> routes, bool obeys_protection)
      : routes_(std::move(routes)), obeys_protection_(obeys_protection) {}

  size_t copy(Direction direction, std::span<const iovec> local,
              std::span<const iovec> program) override {
    // A system call is no barrier, so this orders earlier accesses before the first range. Linux
    // orders the ranges themselves: after each, it drops its reference to the pages with an atomic
    // operation that is a full barrier. Both pair with the barrier of a program that polls.
    if (direction == Direction::kToProgram) std::atomic_thread_fence(std::memory_order_release);
    const abi::Fd& file = routes_->file;
    if (!routes_->uses_pid.load(std::memory_order_relaxed)) {
      return copy_through(file, direction, local, program);
    }
    // The descriptor is slower for each byte, but spares the kernel its search for the process.
    constexpr size_t kSmallBytes = 1024;
    if (direction == Direction::kFromProgram && file && !obeys_protection_ && local.size() == 1 &&
        local[0].iov_len <= kSmallBytes) {
      const ssize_t copied = ::pread(file.get(), local[0].iov_base, local[0].iov_len,
                                     reinterpret_cast<off_t>(program[0].iov_base));
      if (copied == static_cast<ssize_t>(local[0].iov_len)) return copied;
    }
    return copy_by_pid_first(direction, local, program);
  }

  [[nodiscard]] bool has_ended() const override {
    if (!routes_->file) {
      return !routes_->pid.reaches_guard(Direction::kFromProgram) && errno != EPERM;
    }
    // A living address space gives an error for an unmapped page, and a dead one end of file.
    char byte = 0;
    return ::pread(routes_->file.get(), &byte, 1, 0) == 0;
  }

 private:
  size_t copy_by_pid_first(Direction direction, std::span<const iovec> all_local,
                           std::span<const iovec> all_program) {
    const abi::Fd& file = routes_->file;
    PendingRanges local(all_local);
    PendingRanges program(all_program);
    size_t total = 0;
    std::optional<size_t> copied;
    while ((copied = routes_->pid.copy(direction, local, program)).value_or(0) != 0) {
      total += *copied;
      local.advance(*copied);
      if (local.empty()) return total;
      program.advance(*copied);
    }
    const bool has_pid_failed = !copied;
    if (!file || (obeys_protection_ && !has_pid_failed)) return total;
    // Trying it again would cost a call for each burst, and Yama logs those that it refuses.
    if (has_pid_failed) routes_->uses_pid.store(false, std::memory_order_relaxed);
    return total + copy_through(file, direction, local.all(), program.all());
  }

  std::shared_ptr<MemoryRoutes> routes_;
  bool obeys_protection_;
};

bool reaches_probe(const abi::Fd& file, const abi::MemoryProbe& probe) {
  uint64_t word = ~probe.value;
  const auto address = static_cast<off_t>(probe.address);
  return ::pread(file.get(), &word, sizeof(word), address) == sizeof(word) && word == probe.value &&
         ::pwrite(file.get(), &word, sizeof(word), address) == sizeof(word);
}

/// `error` is why the program could not open its /proc/self/mem.
std::string advice_for_memory_file(int error) {
  switch (error) {
    case 0:
      return "its /proc/self/mem did not arrive or does not work; raise urnicd's limit on "
             "open files, or check the security policy";
    case ENOENT: return "it has no /proc. Mount /proc where it runs";
    case EACCES:
      return "it may not open its own /proc/self/mem. That is so in a process that was "
             "not dumpable when it started: fork first, and then change user or clear "
             "PR_SET_DUMPABLE in the child, or run urnicd as root with CAP_SYS_PTRACE";
    default: return abi::system_error("it cannot open /proc/self/mem", error).what();
  }
}

}  // namespace

ClientMemory attach_memory(const ucred& peer, abi::Fd proc_mem, const abi::MemoryProbe& probe) {
  if (proc_mem && !(is_memory_file(proc_mem) && reaches_probe(proc_mem, probe))) proc_mem = {};
  const GuardedPid pid(peer.pid, probe);
  // A seccomp filter may allow one direction and not the other.
  const bool uses_pid = probe.is_unguarded == 0 && is_as_free_as_daemon(peer) &&
                        pid.reaches_guard(Direction::kFromProgram) &&
                        pid.reaches_guard(Direction::kToProgram);
  if (!uses_pid && !proc_mem) {
    throw abi::Error(EPERM, "the daemon cannot reach this program's memory by its pid, and " +
                                advice_for_memory_file(probe.file_error));
  }
  if (!uses_pid) spdlog::debug("process {} is reached through /proc/self/mem", peer.pid);
  const std::shared_ptr<MemoryRoutes> routes(new MemoryRoutes{pid, uses_pid, std::move(proc_mem)});
  return {std::make_shared<ProgramMemory>(routes, false),
          std::make_shared<ProgramMemory>(routes, true)};
}

}  // namespace urnic::dataplane
