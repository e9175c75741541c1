#include "ctrl/verbs/context_groups.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "dataplane/memory/mapped_pages.h"

namespace urnic::ctrl {

ContextGroups::ContextGroups(dataplane::Loop& loop)
    : loop_(loop),
      epoll_(abi::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll instance")),
      stop_(abi::checked(::eventfd(0, EFD_CLOEXEC), "cannot create an eventfd")) {
  epoll_event stop{.events = EPOLLIN, .data = {.ptr = nullptr}};
  abi::checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stop_.get(), &stop),
               "cannot watch an eventfd");
  watcher_ = std::thread([this] { watch_descriptors(); });
}

ContextGroups::~ContextGroups() {
  ::eventfd_write(stop_.get(), 1);
  watcher_.join();
  loop_.call([&] { groups_.clear(); });
  dataplane::MappedPages::unmap_released();
}

ContextGroups::SocketId ContextGroups::identify(const abi::Fd& socket) {
  uint64_t cookie = 0;
  socklen_t size = sizeof(cookie);
  struct stat status{};
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_COOKIE, &cookie, &size) != 0 ||
      ::fstat(socket.get(), &status) != 0) {
    throw abi::system_error("cannot identify the command descriptor", EINVAL);
  }
  return {status.st_ino, cookie};
}

ContextGroups::Group& ContextGroups::find(const SocketId& command_fd) {
  const auto found = groups_.find(command_fd);
  if (found == groups_.end()) {
    throw abi::Error(EINVAL,
                     "the descriptor is not the cmd_fd of a context that was opened through this "
                     "daemon's socket");
  }
  return found->second;
}

abi::Fd ContextGroups::start(Context& context) {
  std::array<int, 2> ends{};
  abi::checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()),
               "cannot create the command descriptor");
  abi::Fd command_fd(ends[0]);
  abi::Fd other_end(ends[1]);
  // A copy that was sent over the socket itself would keep the group alive for ever.
  ::shutdown(other_end.get(), SHUT_RD);
  const SocketId id = identify(command_fd);
  loop_.call([&] {
    if (by_members_.contains(context.group().get())) {
      throw abi::Error(EPROTO, "the context already has a command descriptor");
    }
    const auto group = groups_.emplace(id, Group{std::move(other_end), context.group()}).first;
    by_members_.emplace(context.group().get(), group);
  });
  return command_fd;
}

const Adapter& ContextGroups::adapter_of(const abi::Fd& command_fd) {
  const SocketId id = identify(command_fd);
  return *loop_.call([&] { return &find(id).members->front()->adapter(); });
}

void ContextGroups::join(Context& context, const abi::Fd& command_fd) {
  const SocketId id = identify(command_fd);
  loop_.call([&] {
    if (by_members_.contains(context.group().get())) {
      throw abi::Error(EPROTO, "the context already has a command descriptor");
    }
    context.join_group_of(*find(id).members->front());
  });
}

void ContextGroups::close(std::unique_ptr<Context> context) {
  const auto found = context ? by_members_.find(context->group().get()) : by_members_.end();
  if (found == by_members_.end()) return;
  Group& group = found->second->second;
  context->keep_only_shared_objects();
  if (group.remains) {
    group.remains->take_objects_of(*context);
    context.reset();
  } else {
    group.remains = std::move(context);
  }
  free_if_unused(found->second);
}

void ContextGroups::free_if_unused(Groups::iterator group) {
  const auto& [other_end, members, remains] = group->second;
  if (!remains || members->size() > 1) return;
  pollfd hang_up{.fd = other_end.get()};
  if (::poll(&hang_up, 1, 0) != 1) {
    epoll_event watch{.events = EPOLLONESHOT, .data = {.ptr = members.get()}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, other_end.get(), &watch) == 0 || errno == EEXIST) {
      return;
    }
  }
  by_members_.erase(members.get());
  groups_.erase(group);
}

void ContextGroups::watch_descriptors() {
  for (;;) {
    epoll_event event{};
    if (::epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    if (event.data.ptr == nullptr) return;
    loop_.call([&] {
      const auto found = by_members_.find(static_cast<Context::Group*>(event.data.ptr));
      if (found != by_members_.end()) free_if_unused(found->second);
    });
    dataplane::MappedPages::unmap_released();
  }
}

}  // namespace urnic::ctrl
