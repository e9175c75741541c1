#include "dataplane/client_memory.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "dataplane/confinement.h"

namespace urnic::dataplane {
namespace {

using transport::Direction;

class ProcessMemory final : public transport::AddressSpace {
 public:
  /// `file` is its /proc/self/mem, or empty.
  ProcessMemory(pid_t pid, abi::Fd file) : pid_(pid), file_(std::move(file)) {}

  size_t copy(Direction direction, std::span<const iovec> local,
              std::span<const iovec> program) override {
    // The descriptor is slower for each byte, but spares the kernel its search for the process.
    constexpr size_t kSmallBytes = 1024;
    if (direction == Direction::kFromProgram && file_ && local.size() == 1 &&
        local[0].iov_len <= kSmallBytes) {
      const ssize_t copied = ::pread(file_.get(), local[0].iov_base, local[0].iov_len,
                                     reinterpret_cast<off_t>(program[0].iov_base));
      if (copied > 0) return copied;
    }
    const auto call = direction == Direction::kToProgram ? process_vm_writev : process_vm_readv;
    return std::max<ssize_t>(
        call(pid_, local.data(), local.size(), program.data(), program.size(), 0), 0);
  }

  [[nodiscard]] bool has_ended() const override {
    char byte = 0;
    const iovec local{&byte, 1};
    const iovec nowhere{nullptr, 1};
    return ::process_vm_readv(pid_, &local, 1, &nowhere, 1, 0) < 0 && errno == ESRCH;
  }

 private:
  pid_t pid_;
  abi::Fd file_;
};

/// Takes a call for each range of the program's. Each is made up of whole local ranges.
class DescriptorMemory final : public transport::AddressSpace {
 public:
  explicit DescriptorMemory(abi::Fd file) : file_(std::move(file)) {}

  size_t copy(Direction direction, std::span<const iovec> local,
              std::span<const iovec> program) override {
    const auto call = direction == Direction::kToProgram ? pwritev : preadv;
    size_t total = 0;
    for (const iovec& range : program) {
      int count = 0;
      for (size_t bytes = 0; bytes < range.iov_len; ++count) bytes += local[count].iov_len;
      const size_t copied = std::max<ssize_t>(
          call(file_.get(), local.data(), count, reinterpret_cast<off_t>(range.iov_base)), 0);
      total += copied;
      if (copied != range.iov_len) break;
      local = local.subspan(count);
    }
    return total;
  }

  /// A living address space gives an error for an unmapped page, and a dead one end of file.
  [[nodiscard]] bool has_ended() const override {
    char byte = 0;
    return ::pread(file_.get(), &byte, 1, 0) == 0;
  }

 private:
  abi::Fd file_;
};

/// A seccomp filter may allow one direction and not the other.
bool reaches(transport::AddressSpace& space, Probe probe) {
  uint64_t value = ~probe.value;
  return space.copy_word(Direction::kFromProgram, probe.address, value) && value == probe.value &&
         space.copy_word(Direction::kToProgram, probe.address, value);
}

}  // namespace

std::shared_ptr<transport::AddressSpace> attach_memory(const ucred& peer, abi::Fd proc_mem,
                                                       Probe probe) {
  if (proc_mem && !is_memory_file(proc_mem)) proc_mem = {};
  if (is_as_free_as_daemon(peer)) {
    if (ProcessMemory by_pid(peer.pid, {}); reaches(by_pid, probe)) {
      return std::make_shared<ProcessMemory>(peer.pid, std::move(proc_mem));
    }
  }
  if (proc_mem) {
    auto space = std::make_shared<DescriptorMemory>(std::move(proc_mem));
    spdlog::debug("process {} is reached through /proc/self/mem", peer.pid);
    if (reaches(*space, probe)) return space;
  }
  throw abi::Error(EPERM,
                   "the daemon cannot reach this program's memory: process_vm_readv is not allowed "
                   "and /proc/self/mem is not usable. Mount /proc, and keep the program dumpable");
}

}  // namespace urnic::dataplane
