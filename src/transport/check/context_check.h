// What a context under `urnic run --check` shares with the daemon: its shadows and its tally. The
// program can write to both at any time, so no value in them decides where an access goes.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "abi/findings.h"
#include "abi/shadow.h"

namespace urnic::transport {

/// A shadow whose header lies in its segment.
struct Shadow {
  abi::ShadowHeader* header;
  uint8_t* bytes;
  uint64_t room;  ///< from `bytes` to the end of the segment
};

class ContextCheck {
 public:
  /// Memory of the program's that no access can fault on, with whatever keeps it mapped.
  struct Memory {
    uint8_t* start = nullptr;
    std::shared_ptr<const void> mapping;
  };

  /// The tally must have abi::kTallyBytes.
  ContextCheck(Memory tally, bool reorders_writes)
      : tally_(std::move(tally)), reorders_writes_(reorders_writes) {}

  /// Requires a segment that exists, and memory of its size. Engines may be running. Throws
  /// abi::Error if it was added before.
  void add_segment(uint32_t segment, Memory memory);
  /// Nothing if the position is in no segment that has been added.
  [[nodiscard]] std::optional<Shadow> find_shadow(abi::ShadowPosition position) const;

  [[nodiscard]] bool reorders_writes() const { return reorders_writes_; }
  /// While this is set, no new WRITE is placed out of order.
  std::atomic<bool> is_reordering_paused = false;

 private:
  friend class FreedMarks;

  Memory tally_;
  bool reorders_writes_;
  std::array<std::atomic<uint8_t*>, abi::kShadowSegments> segments_{};
  std::array<std::shared_ptr<const void>, abi::kShadowSegments> mappings_;
  /// Guards the marks of all the context's regions, their number, and the writes to the tally.
  std::mutex marks_mutex_;
  size_t mark_count_ = 0;
};

}  // namespace urnic::transport
