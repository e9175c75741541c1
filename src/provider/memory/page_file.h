// The sealed memfd that a process's registered pages move to, and the moves there and back.
//
// The file is vast and sparse. Each move takes a slot of its own, which is never used again. So
// memory that the program maps over a registered range has nothing to do with the old pages, and a
// range that mremap() grows runs on into zeros, as anonymous memory would.
//
// Every system call here is bare: UCX hooks the C library's, and would take a move for an
// unmapping.
#pragma once

#include <optional>

#include "provider/memory/memory_map.h"

namespace urnic::provider {

class PageFile {
 public:
  static constexpr uint64_t kSlotBytes = uint64_t{1} << 37;
  static uint64_t end_of_slot(uint64_t offset) { return (offset / kSlotBytes + 1) * kSlotBytes; }

  /// If the system refuses a file, the object is never intact.
  PageFile();
  PageFile(const PageFile&) = delete;
  PageFile& operator=(const PageFile&) = delete;
  ~PageFile();

  [[nodiscard]] int fd() const { return fd_; }
  /// False if the program has closed the descriptor.
  [[nodiscard]] bool is_intact() const;
  /// Whether stores to the area go to this file.
  [[nodiscard]] bool backs(const Area& area) const {
    return area.is_shared && area.backing == Area::Backing::kPageFile && area.inode == inode_;
  }
  /// Whether the pages would be none the worse for a move.
  static bool can_take(const Area& area);

  /// Moves the pages, or as many of the first as it can, and returns what they have become.
  Area take(Range pages);
  /// Makes private again whatever maps these offsets, and frees them. `address` is where the first
  /// was last seen. The daemon must be done with them. A range that was grown has more of its slot
  /// than was moved there, and `to_end_of_slot` includes that.
  void give_back(Range offsets, uint64_t address, bool to_end_of_slot);

 private:
  [[nodiscard]] bool make_private(Area area) const;
  void free(Range offsets) const;

  int fd_ = -1;
  uint64_t inode_ = 0;
  uint64_t next_slot_ = 0;
};

/// Private copies of a file's mapped pages, made before fork() for the child to put in their place.
/// It keeps nothing on the heap, which may itself lie in those pages.
class PageSnapshot {
 public:
  void take(const PageFile& file);
  /// False if the pages could not be copied, and are still the parent's.
  [[nodiscard]] bool install() const;
  void discard();

 private:
  Range block_{};  ///< the list of areas, then the pages of each
  size_t count_ = 0;
  bool failed_ = false;
};

}  // namespace urnic::provider
