#include "ctrl/verbs/exported_groups.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "ctrl/verbs/reclaim.h"

namespace urnic::ctrl {

ExportedGroups::ExportedGroups(dataplane::ControlThread& control, dataplane::Lcores& lcores)
    : control_(control),
      lcores_(lcores),
      epoll_(abi::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll instance")),
      stop_(abi::checked(::eventfd(0, EFD_CLOEXEC), "cannot create an eventfd")) {
  epoll_event stop{.events = EPOLLIN, .data = {.ptr = nullptr}};
  abi::checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stop_.get(), &stop),
               "cannot watch an eventfd");
  watcher_ = std::thread([this] { watch_descriptors(); });
}

ExportedGroups::~ExportedGroups() {
  ::eventfd_write(stop_.get(), 1);
  watcher_.join();
  transport::Retired retired;
  control_.call([&] {
    for (const auto& [id, group] : groups_) {
      group.remains->close_shared_objects();
      std::ranges::move(group.remains->take_retired(), std::back_inserter(retired));
    }
    groups_.clear();
  });
  reclaim(std::move(retired), nullptr, control_, lcores_);
}

ExportedGroups::SocketId ExportedGroups::identify(const abi::Fd& socket) {
  uint64_t cookie = 0;
  socklen_t size = sizeof(cookie);
  struct stat status{};
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_COOKIE, &cookie, &size) != 0 ||
      ::fstat(socket.get(), &status) != 0) {
    throw abi::system_error("cannot identify the command descriptor", EINVAL);
  }
  return {status.st_ino, cookie};
}

ExportedGroups::Group& ExportedGroups::find(const SocketId& command_fd) {
  const auto found = groups_.find(command_fd);
  if (found == groups_.end()) {
    throw abi::Error(EINVAL,
                     "the descriptor is not the cmd_fd of a context that was opened through this "
                     "daemon's socket");
  }
  return found->second;
}

abi::Fd ExportedGroups::start(Context& context) {
  std::array<int, 2> ends{};
  abi::checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()),
               "cannot create the command descriptor");
  abi::Fd command_fd(ends[0]);
  abi::Fd other_end(ends[1]);
  // A copy that was sent over the socket itself would keep the group alive for ever.
  ::shutdown(other_end.get(), SHUT_RD);
  const SocketId id = identify(command_fd);
  control_.call([&] {
    if (by_members_.contains(context.group().get())) {
      throw abi::Error(EPROTO, "the context already has a command descriptor");
    }
    const auto group = groups_
                           .emplace(id, Group{std::move(other_end), context.group(),
                                              context.fatal_errors_at_opening()})
                           .first;
    by_members_.emplace(context.group().get(), group);
  });
  return command_fd;
}

const Adapter& ExportedGroups::adapter_of(const abi::Fd& command_fd) {
  const SocketId id = identify(command_fd);
  return *control_.call([&] { return &find(id).contexts->adapter(); });
}

void ExportedGroups::join(Context& context, const abi::Fd& command_fd) {
  const SocketId id = identify(command_fd);
  control_.call([&] {
    if (by_members_.contains(context.group().get())) {
      throw abi::Error(EPROTO, "the context already has a command descriptor");
    }
    const Group& group = find(id);
    group.contexts->adapter().failures().check_alive(group.fatal_errors);
    context.join(group.contexts);
  });
}

transport::Retired ExportedGroups::close(std::unique_ptr<Context> context) {
  const auto found = by_members_.find(context->group().get());
  if (found == by_members_.end()) {
    context->close_shared_objects();
    return context->take_retired();
  }
  Group& group = found->second->second;
  if (group.remains) {
    group.remains->take_objects_of(*context);
    context.reset();
  } else {
    group.remains = std::move(context);
  }
  return free_if_unused(found->second);
}

transport::Retired ExportedGroups::free_if_unused(Groups::iterator group) {
  const auto& [other_end, contexts, fatal_errors, remains] = group->second;
  if (!remains || contexts->members.size() > 1) return {};
  pollfd hang_up{.fd = other_end.get()};
  if (::poll(&hang_up, 1, 0) != 1) {
    epoll_event watch{.events = EPOLLONESHOT, .data = {.ptr = contexts.get()}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, other_end.get(), &watch) == 0 || errno == EEXIST) {
      return {};
    }
  }
  remains->close_shared_objects();
  transport::Retired retired = remains->take_retired();
  by_members_.erase(contexts.get());
  groups_.erase(group);
  return retired;
}

void ExportedGroups::watch_descriptors() {
  for (;;) {
    epoll_event event{};
    if (::epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    if (event.data.ptr == nullptr) return;
    transport::Retired retired = control_.call([&] {
      const auto found = by_members_.find(static_cast<ContextGroup*>(event.data.ptr));
      return found != by_members_.end() ? free_if_unused(found->second) : transport::Retired();
    });
    reclaim(std::move(retired), nullptr, control_, lcores_);
  }
}

}  // namespace urnic::ctrl
