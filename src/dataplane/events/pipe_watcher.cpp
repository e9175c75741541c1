#include "dataplane/events/pipe_watcher.h"

#include <sys/epoll.h>

#include <thread>

namespace urnic::dataplane {

PipeWatcher& PipeWatcher::instance() {
  // Never destroyed, since its thread uses it to the end.
  static auto* const watcher = new PipeWatcher;
  return *watcher;
}

PipeWatcher::PipeWatcher()
    : epoll_(abi::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set")) {
  std::thread([this] { run(); }).detach();
}

void PipeWatcher::add(const abi::Fd& pipe, std::function<void()> on_room) {
  const std::scoped_lock lock(mutex_);
  // Adding a pipe can fail and changing its events cannot, so it is added before it is ever full.
  epoll_event nothing{.events = EPOLLONESHOT, .data = {.fd = pipe.get()}};
  abi::checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, pipe.get(), &nothing),
               "cannot watch a pipe for events");
  on_room_[pipe.get()] = std::move(on_room);
}

void PipeWatcher::remove(const abi::Fd& pipe) {
  const std::scoped_lock lock(mutex_);
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, pipe.get(), nullptr);
  on_room_.erase(pipe.get());
}

void PipeWatcher::await_room(const abi::Fd& pipe) const {
  epoll_event room{.events = EPOLLOUT | EPOLLONESHOT, .data = {.fd = pipe.get()}};
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, pipe.get(), &room);
}

void PipeWatcher::run() {
  for (epoll_event ready{};;) {
    if (::epoll_wait(epoll_.get(), &ready, 1, -1) != 1) continue;
    const std::scoped_lock lock(mutex_);
    if (const auto found = on_room_.find(ready.data.fd); found != on_room_.end()) found->second();
  }
}

}  // namespace urnic::dataplane
