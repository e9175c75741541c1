// Events on their way to a program. The pipe is what the program polls, and its end of file is how
// the program learns that the daemon has gone.
#pragma once

#include "abi/fd.h"
#include "transport/event.h"

namespace urnic::dataplane {

class EventPipe final : public transport::EventSink {
 public:
  EventPipe();

  abi::Fd take_read_end() { return std::move(read_end_); }
  void post(abi::Event event) override;

 private:
  abi::Fd read_end_;
  abi::Fd write_end_;
  bool has_overflowed_ = false;
};

}  // namespace urnic::dataplane
