#include "provider/files/descriptor_table.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "provider/daemon/fork.h"
#include "provider/daemon/guards.h"

namespace urnic::provider {
namespace {

/// A bit for each descriptor that may be in the table, so that the others take no lock.
constexpr unsigned kMaxFd = 1U << 20;
std::array<std::atomic<uint64_t>, kMaxFd / 64> marks;
/// No descriptor from this number up has ever been marked.
std::atomic<unsigned> marks_end;

bool is_marked(unsigned fd) {
  return fd < kMaxFd && (marks[fd / 64].load(std::memory_order_relaxed) >> fd % 64 & 1) != 0;
}

struct DescriptorTable {
  struct Entry {
    std::shared_ptr<EmulatedFile> file;
    FileIdentity identity;
  };

  /// The caller drops the entry that comes back after it has unlocked the table, since closing a
  /// file makes calls that lead here.
  [[nodiscard]] Entry put(int fd, Entry entry) {
    std::swap(entries[fd], entry);
    marks_end = std::max<unsigned>(marks_end, fd + 1);
    marks[fd / 64] |= uint64_t{1} << fd % 64;
    return entry;
  }

  /// Signals are blocked while this is held, since a handler may make any call on a descriptor.
  std::mutex mutex;
  std::map<int, Entry> entries;
  /// A child of vfork() shares the table's memory, but has descriptors of its own.
  pid_t owner = ::getpid();
};

/// Never destroyed, as a program may close files from its own exit handlers.
DescriptorTable& descriptor_table() {
  static NeverDestroyed<DescriptorTable> instance;
  [[maybe_unused]] static const int watching_forks = ::pthread_atfork(
      [] { descriptor_table().mutex.lock(); }, [] { descriptor_table().mutex.unlock(); },
      [] {
        descriptor_table().owner = ::getpid();
        descriptor_table().mutex.unlock();
      });
  return instance.value;
}

URNIC_WATCH_FORKS(descriptor_table)

/// Empty if `fd` is not in the table. A descriptor that no longer leads to its file is removed,
/// which also catches one that was closed by a bare system call.
DescriptorTable::Entry look_up_descriptor(int fd) {
  if (!is_marked(fd)) return {};
  DescriptorTable& table = descriptor_table();
  if (table.owner != ::getpid()) return {};
  const KeptErrno kept;
  DescriptorTable::Entry closed;
  const SignalsHeld held;
  const std::scoped_lock lock(table.mutex);
  const auto found = table.entries.find(fd);
  if (found == table.entries.end()) return {};
  if (found->second.identity == identity_of(fd)) return found->second;
  marks[fd / 64] &= ~(uint64_t{1} << fd % 64);
  closed = std::move(table.entries.extract(found).mapped());
  return {};
}

void enter_descriptor(int fd, DescriptorTable::Entry entry) {
  DescriptorTable& table = descriptor_table();
  const SignalsHeld held;
  const std::scoped_lock lock(table.mutex);
  // The old entry goes to the parameter, which is destroyed after the lock is released.
  entry = table.put(fd, std::move(entry));
}

}  // namespace

int install_file(OpenedFile opened) {
  const int fd = opened.fd.get();
  if (static_cast<unsigned>(fd) >= kMaxFd) {
    throw abi::Error(EMFILE, "urnic's files must have descriptors below " + std::to_string(kMaxFd));
  }
  enter_descriptor(fd, {std::move(opened.file), identity_of(fd)});
  return opened.fd.release();
}

std::shared_ptr<EmulatedFile> find_file(int fd) { return look_up_descriptor(fd).file; }

void note_copy(int original, int copy) {
  if (static_cast<unsigned>(copy) >= kMaxFd) return;
  look_up_descriptor(copy);
  DescriptorTable::Entry entry = look_up_descriptor(original);
  if (!entry.file) return;
  const KeptErrno kept;
  enter_descriptor(copy, std::move(entry));
}

void note_closed(unsigned first, unsigned last) {
  for (unsigned fd = first; fd <= last && fd < marks_end; ++fd)
    look_up_descriptor(static_cast<int>(fd));
}

}  // namespace urnic::provider
