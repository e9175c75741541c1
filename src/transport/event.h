// How completion events and asynchronous events leave the transport.
#pragma once

#include <memory>

#include "abi/commands.h"

namespace urnic::transport {

class EventSink {
 public:
  virtual ~EventSink() = default;
  /// Must not block.
  virtual void post(abi::Event event) = 0;
};

/// Where one object's events go, and the handle by which the program knows the object.
struct Notifier {
  std::shared_ptr<EventSink> sink;
  abi::Handle handle = 0;

  void raise(ibv_event_type type) const {
    if (sink) sink->post({handle, type});
  }
};

/// A ring in a program's memory, with whatever keeps that memory mapped.
template <typename Ring>
struct Mapped {
  Ring ring;
  std::shared_ptr<void> mapping;
};

}  // namespace urnic::transport
