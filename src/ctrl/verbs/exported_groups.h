// The groups of contexts that have a command descriptor, through which others can join them. As in
// Linux, a group's shared objects last until the last of its contexts, and the last copy of that
// descriptor, have been closed.
#pragma once

#include <map>
#include <memory>
#include <thread>

#include "ctrl/verbs/context.h"

namespace urnic::ctrl {

/// For connections' threads. All throw abi::Error.
class ExportedGroups {
 public:
  ExportedGroups(dataplane::ControlThread& control, dataplane::Lcores& lcores);
  ExportedGroups(const ExportedGroups&) = delete;
  ExportedGroups& operator=(const ExportedGroups&) = delete;
  /// Every context must have been closed.
  ~ExportedGroups();

  /// Starts a group with the context, and returns its command descriptor.
  abi::Fd start(Context& context);
  [[nodiscard]] const Adapter& adapter_of(const abi::Fd& command_fd);
  void join(Context& context, const abi::Fd& command_fd);
  /// For a context whose close_some() has finished. Its shared objects go too, unless its group may
  /// still use them. Unlike the others, this is for the holder of the control lock, and does not
  /// throw.
  [[nodiscard]] transport::Retired close(std::unique_ptr<Context> context);

 private:
  /// A socket's inode number, which the kernel reuses in time, and its cookie, which it does not.
  using SocketId = std::pair<uint64_t, uint64_t>;

  struct Group {
    abi::Fd other_end;  ///< hangs up when the last copy of the command descriptor is closed
    std::shared_ptr<ContextGroup> contexts;
    uint64_t fatal_errors;             ///< that the device had had when the group was started
    std::unique_ptr<Context> remains;  ///< holds what the closed members have left
  };
  using Groups = std::map<SocketId, Group>;

  static SocketId identify(const abi::Fd& socket);
  Group& find(const SocketId& command_fd);
  [[nodiscard]] transport::Retired free_if_unused(Groups::iterator group);
  void watch_descriptors();

  dataplane::ControlThread& control_;
  dataplane::Lcores& lcores_;
  // These two are for the holder of the control lock.
  Groups groups_;
  std::map<const ContextGroup*, Groups::iterator> by_members_;
  abi::Fd epoll_;  ///< watches the groups that only a command descriptor keeps alive
  abi::Fd stop_;
  std::thread watcher_;
};

}  // namespace urnic::ctrl
