#include "dataplane/events/event_pipe.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

namespace urnic::dataplane {

EventPipe::EventPipe() {
  std::array<int, 2> ends{};
  abi::checked(::pipe2(ends.data(), O_CLOEXEC), "cannot create a pipe for events");
  read_end_ = abi::Fd(ends[0]);
  write_end_ = abi::Fd(ends[1]);
  abi::checked(::fcntl(write_end_.get(), F_SETFL, O_NONBLOCK), "cannot set up a pipe for events");
}

void EventPipe::post(abi::Event event) {
  const auto is_full = [&] {
    return ::write(write_end_.get(), &event, sizeof(event)) < 0 && errno == EAGAIN;
  };
  if (!is_full()) return;
  // At its largest the pipe holds an event for every CQ that a device can have.
  ::fcntl(write_end_.get(), F_SETPIPE_SZ, static_cast<int>(abi::kMaxCqs * sizeof(event)));
  if (is_full() && !std::exchange(has_overflowed_, true)) {
    spdlog::warn("a program has stopped reading its events, and is losing new ones");
  }
}

}  // namespace urnic::dataplane
