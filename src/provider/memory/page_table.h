// Which pages the process's regions have pinned, and where those pages are now. All of a process's
// contexts share one table.
//
// A span is a run of pages in one state, pinned by the same regions. The table's invariant is that
// the daemon's extents say what the pins say whenever the daemon is not held.
#pragma once

#include <optional>

#include "abi/memory_commands.h"
#include "provider/bare/bare_memory.h"
#include "provider/daemon/connection.h"
#include "provider/memory/page_file.h"
#include "provider/memory/watched.h"

namespace urnic::provider {

struct Span;

struct PinnedRegion {
  Connection* connection;
  Range bytes;  ///< as they were registered
  abi::Handle handle = 0;
  bool has_shared_extents = false;
  BareMap<uint64_t, Span*> spans;  ///< by Pin::position
};

struct Pin {
  uint64_t position;  ///< the span's address when the region was registered
  bool is_shared;     ///< the daemon has mapped the pages for this region, and needs no address
};

struct Span {
  enum class Backing : uint8_t { kPrivate, kSharedMapping, kPageFile };
  enum class Place : uint8_t {
    kProgram,  ///< `pages` is the program's mapping
    kAside,    ///< the program has unmapped them, and `pages` is a mapping of the shim's
    kNowhere,  ///< only the daemon has them, if anything does, and `pages` gives only the length
  };

  /// Whether the program's own mapping is of the page file.
  [[nodiscard]] bool is_moved() const {
    return backing == Backing::kPageFile && place == Place::kProgram;
  }
  /// Whether the daemon reaches the span by address for some region.
  [[nodiscard]] bool is_copied() const {
    return std::ranges::any_of(pins, [](const auto& pin) { return !pin.second.is_shared; });
  }
  [[nodiscard]] Range offsets() const { return {offset, offset + pages.length()}; }

  Range pages;
  Backing backing;
  Place place;
  abi::CopyReason reason;  ///< for the pins that are not shared
  int protection;
  uint64_t offset = 0;  ///< in the page file
  BareMap<PinnedRegion*, Pin> pins;
  uint64_t huge_page_bytes = 0;  ///< for huge pages that are aside, which only unmap whole
};

/// Every method needs the MemoryLock.
class PageTable {
 public:
  /// The spans at those addresses, in order, after splitting any that reach outside.
  BareVector<Span*> cut(Range pages);
  /// The parts of those addresses that have no span.
  [[nodiscard]] BareVector<Range> gaps(Range pages) const;
  [[nodiscard]] BareVector<Span*> moved_spans() const;
  [[nodiscard]] const Span* span_at(uint64_t address) const;

  /// The span's addresses must not overlap another span's.
  Span& add(const Span& span);
  /// Keeps the first `length` bytes, and returns the span of the rest, or null if there is none.
  Span* split(Span& span, uint64_t length);
  /// Joins the spans at and beside those addresses that have come to be alike.
  void join(Range pages);
  /// Gives the span new addresses, which no other span may have, or no address at all.
  void relocate(Span& span, Span::Place place, uint64_t address = 0);
  /// For a span whose pages have left the page file. Its pins are no longer shared.
  void make_private(Span& span, abi::CopyReason reason);
  /// Frees a span that no region pins, with whatever the shim keeps for it, unless it `is_moved`.
  void remove_if_unused(Span& span);

  void leave_waiting(Range pages) {
    waiting[pages.start] = std::max(waiting[pages.start], pages.end);
    unchecked_waiting_bytes += pages.length();
  }

  static void pin(Span& span, PinnedRegion& region, bool is_shared);

  /// Finds the moved pages afresh in the kernel's list of areas. A bare system call may have
  /// unmapped or remapped them without the shim's knowledge.
  void find_moved_pages();
  /// As find_moved_pages(), but only if the spans in `pages` disagree with the areas there.
  void check_moved_pages(Range pages);

  /// Creates the page file if there is none. The file is closed when its last span is removed.
  PageFile& file() { return file_ ? *file_ : file_.emplace(); }
  [[nodiscard]] bool is_in_file(const Area& area) const { return file_ && file_->backs(area); }
  [[nodiscard]] size_t spans_in_file() const { return spans_in_file_; }
  [[nodiscard]] uint64_t mapped_file_bytes() const { return mapped_file_bytes_; }
  void close_file_if_unused() {
    if (spans_in_file_ == 0) file_.reset();
  }
  /// For a forked child, which has no pins and whose pages are all its own. The table is then
  /// abandoned, since freeing it would copy its pages.
  void abandon(bool closes_file);

  /// The pinned regions, by connection and handle.
  BareMap<std::pair<const Connection*, abi::Handle>, PinnedRegion*> regions;
  /// The regions that pin nothing, and may reach any page by its address.
  BareMap<std::pair<Connection*, abi::Handle>, bool> on_demand_regions;
  size_t regions_with_shared_extents = 0;
  /// Moved pages that no region pins wait for a time when they can safely move back. This maps each
  /// such range's start to its end. The pages may have been unmapped or pinned since.
  BareMap<uint64_t, uint64_t> waiting;
  /// The bytes added to `waiting` since the last find_moved_pages().
  uint64_t unchecked_waiting_bytes = 0;

 private:
  void index(Span& span);
  void unindex(const Span& span);
  void erase(Span& span);
  [[nodiscard]] bool agrees_with_areas(Range pages) const;

  BareMap<uint64_t, Span*> by_end_;
  std::optional<PageFile> file_;
  size_t spans_in_file_ = 0;
  uint64_t mapped_file_bytes_ = 0;
};

}  // namespace urnic::provider
