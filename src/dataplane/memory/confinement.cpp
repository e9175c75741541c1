#include "dataplane/memory/confinement.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/capability.h>
#include <linux/magic.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>

#include <filesystem>

#include "abi/process_commands.h"

namespace urnic::dataplane {
namespace {

bool shares_namespace(pid_t pid, const char* kind) {
  std::error_code ignored;
  return std::filesystem::equivalent(fmt::format("/proc/{}/ns/{}", pid, kind),
                                     fmt::format("/proc/self/ns/{}", kind), ignored);
}

bool may_trace_anyone(pid_t pid) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, pid};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return ::syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].permitted & CAP_TO_MASK(CAP_SYS_PTRACE)) != 0;
}

/// Whoever denies the daemon these calls means it to enter no process uninvited.
bool may_copy_by_pid() {
  return ::process_vm_readv(0, nullptr, 0, nullptr, 0, 0) == 0 &&
         ::process_vm_writev(0, nullptr, 0, nullptr, 0, 0) == 0;
}

/// Through any of its threads, since the first may have exited. Empty if the daemon may not.
abi::Fd open_memory_of(pid_t pid) {
  if (!may_copy_by_pid()) return {};
  std::error_code error;
  for (std::filesystem::directory_iterator thread(fmt::format("/proc/{}/task", pid), error), end;
       thread != end; thread.increment(error)) {
    abi::Fd file(::open((thread->path() / "mem").c_str(), O_RDWR | O_CLOEXEC));
    // That of a thread which has exited is empty.
    if (char byte = 0; file && ::pread(file.get(), &byte, 1, 0) != 0) return file;
  }
  return {};
}

}  // namespace

bool is_as_free_as_daemon(const ucred& peer) {
  return peer.uid == ::geteuid() && peer.pid > 0 && shares_namespace(peer.pid, "pid") &&
         shares_namespace(peer.pid, "user") && (may_trace_anyone(peer.pid) || !may_trace_anyone(0));
}

bool is_memory_file(const abi::Fd& file) {
  // Of the files in /proc that can be written, no other takes an offset with its top bit set.
  constexpr off_t kHighOffset = INT64_MIN;
  struct statfs filesystem{};
  return ::fstatfs(file.get(), &filesystem) == 0 && filesystem.f_type == PROC_SUPER_MAGIC &&
         ::lseek(file.get(), kHighOffset, SEEK_SET) == kHighOffset;
}

MemoryChallenge::MemoryChallenge(pid_t pid) : file_(open_memory_of(pid)) {
  abi::checked(::getrandom(&guard_value_, sizeof(guard_value_), 0), "cannot draw a guard");
}

abi::Fd MemoryChallenge::take_file() {
  abi::Fd file = std::move(file_);
  uint64_t word = ~guard_value_;
  const auto address = static_cast<off_t>(abi::guard_address(guard_value_));
  const bool is_met =
      ::pread(file.get(), &word, sizeof(word), address) == sizeof(word) && word == guard_value_;
  return is_met ? std::move(file) : abi::Fd();
}

}  // namespace urnic::dataplane
