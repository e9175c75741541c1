// A connection to the daemon, and what becomes of it in a forked child.
#pragma once

#include <atomic>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "abi/commands.h"
#include "abi/fd.h"

namespace urnic::provider {

/// Remembers in which process its owner was made.
class Birth {
 public:
  /// Whether this process is a child of that one.
  [[nodiscard]] bool is_inherited() const { return at_ != forks.load(std::memory_order_relaxed); }

  /// How many forks lie between the first process and this one.
  static inline std::atomic<unsigned> forks = 0;

 private:
  unsigned at_ = forks;
};

/// A descriptor that leads to the daemon. In a forked child it leads to an empty file instead, so
/// the child can neither take its parent's events nor keep its objects alive. If the program closes
/// or replaces it, whatever then has the number is left alone.
class PrivateFd {
 public:
  explicit PrivateFd(abi::Fd fd);
  PrivateFd(const PrivateFd&) = delete;
  PrivateFd& operator=(const PrivateFd&) = delete;
  ~PrivateFd();

  [[nodiscard]] const abi::Fd& fd() const { return fd_; }
  [[nodiscard]] int get() const { return fd_.get(); }
  /// Whether the number still means the same file.
  [[nodiscard]] bool is_intact() const;

 private:
  /// The device and the inode.
  using Identity = std::array<uint64_t, 3>;

  static Identity identity_of(int fd);
  static void disown_all();
  struct Registry;
  static Registry& registry();

  abi::Fd fd_;
  Identity identity_;
};

/// An error that the daemon gave, and so already knows of.
struct DaemonRefusal : abi::Error {
  DaemonRefusal(abi::Op op, int code, const std::string& reason) : Error(code, reason), op(op) {}
  abi::Op op;
};

class Link : public Birth {
 public:
  explicit Link(const std::string& socket_path);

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

/// The descriptor at that place in a reply. Throws EMFILE if the process had no room for it.
abi::Fd take_fd(std::vector<abi::Fd>& received, size_t index);

}  // namespace urnic::provider
