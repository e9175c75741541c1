// Keeps the daemon's extents in step with the page table.
#pragma once

#include "provider/memory/page_table.h"

namespace urnic::provider {

/// The extent by which the daemon copies the region's bytes in the span.
abi::RegionExtent copied_extent(const PinnedRegion& region, const Span& span, uint64_t position);

/// Tells the daemon where the span is now, for each region that reaches it by address.
void send_extents(const Span& span);

/// While it exists, the daemon touches no memory of the contexts that were added to it.
class DaemonHold {
 public:
  DaemonHold() = default;
  DaemonHold(const DaemonHold&) = delete;
  DaemonHold& operator=(const DaemonHold&) = delete;
  ~DaemonHold();

  void add(Connection& connection);
  /// Adds the contexts that reach the span by address.
  void add_copiers(const Span& span);
  /// Adds the contexts that reach the span in any way.
  void add_users(const Span& span);
  /// Adds the contexts that have on-demand regions, and so may reach any page.
  void add_on_demand(const PageTable& table);

 private:
  BareVector<Connection*> held_;
};

}  // namespace urnic::provider
