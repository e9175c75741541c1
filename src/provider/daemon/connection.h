// A connection to the daemon.
#pragma once

#include <array>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "abi/commands.h"
#include "abi/fd.h"
#include "provider/daemon/fork.h"

namespace urnic::provider {

/// An error that the daemon gave, and so already knows of.
struct DaemonRefusal : abi::Error {
  DaemonRefusal(abi::Op op, int code, std::string_view reason)
      : Error(code, std::string(reason.substr(reason.starts_with(abi::kMinorMark) ? 1 : 0))),
        op(op),
        is_minor(reason.starts_with(abi::kMinorMark)) {}
  abi::Op op;
  bool is_minor;
};

/// How a command ended.
struct Outcome {
  /// Throws the error.
  [[noreturn]] void raise() const;

  abi::Op op{};
  int error = 0;
  std::string_view reason;     ///< empty for a failure of the socket
  bool is_refusal = false;     ///< the error is the daemon's own
  std::array<abi::Fd, 4> fds;  ///< those that came with the reply
};

class Connection : public ForkGeneration {
 public:
  explicit Connection(const std::string& socket_path);

  [[nodiscard]] int fd() const { return socket_.get(); }
  /// Whether the daemon has gone, or the program has closed the descriptor.
  [[nodiscard]] bool has_ended() const;

  /// Thread-safe. Throws abi::Error with the daemon's errno and reason.
  template <typename Command>
  typename Command::Reply call(const Command& command, std::span<const int> fds = {},
                               std::vector<abi::Fd>* received = nullptr) {
    typename Command::Reply reply{};
    std::array<char, 4096> reason;
    Outcome outcome = try_call(command, reply, fds, reason);
    if (outcome.error != 0) outcome.raise();
    if (received != nullptr) {
      for (abi::Fd& fd : outcome.fds) {
        if (fd) received->push_back(std::move(fd));
      }
    }
    return reply;
  }

  /// Neither allocates nor throws, and no thread does either while it has the connection. So a hook
  /// may call this from within the allocator. The start of the daemon's reason goes in `reason`.
  template <typename Command>
  Outcome try_call(const Command& command, typename Command::Reply& reply,
                   std::span<const int> fds = {}, std::span<char> reason = {}) {
    return exchange(Command::kOp, abi::bytes_of(command), fds, abi::writable_bytes_of(reply),
                    reason);
  }

 private:
  Outcome exchange(abi::Op op, std::span<const uint8_t> command, std::span<const int> fds,
                   std::span<uint8_t> reply, std::span<char> reason);

  PrivateFd socket_;
  std::mutex mutex_;
};

/// The errno of every command once the daemon has gone.
inline constexpr int kDaemonGone = EIO;
inline abi::Error daemon_gone() { return {kDaemonGone, "urnicd has stopped"}; }

/// It waits for no answer, so it works while the daemon is stopped or starting. It keeps errno.
bool daemon_is_there();

/// The descriptor at that place in a reply. Throws EMFILE if the process had no room for it.
abi::Fd take_fd(std::vector<abi::Fd>& received, size_t index);

}  // namespace urnic::provider
