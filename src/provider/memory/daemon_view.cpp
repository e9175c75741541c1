#include "provider/memory/daemon_view.h"

namespace urnic::provider {
namespace {

/// A failure needs no handling. Either the region or the daemon has gone, or the daemon has marked
/// the region as lost.
template <typename Command>
void tell_daemon(Connection& connection, const Command& command) {
  typename Command::Reply reply{};
  connection.try_call(command, reply);
}

}  // namespace

abi::RegionExtent copied_extent(const PinnedRegion& region, const Span& span, uint64_t position) {
  using Kind = abi::RegionExtent::Kind;
  const Range bytes = region.bytes.within({position, position + span.pages.length()});
  return {bytes.start - region.bytes.start, bytes.length(),
          span.pages.start + (bytes.start - position),
          span.place == Span::Place::kNowhere ? Kind::kLost : Kind::kCopied, span.reason};
}

void send_extents(const Span& span) {
  for (const auto& [region, pin] : span.pins) {
    if (pin.is_shared || region->handle == 0) continue;
    tell_daemon(*region->connection,
                abi::SetExtents{region->handle, {1, {copied_extent(*region, span, pin.position)}}});
  }
}

DaemonHold::~DaemonHold() {
  for (Connection* connection : held_) tell_daemon(*connection, abi::HoldMemory{0});
}

void DaemonHold::add(Connection& connection) {
  if (std::ranges::find(held_, &connection) != held_.end()) return;
  held_.push_back(&connection);
  tell_daemon(connection, abi::HoldMemory{1});
}

void DaemonHold::add_copiers(const Span& span) {
  for (const auto& [region, pin] : span.pins) {
    if (!pin.is_shared) add(*region->connection);
  }
}

void DaemonHold::add_users(const Span& span) {
  for (const auto& [region, pin] : span.pins) add(*region->connection);
}

void DaemonHold::add_on_demand(const PageTable& table) {
  const auto& regions = table.on_demand_regions;
  for (auto next = regions.begin(); next != regions.end();
       next = regions.upper_bound(std::pair(next->first.first, UINT32_MAX))) {
    add(*next->first.first);
  }
}

}  // namespace urnic::provider
