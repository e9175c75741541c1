#include "provider/daemon/connection.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "abi/process_limits.h"
#include "abi/socket.h"
#include "provider/bare/bare_call.h"
#include "provider/daemon/guards.h"
#include "provider/process/standby.h"
#include "provider/tools/marks.h"

namespace urnic::provider {
namespace {

constexpr size_t kMaxReasonBytes = 4096;
constexpr size_t kMaxPassedFds = std::tuple_size_v<decltype(Outcome::fds)>;

struct alignas(cmsghdr) PassedFds {
  uint8_t bytes[CMSG_SPACE(kMaxPassedFds * sizeof(int))];
};

// These two make bare calls, and return an errno. A thread that was cancelled between a command and
// its reply would leave the reply for the next caller.

int send_command(int socket, std::span<const uint8_t> header, std::span<const uint8_t> body,
                 std::span<const int> fds) {
  if (fds.size() > kMaxPassedFds) return EINVAL;
  // A command has padding, and holds whole structures of the program's, which need to set only the
  // fields that their masks name. The daemon ignores those bytes.
  for (const std::span<const uint8_t> part : {header, body}) {
    const auto start = reinterpret_cast<uintptr_t>(part.data());
    tools::mark_initialised({start, start + part.size()});
  }
  std::array<iovec, 2> parts{{{const_cast<uint8_t*>(header.data()), header.size()},
                              {const_cast<uint8_t*>(body.data()), body.size()}}};
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  PassedFds control{};
  if (!fds.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    *rights = {CMSG_LEN(fds.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  }
  while (parts[0].iov_len + parts[1].iov_len != 0) {
    long sent = bare_call(SYS_sendmsg, socket, &message, MSG_NOSIGNAL);
    if (sent == -EINTR) continue;
    if (sent < 0) return static_cast<int>(-sent);
    message.msg_controllen = 0;
    for (iovec& part : parts) {
      const size_t done = std::min<size_t>(sent, part.iov_len);
      part = {static_cast<uint8_t*>(part.iov_base) + done, part.iov_len - done};
      sent -= static_cast<long>(done);
    }
  }
  return 0;
}

int receive_bytes(int socket, std::span<uint8_t> bytes, std::span<abi::Fd> fds) {
  while (!bytes.empty()) {
    iovec part{bytes.data(), bytes.size()};
    PassedFds control{};
    msghdr message{.msg_iov = &part,
                   .msg_iovlen = 1,
                   .msg_control = &control,
                   .msg_controllen = sizeof(control)};
    const long got = bare_call(SYS_recvmsg, socket, &message, MSG_CMSG_CLOEXEC);
    if (got == -EINTR) continue;
    if (got <= 0) return got == 0 ? ECONNRESET : static_cast<int>(-got);
    bytes = bytes.subspan(got);
    const cmsghdr* rights = CMSG_FIRSTHDR(&message);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    std::array<int, kMaxPassedFds> numbers{};
    const size_t size = rights->cmsg_len - CMSG_LEN(0);
    std::memcpy(numbers.data(), CMSG_DATA(rights), size);
    std::ranges::transform(std::span(numbers).first(size / sizeof(int)), fds.begin(),
                           [](int number) { return abi::Fd(number); });
  }
  return 0;
}

}  // namespace

Connection::Connection(const std::string& socket_path) : socket_(reach_daemon(socket_path)) {}

bool Connection::has_ended() const {
  // Not poll(), which is a cancellation point, and which librspreload replaces.
  pollfd watched{.fd = fd(), .events = POLLRDHUP};
  timespec at_once{};
  return !socket_.is_intact() || bare_call(SYS_ppoll, &watched, 1, &at_once, nullptr, 0) > 0;
}

Outcome Connection::exchange(abi::Op op, std::span<const uint8_t> command, std::span<const int> fds,
                             std::span<uint8_t> reply, std::span<char> reason) {
  if (!socket_.is_intact()) {
    return {op, EBADF, "the program has closed the shim's connection to urnicd"};
  }
  const abi::CommandHeader header{.op = op, .size = static_cast<uint16_t>(command.size())};
  Outcome outcome{op};
  const auto receive = [&](std::span<uint8_t> bytes) {
    outcome.error = receive_bytes(fd(), bytes, outcome.fds);
    return outcome.error == 0;
  };

  // A signal handler that unmaps registered memory needs the connection too.
  std::optional<SignalsHeld> signals(std::in_place);
  const std::scoped_lock lock(mutex_);
  // If the daemon has stopped listening, the end of the file says that it has finished with us.
  if (const int error = send_command(fd(), abi::bytes_of(header), command, fds);
      error != 0 && error != EPIPE && error != ECONNRESET) {
    return {op, error};
  }
  // A program must not become deaf to signals because the daemon is stopped, or waits for ARP.
  pollfd reply_ready{.fd = fd(), .events = POLLIN};
  timespec patience{.tv_nsec = 200'000'000};
  if (bare_call(SYS_ppoll, &reply_ready, 1, &patience, nullptr, 0) == 0) signals.reset();
  abi::ReplyHeader answer{};
  if (!receive(abi::writable_bytes_of(answer))) return outcome;
  if (answer.error == 0 ? answer.size != reply.size() : answer.size > kMaxReasonBytes) {
    return {op, EPROTO, "what answers on the socket is not a matching urnicd"};
  }
  if (answer.error == 0) {
    receive(reply);
    return outcome;
  }
  size_t kept = 0;
  for (size_t left = answer.size; left != 0;) {
    std::array<char, 256> part{};
    const size_t size = std::min(left, part.size());
    if (!receive({reinterpret_cast<uint8_t*>(part.data()), size})) return outcome;
    kept += std::string_view(part.data(), size).copy(reason.data() + kept, reason.size() - kept);
    left -= size;
  }
  return {op, answer.error, {reason.data(), kept}, true};
}

void Outcome::raise() const {
  if (is_refusal) throw DaemonRefusal(op, error, reason);
  if (!reason.empty()) throw abi::Error(error, std::string(reason));
  if (error == ECONNRESET) throw daemon_gone();
  throw abi::limit_error("cannot use the control socket", error);
}

bool daemon_is_there() {
  const KeptErrno kept;
  const Uncancellable uncancellable;
  try {
    reach_daemon(abi::socket_path_from_environment());
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

abi::Fd take_fd(std::vector<abi::Fd>& received, size_t index) {
  if (index >= received.size())
    throw abi::limit_error("cannot receive a descriptor from urnicd", EMFILE);
  return std::move(received[index]);
}

}  // namespace urnic::provider
