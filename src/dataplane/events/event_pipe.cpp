#include "dataplane/events/event_pipe.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <array>
#include <climits>

#include "dataplane/events/pipe_watcher.h"

namespace urnic::dataplane {

EventPipe::EventPipe() {
  std::array<int, 2> ends{};
  abi::checked(::pipe2(ends.data(), O_CLOEXEC), "cannot create a pipe for events");
  read_end_ = abi::Fd(ends[0]);
  write_end_ = abi::Fd(ends[1]);
  abi::checked(::fcntl(write_end_.get(), F_SETFL, O_NONBLOCK), "cannot set up a pipe for events");
  PipeWatcher::instance().add(write_end_, [this] { write_backlog(); });
}

EventPipe::~EventPipe() { PipeWatcher::instance().remove(write_end_); }

void EventPipe::post(abi::Event event) {
  const std::scoped_lock lock(mutex_);
  if (backlog_.empty()) {
    if (try_write({&event, 1}) || (try_grow() && try_write({&event, 1}))) return;
    PipeWatcher::instance().await_room(write_end_);
  }
  if (!backlog_.push(event) && !std::exchange(has_overflowed_, true)) {
    spdlog::warn("a program has left {} different events unread, and is losing the oldest",
                 EventBacklog::kMaxRuns);
  }
}

void EventPipe::forget(abi::Handle object) {
  const std::scoped_lock lock(mutex_);
  backlog_.forget(object);
}

bool EventPipe::try_write(std::span<const abi::Event> events) {
  return ::write(write_end_.get(), events.data(), events.size_bytes()) >= 0 || errno == EPIPE;
}

/// Events in the pipe can be read without a pause, and outlast the daemon. Linux refuses to grow
/// the pipe if the daemon's user has used up fs.pipe-user-pages-soft.
bool EventPipe::try_grow() {
  constexpr int kBytes = abi::kMaxCqs * sizeof(abi::Event);
  return !std::exchange(has_tried_growing_, true) &&
         ::fcntl(write_end_.get(), F_SETPIPE_SZ, kBytes) >= 0;
}

/// One write for each call, so that neither post() nor another pipe waits for more than that.
void EventPipe::write_backlog() {
  // A pipe never splits a write of up to PIPE_BUF bytes.
  std::array<abi::Event, PIPE_BUF / sizeof(abi::Event)> room;
  const std::scoped_lock lock(mutex_);
  const std::span<const abi::Event> events = backlog_.peek(room);
  if (try_write(events)) backlog_.pop(events.size());
  if (!backlog_.empty()) PipeWatcher::instance().await_room(write_end_);
}

}  // namespace urnic::dataplane
