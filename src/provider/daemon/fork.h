// What becomes of the shim's objects and descriptors in a forked child.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "abi/fd.h"

namespace urnic::provider {

/// Remembers in which process its owner was made.
class ForkGeneration {
 public:
  /// Whether this process is a child of that one.
  [[nodiscard]] bool is_inherited() const { return at_ != forks.load(std::memory_order_relaxed); }

  /// How many forks lie between the first process and this one.
  static inline std::atomic<unsigned> forks = 0;

 private:
  unsigned at_ = forks;
};

/// The device and the inode of an open file.
using FileIdentity = std::array<uint64_t, 3>;

/// All zeros if `fd` is not open. It leads to no hook.
FileIdentity identity_of(int fd);

/// A descriptor of the shim's own that leads to the daemon. In a forked child it leads to an empty
/// file instead, so that the child does not keep its parent's objects alive. If the program closes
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

  /// In a forked child, makes the descriptor lead to `empty_file`.
  void disown(int empty_file);

 private:
  abi::Fd fd_;
  FileIdentity identity_;
};

}  // namespace urnic::provider

/// Calls a function that registers fork handlers as the shim is loaded. They then take their locks
/// after the program's own handlers, whose locks may be held around calls into the shim.
#define URNIC_WATCH_FORKS(function) \
  [[gnu::constructor]] static void watch_forks_for_##function() { function(); }
