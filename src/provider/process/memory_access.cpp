#include "provider/process/memory_access.h"

#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <chrono>

#include "abi/process_commands.h"
#include "provider/process/kept_fd.h"

namespace urnic::provider {
namespace {

constinit KeptFd kept_memory;
constinit std::atomic<bool> has_chosen_tracer = false;
constinit std::atomic<unsigned long> chosen_tracer = 0;

/// Unlike /proc/self, this is still there once the main thread has exited.
long open_memory_file() {
  return bare_call(SYS_openat, AT_FDCWD, "/proc/thread-self/mem", O_RDWR | O_CLOEXEC);
}

uint64_t unrepeatable_number() {
  // The time is the fallback if a seccomp filter refuses getrandom.
  uint64_t number = std::chrono::steady_clock::now().time_since_epoch().count();
  bare_call(SYS_getrandom, &number, sizeof(number), GRND_NONBLOCK);
  return number;
}

/// Names the daemon as the one process that Yama lets trace this one, unless the program has made
/// its own choice.
void admit_daemon(int socket) {
  ucred daemon{};
  socklen_t size = sizeof(daemon);
  if (has_chosen_tracer || ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &daemon, &size) != 0 ||
      daemon.pid <= 0 || daemon.uid != ::geteuid()) {
    return;
  }
  bare_call(SYS_prctl, PR_SET_PTRACER, daemon.pid);
  // Another thread may have chosen a tracer meanwhile.
  if (has_chosen_tracer) bare_call(SYS_prctl, PR_SET_PTRACER, chosen_tracer.load());
}

}  // namespace

GuardPage::GuardPage(uint64_t value) : value_(value) {
  const uintptr_t wanted = abi::guard_address(value_);
  const long address = bare_call(SYS_mmap, wanted, sizeof(value_), PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address < 0) return;
  if (static_cast<uintptr_t>(address) != wanted ||
      bare_call(SYS_madvise, address, sizeof(value_), MADV_DONTFORK) != 0) {
    bare_call(SYS_munmap, address, sizeof(value_));
    return;
  }
  page_ = reinterpret_cast<uint64_t*>(address);
  *page_ = value_;
}

GuardPage::~GuardPage() {
  if (page_ != nullptr && !is_inherited()) bare_call(SYS_munmap, page_, sizeof(value_));
}

abi::MemoryProbe GuardPage::probe(int file_error) const {
  return {.address = reinterpret_cast<uintptr_t>(page_ != nullptr ? page_ : &value_),
          .value = value_,
          .is_unguarded = page_ == nullptr ? 1U : 0U,
          .file_error = file_error};
}

MemoryOffer offer_memory(Connection& connection, std::optional<GuardPage>& guard) {
  admit_daemon(connection.fd());
  const int kept = kept_memory.get();
  const auto fd = static_cast<int>(kept >= 0 ? bare_call(SYS_fcntl, kept, F_DUPFD_CLOEXEC, 0)
                                             : open_memory_file());
  if (fd >= 0) return {abi::Fd(fd), guard.emplace(unrepeatable_number()).probe(0)};
  return {{}, guard.emplace(connection.call(abi::FindMemory{}).guard_value).probe(-fd)};
}

void keep_own_memory() { kept_memory.keep(open_memory_file); }

void note_chosen_tracer(unsigned long tracer) {
  chosen_tracer = tracer;
  has_chosen_tracer = true;
}

void forget_parents_memory() {
  kept_memory.close();
  has_chosen_tracer = false;
}

}  // namespace urnic::provider
