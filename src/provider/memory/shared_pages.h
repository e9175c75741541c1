// Mapped mode in the program: which registered pages move to the file that the daemon maps, and
// when they move back. All of a process's contexts share one file and one account.
//
// The daemon reaches a page that it has not mapped by copying, moved or not, but a move would lose
// a copy made meanwhile. So a page moves only while no region touches it: there before the first is
// registered, and back after the last has gone.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "abi/commands.h"
#include "provider/daemon/connection.h"
#include "provider/memory/memory_map.h"
#include "provider/memory/range_counts.h"

namespace urnic::provider {

/// One region's hold on the pages that it touches. It must last until the daemon is done with them.
class PageClaim {
 public:
  /// Moves what it can of the region, and writes in `pages` what the daemon may map.
  PageClaim(const abi::RegisterRegion& command, abi::MovedPages& pages);
  PageClaim(const PageClaim&) = delete;
  PageClaim& operator=(const PageClaim&) = delete;
  ~PageClaim();

  /// The file that `pages` are in, if there are any.
  [[nodiscard]] int fd() const { return fd_; }

 private:
  static void move(Range whole, std::vector<Area>& areas);
  void offer(Range whole, abi::MovedPages& pages);

  ForkGeneration generation_;
  std::vector<Area> moved_;     ///< in order of address
  std::vector<Range> staying_;  ///< the rest
  int fd_ = -1;
};

/// Registers a context's regions, and keeps their claims. Thread-safe.
class SharedPages {
 public:
  /// Until this is called, nothing moves.
  void enable() { enabled_ = true; }
  abi::Created register_region(Connection& connection, const abi::RegisterRegion& command);
  /// For a region that the daemon has destroyed.
  void release(abi::Handle region);

 private:
  bool enabled_ = false;
  std::mutex mutex_;
  std::unordered_map<abi::Handle, std::unique_ptr<PageClaim>> claims_;
};

}  // namespace urnic::provider
