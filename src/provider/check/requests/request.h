// A work request from its post until the program has polled its completion, or a later one.
#pragma once

#include "provider/check/memory/regions.h"

namespace urnic::provider::check {

struct Request;

/// What a request knows of its queue.
class Queue {
 public:
  Queue(Device& device, uint32_t qp_number, ibv_qp_type qp_type, bool is_send_queue)
      : device(device), qp_number(qp_number), qp_type(qp_type), is_send_queue(is_send_queue) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] Subject subject(uint64_t wr_id, Range bytes = {}) const {
    return {&device.context, qp_number, wr_id, bytes, qp_type};
  }
  /// Whether the NIC may yet carry out its requests. It asks the daemon.
  [[nodiscard]] virtual bool is_working() const = 0;

  Device& device;
  // Both are 0 for an SRQ.
  const uint32_t qp_number;
  const ibv_qp_type qp_type;
  const bool is_send_queue;

 protected:
  ~Queue() = default;
};

/// One scatter entry. Its `bytes` are empty unless they are the program's memory.
struct Buffer : IndexedRange, RegionUser {
  Buffer(Range bytes, Request& request, Region& region, uint32_t offset)
      : IndexedRange(bytes), request(&request), region(&region), offset(offset) {}

  Request* request;
  Region* region;
  uint32_t offset;            ///< in the message
  bool is_forbidden = false;  ///< Valgrind or ASan stops at an access to it
  bool was_working = true;    ///< its queue was, as the program began to give up its region
};

struct Request {
  Request(Queue& queue, const Stack* stack, uint64_t wr_id, std::pmr::memory_resource* heap)
      : queue(queue), stack(stack), wr_id(wr_id), buffers(heap) {}
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  [[nodiscard]] Subject subject(Range bytes = {}) const { return queue.subject(wr_id, bytes); }
  [[nodiscard]] Place place() const { return {"the request was posted", stack}; }
  [[nodiscard]] Place earlier_place() const { return {"the earlier request was posted", stack}; }

  Queue& queue;
  const Stack* stack;
  uint64_t wr_id;
  const char* name = "a receive";  ///< with its article
  bool is_target = true;           ///< the NIC writes its buffers, and does not read them
  /// A later request of its queue has a fence, so it is complete before any after that one starts.
  bool is_fenced = false;
  bool lacks_fence = false;  ///< it has been reported for that
  /// Whether its buffers are being compared with its shadow. A target may keep its shadow after
  /// that has stopped, since the daemon goes on writing there.
  bool is_watched = false;
  bool is_diverted = false;  ///< its buffers hold the pattern, and the NIC writes only its shadow
  Shadow shadow;
  std::pmr::vector<Buffer> buffers;
};

}  // namespace urnic::provider::check
