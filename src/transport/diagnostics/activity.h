// What a queue pair has done since it was made, for those who inspect it.
#pragma once

#include <cstdint>

#include "transport/diagnostics/fault.h"

namespace urnic::transport {

/// A RoCE packet counts from its IP header through its ICRC, and a raw frame counts whole.
struct Traffic {
  uint64_t packets = 0;
  uint64_t bytes = 0;

  void add(uint64_t length, uint64_t count = 1) {
    packets += count;
    bytes += count * length;
  }
};

struct Activity {
  Traffic sent;
  Traffic received;             ///< whether or not the QP then accepted it
  uint64_t resent_packets = 0;  ///< requests only
  Fault last_fault = Fault::kNone;
};

/// How full a queue is.
struct Occupancy {
  uint32_t used = 0;
  uint32_t depth = 0;
};

}  // namespace urnic::transport
