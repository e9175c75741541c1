// Parsing by comparison. A frame that has the length of a RoCE frame, and the same bytes up to the
// end of its BTH's QP number, passes the same checks and has its parts at the same offsets.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "wire/packet.h"

namespace urnic::wire {

class RunHeaders {
 public:
  /// Requires that the packet is RoCE.
  explicit RunHeaders(const Packet& first) : frame_bytes_(first.frame.size()) {
    // There are 50 to 78 bytes to compare, which five blocks cover with some overlap.
    const size_t last = &first.outer.roce.bth->ack_flags - first.frame.data() - sizeof(Block);
#pragma GCC unroll 5
    for (size_t i = 0; i < kBlocks; ++i) {
      offsets_[i] = i < 3 ? i * sizeof(Block) : std::min(i * sizeof(Block), last);
      blocks_[i] = block_at(first.frame, offsets_[i]);
    }
  }

  [[nodiscard]] bool match(Bytes frame) const {
    if (frame.size() != frame_bytes_) return false;
    Block difference{};
#pragma GCC unroll 5
    for (size_t i = 0; i < kBlocks; ++i) difference |= blocks_[i] ^ block_at(frame, offsets_[i]);
    return (difference[0] | difference[1]) == 0;
  }

 private:
  using Block [[gnu::vector_size(16)]] = uint64_t;
  static constexpr size_t kBlocks = 5;

  static Block block_at(Bytes frame, size_t offset) {
    Block block;
    std::memcpy(&block, &frame[offset], sizeof(block));
    return block;
  }

  size_t frame_bytes_;
  std::array<size_t, kBlocks> offsets_{};
  Block blocks_[kBlocks]{};
};

}  // namespace urnic::wire
