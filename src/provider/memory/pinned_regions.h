// Registers regions so that their keys reach the pages that were registered and no others, as if
// those were pinned. docs/internals/architecture.md describes the whole; page_table.h is the
// place to start.
#pragma once

#include "abi/commands.h"
#include "provider/daemon/connection.h"

namespace urnic::provider {

/// The regions of one connection. Thread-safe.
class PinnedRegions {
 public:
  explicit PinnedRegions(Connection& connection) : connection_(connection) {}
  PinnedRegions(const PinnedRegions&) = delete;
  PinnedRegions& operator=(const PinnedRegions&) = delete;
  /// The daemon must have stopped using all the regions.
  ~PinnedRegions();

  /// Until this is called, nothing moves and the daemon maps nothing.
  void enable_sharing() { shares_ = true; }
  /// Throws abi::Error.
  abi::Created add(const abi::RegisterRegion& command);
  /// Whether the region's pages are all still at the addresses that were registered.
  [[nodiscard]] bool is_in_place(abi::Handle handle) const;
  /// Unpins a region that the daemon has destroyed.
  void release(abi::Handle handle);

 private:
  Connection& connection_;
  bool shares_ = false;
};

}  // namespace urnic::provider
