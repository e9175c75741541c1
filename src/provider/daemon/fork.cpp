#include "provider/daemon/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <mutex>
#include <set>

#include "provider/daemon/guards.h"
#include "provider/tools/marks.h"

namespace urnic::provider {
namespace {

// Under the registry's lock, this file makes bare system calls: the C library's lead to hooks that
// take locks of their own, and its close() is a cancellation point.

struct Registry {
  std::mutex mutex;
  std::set<PrivateFd*> all;

  void disown_all() const {
    if (all.empty()) return;
    // Unlike /dev/null, this cannot be taken for a file that the child opens later.
    const int empty = ::memfd_create("urnic-inherited", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    ::syscall(SYS_fcntl, empty, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW);
    for (PrivateFd* one : all) one->disown(empty);
    ::syscall(SYS_close, empty);
  }
};

/// Never destroyed, as a program may close a device from its own exit handlers.
Registry& registry() {
  static NeverDestroyed<Registry> instance;
  [[maybe_unused]] static const int watching_forks =
      ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                       [] {
                         ++ForkGeneration::forks;
                         registry().disown_all();
                         registry().mutex.unlock();
                       });
  return instance.value;
}

URNIC_WATCH_FORKS(registry)

}  // namespace

FileIdentity identity_of(int fd) {
  struct statx status{};
  ::syscall(SYS_statx, fd, "", AT_EMPTY_PATH, STATX_INO, &status);
  return {status.stx_dev_major, status.stx_dev_minor, status.stx_ino};
}

void PrivateFd::disown(int empty_file) {
  if (is_intact() && ::syscall(SYS_dup3, empty_file, get(), O_CLOEXEC) >= 0)
    identity_ = identity_of(empty_file);
}

PrivateFd::PrivateFd(abi::Fd fd) : fd_(std::move(fd)), identity_(identity_of(fd_.get())) {
  const std::scoped_lock lock(registry().mutex);
  registry().all.insert(this);
}

PrivateFd::~PrivateFd() {
  const std::scoped_lock lock(registry().mutex);
  registry().all.erase(this);
  if (is_intact()) {
    tools::note_bare_close(get());
    ::syscall(SYS_close, get());
  }
  fd_.release();
}

bool PrivateFd::is_intact() const { return identity_of(get()) == identity_; }

}  // namespace urnic::provider
