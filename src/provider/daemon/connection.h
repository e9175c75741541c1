// A connection to the daemon.
#pragma once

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
  DaemonRefusal(abi::Op op, int code, const std::string& reason) : Error(code, reason), op(op) {}
  abi::Op op;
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
    std::vector<abi::Fd> passed =
        exchange(Command::kOp, abi::bytes_of(command), fds, abi::writable_bytes_of(reply));
    if (received != nullptr) *received = std::move(passed);
    return reply;
  }

 private:
  std::vector<abi::Fd> exchange(abi::Op op, std::span<const uint8_t> command,
                                std::span<const int> fds, std::span<uint8_t> reply);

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
