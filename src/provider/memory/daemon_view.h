// Keeps the daemon's extents in step with the page table.
#pragma once

#include "provider/memory/page_table.h"

namespace urnic::provider {

/// The region's bytes in the span, as they are reached by address.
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
  /// The contexts that reach the span by address.
  void add_copiers(const Span& span);
  /// The contexts that reach it in any way.
  void add_users(const Span& span);
  /// The contexts that may reach any page.
  void add_on_demand(const PageTable& table);

 private:
  BareVector<Connection*> held_;
};

}  // namespace urnic::provider
