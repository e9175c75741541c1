// The blocks of a pcapng file, in this machine's byte order. DPDK 22.11 and libpcap cannot give a
// packet a comment.
#pragma once

#include <string>
#include <string_view>

#include "wire/bytes.h"

namespace urnic::wire::pcapng {

/// What every block starts with. `bytes` is the length of all of it.
struct BlockHeader {
  uint32_t type;
  uint32_t bytes;
};

struct Frame {
  uint32_t interface;  ///< in the order in which they were added
  uint64_t nanoseconds;
  Bytes captured;
  uint32_t length;
  bool is_sent;
  std::string_view comment;
};

// Each of these appends one block to `file`.
void add_section(std::string& file, std::string_view application);
void add_interface(std::string& file, std::string_view name, uint32_t snap_length);
void add_frame(std::string& file, const Frame& frame);
/// Records how many frames the capture itself lost.
void add_missed(std::string& file, uint32_t interface, uint64_t nanoseconds, uint64_t missed);

// These read a whole block that one of the above wrote.
bool is_frame(Bytes block);
/// Zero for a block of another kind.
uint64_t missed_in(Bytes block);

}  // namespace urnic::wire::pcapng
