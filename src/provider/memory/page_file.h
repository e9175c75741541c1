// The sealed memfd that a process's registered pages move to, and the moves there and back. The
// callers decide when a move is safe.
//
// The file is vast and sparse. Each move takes a slot of its own, which is never used again. So
// memory that the program maps over a registered range has nothing to do with the old pages, and a
// private mapping that is left behind reads zeros once its own pages are dropped.
#pragma once

#include <optional>

#include "provider/bare/memory_map.h"
#include "provider/daemon/fork.h"

namespace urnic::provider {

class PageFile {
 public:
  static constexpr uint64_t kSlotBytes = uint64_t{1} << 37;
  /// The most bytes to move in one step. That much memory exists twice, and the daemon may have to
  /// wait.
  static constexpr uint64_t kStepBytes = uint64_t{8} << 20;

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
    return area.is_shared && area.backing == Area::Backing::kPageFile && area.inode == identity_[2];
  }

  /// The offset of a new slot, or nothing if the file can take no more.
  std::optional<uint64_t> new_slot();
  /// Puts a shared mapping of the file in the place of private, writable pages, contents kept.
  /// Anonymous pages that were never touched are not copied. On failure nothing has changed.
  [[nodiscard]] bool move_in(const Area& pages, uint64_t offset) const;
  /// Replaces moved pages with private memory of the same contents, and frees them in the file.
  /// Unless the caller `is_alone` with the pages, the replacement is a private mapping of the file,
  /// since only that loses no other thread's store. On failure nothing has changed.
  [[nodiscard]] bool move_back(Range pages, uint64_t offset, int protection, bool is_alone) const;
  /// Copies moved pages to untouched anonymous memory.
  [[nodiscard]] bool copy_out(Range pages, uint64_t offset, int protection, uint64_t to) const;
  void free(Range offsets) const;

 private:
  /// Gives `visit` each part of the offsets that is not a hole, until it returns false.
  template <typename Visit>
  bool for_each_written(Range offsets, Visit visit) const;
  [[nodiscard]] uint64_t end_of_written(uint64_t start) const;
  [[nodiscard]] bool replace_with_copy(Range pages, uint64_t offset, int protection) const;
  [[nodiscard]] bool copy_in_place(Range pages, uint64_t offset) const;
  [[nodiscard]] bool copy_on_write(Range pages, uint64_t offset) const;

  int fd_ = -1;
  FileIdentity identity_{};
  uint64_t next_slot_ = 0;
  mutable Range last_written_{};
};

}  // namespace urnic::provider
