// Finds a descriptor for the file behind a shared mapping, so that the daemon can map it too.
#pragma once

#include "provider/bare/memory_map.h"

namespace urnic::provider {

/// Finds only files that live in memory, since a page fault on any other file could stall an lcore.
class SharedFile {
 public:
  SharedFile(const Area& area, bool writable);
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  /// Negative if none was found.
  [[nodiscard]] int fd() const { return fd_; }

 private:
  int fd_ = -1;
  bool is_own_ = false;
};

}  // namespace urnic::provider
