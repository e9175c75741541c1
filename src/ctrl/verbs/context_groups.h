// The contexts that share their domains, regions and device memory: one that a program opened, and
// those that were imported from it. As in Linux, the shared objects last until the last of those
// contexts, and the last copy of their command descriptor, have been closed.
#pragma once

#include <map>
#include <memory>
#include <thread>

#include "ctrl/verbs/context.h"

namespace urnic::ctrl {

/// For connections' threads. All throw abi::Error.
class ContextGroups {
 public:
  explicit ContextGroups(dataplane::Loop& loop);
  ContextGroups(const ContextGroups&) = delete;
  ContextGroups& operator=(const ContextGroups&) = delete;
  /// Every context must have been closed.
  ~ContextGroups();

  /// Starts a group with the context, and returns its command descriptor.
  abi::Fd start(Context& context);
  [[nodiscard]] const Adapter& adapter_of(const abi::Fd& command_fd);
  void join(Context& context, const abi::Fd& command_fd);
  /// Frees the context's objects, but for those that its group may still use. Unlike the others,
  /// this is for the loop's thread, and does not throw.
  void close(std::unique_ptr<Context> context);

 private:
  /// A socket's inode number, which the kernel reuses in time, and its cookie, which it does not.
  using SocketId = std::pair<uint64_t, uint64_t>;

  struct Group {
    abi::Fd other_end;  ///< hangs up when the last copy of the command descriptor is closed
    std::shared_ptr<Context::Group> members;
    std::unique_ptr<Context> remains;  ///< holds what the closed members have left
  };
  using Groups = std::map<SocketId, Group>;

  static SocketId identify(const abi::Fd& socket);
  Group& find(const SocketId& command_fd);
  void free_if_unused(Groups::iterator group);
  void watch_descriptors();

  dataplane::Loop& loop_;
  // These two are for the loop's thread.
  Groups groups_;
  std::map<const Context::Group*, Groups::iterator> by_members_;
  abi::Fd epoll_;  ///< watches the groups that only a command descriptor keeps alive
  abi::Fd stop_;
  std::thread watcher_;
};

}  // namespace urnic::ctrl
