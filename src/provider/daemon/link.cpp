#include "provider/daemon/link.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <set>

#include "abi/socket.h"
#include "provider/daemon/guards.h"

namespace urnic::provider {
namespace {

constexpr size_t kMaxReasonBytes = 4096;

}  // namespace

struct PrivateFd::Registry {
  std::mutex mutex;
  std::set<PrivateFd*> all;
};

/// Never destroyed, as a program may close a device from its own exit handlers.
PrivateFd::Registry& PrivateFd::registry() {
  static Registry& instance = *[] {
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     disown_all);
    return new Registry;
  }();
  return instance;
}

// Under the registry's lock, these make bare system calls: the C library's lead to hooks that take
// locks of their own, and its close() is a cancellation point.

PrivateFd::Identity PrivateFd::identity_of(int fd) {
  struct statx status {};
  ::syscall(SYS_statx, fd, "", AT_EMPTY_PATH, STATX_INO, &status);
  return {status.stx_dev_major, status.stx_dev_minor, status.stx_ino};
}

void PrivateFd::disown_all() {
  ++Birth::forks;
  // Unlike /dev/null, this cannot be taken for a file that the child opens later.
  const int empty = ::memfd_create("urnic-inherited", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  ::syscall(SYS_fcntl, empty, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW);
  for (PrivateFd* one : registry().all) {
    if (one->is_intact() && ::dup3(empty, one->get(), O_CLOEXEC) >= 0)
      one->identity_ = identity_of(empty);
  }
  ::syscall(SYS_close, empty);
  registry().mutex.unlock();
}

PrivateFd::PrivateFd(abi::Fd fd) : fd_(std::move(fd)), identity_(identity_of(fd_.get())) {
  const std::scoped_lock lock(registry().mutex);
  registry().all.insert(this);
}

PrivateFd::~PrivateFd() {
  const std::scoped_lock lock(registry().mutex);
  registry().all.erase(this);
  if (is_intact()) ::syscall(SYS_close, get());
  fd_.release();
}

bool PrivateFd::is_intact() const { return identity_of(get()) == identity_; }

Link::Link(const std::string& socket_path) : socket_(abi::connect_to(socket_path)) {}

bool Link::has_ended() const {
  // Not poll(), which is a cancellation point, and which librspreload replaces.
  pollfd watched{.fd = fd(), .events = POLLRDHUP};
  timespec at_once{};
  return !socket_.is_intact() || ::syscall(SYS_ppoll, &watched, 1, &at_once, nullptr, 0) > 0;
}

std::vector<abi::Fd> Link::exchange(abi::Op op, std::span<const uint8_t> command,
                                    std::span<const int> fds, std::span<uint8_t> reply) {
  const abi::CommandHeader header{.op = op, .size = static_cast<uint16_t>(command.size())};
  std::vector<uint8_t> message(sizeof(header) + command.size());
  std::ranges::copy(command, std::ranges::copy(abi::bytes_of(header), message.begin()).out);

  if (!socket_.is_intact())
    throw abi::Error(EBADF, "the program has closed the shim's connection to urnicd");
  // A thread cancelled between a command and its reply would leave the reply for the next caller.
  const Uncancellable uncancellable;
  const std::scoped_lock lock(mutex_);
  try {
    abi::send_all(socket_.fd(), message, fds);
  } catch (const abi::Error& error) {
    if (error.code() == EPIPE || error.code() == ECONNRESET) throw daemon_gone();
    throw;
  }
  std::vector<abi::Fd> received;
  const auto receive = [&](std::span<uint8_t> bytes) {
    if (!abi::receive_all(socket_.fd(), bytes, received)) throw daemon_gone();
  };
  abi::ReplyHeader answer{};
  receive(abi::writable_bytes_of(answer));
  if (answer.error == 0 ? answer.size != reply.size() : answer.size > kMaxReasonBytes) {
    throw abi::Error(EPROTO, "what answers on the socket is not a matching urnicd");
  }
  if (answer.error != 0) {
    std::string reason(answer.size, '\0');
    receive({reinterpret_cast<uint8_t*>(reason.data()), reason.size()});
    throw DaemonRefusal(op, answer.error, reason);
  }
  receive(reply);
  return received;
}

abi::Fd take_fd(std::vector<abi::Fd>& received, size_t index) {
  if (index >= received.size()) throw abi::system_error("cannot take a descriptor", EMFILE);
  return std::move(received[index]);
}

}  // namespace urnic::provider
