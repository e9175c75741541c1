#include "provider/daemon/connection.h"

#include <poll.h>
#include <sys/syscall.h>

#include <algorithm>

#include "abi/socket.h"
#include "provider/daemon/guards.h"

namespace urnic::provider {
namespace {

constexpr size_t kMaxReasonBytes = 4096;

}  // namespace

Connection::Connection(const std::string& socket_path) : socket_(abi::connect_to(socket_path)) {}

bool Connection::has_ended() const {
  // Not poll(), which is a cancellation point, and which librspreload replaces.
  pollfd watched{.fd = fd(), .events = POLLRDHUP};
  timespec at_once{};
  return !socket_.is_intact() || ::syscall(SYS_ppoll, &watched, 1, &at_once, nullptr, 0) > 0;
}

std::vector<abi::Fd> Connection::exchange(abi::Op op, std::span<const uint8_t> command,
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

bool daemon_is_there() {
  const KeptErrno kept;
  const Uncancellable uncancellable;
  try {
    abi::connect_to(abi::socket_path_from_environment());
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

abi::Fd take_fd(std::vector<abi::Fd>& received, size_t index) {
  if (index >= received.size()) throw abi::system_error("cannot take a descriptor", EMFILE);
  return std::move(received[index]);
}

}  // namespace urnic::provider
