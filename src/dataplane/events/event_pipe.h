// Events on their way to a program. The pipe is what the program polls, and its end of file is how
// the program learns that the daemon has gone. Events that do not fit wait in a backlog, which the
// PipeWatcher's thread writes as the program reads.
#pragma once

#include <mutex>

#include "abi/fd.h"
#include "dataplane/events/event_backlog.h"
#include "transport/event.h"

namespace urnic::dataplane {

class EventPipe final : public transport::EventSink {
 public:
  EventPipe();
  EventPipe(const EventPipe&) = delete;
  EventPipe& operator=(const EventPipe&) = delete;
  /// Drops the backlog, so that the end of file follows what is already in the pipe.
  ~EventPipe() override;

  abi::Fd take_read_end() { return std::move(read_end_); }
  /// Thread-safe, and does not wait for the program to read.
  void post(abi::Event event) override;
  /// Drops the backlog's events for an object that has been destroyed. Thread-safe.
  void forget(abi::Handle object);

 private:
  /// Writes all of `events` or none. False if there is no room; without a reader, they are dropped.
  bool try_write(std::span<const abi::Event> events);
  bool try_grow();
  void write_backlog();

  abi::Fd read_end_;
  abi::Fd write_end_;
  std::mutex mutex_;  ///< for what follows, and for the order of writes
  EventBacklog backlog_;
  bool has_tried_growing_ = false;
  bool has_overflowed_ = false;
};

}  // namespace urnic::dataplane
