#include "dataplane/netstack/overlay_routes.h"

namespace urnic::dataplane {

void OverlayRoutes::handle_report(const StationReport& report, Time now) {
  auto station = stations_.find(report.mac.bytes);
  if (station == stations_.end()) {
    if (stations_.size() == OverlayTable::kMaxStations) return;
    station = stations_.emplace(report.mac.bytes, Station{report.endpoint, now}).first;
  }
  if (report.is_sending_to) {
    station->second.resolve_until = now + 3 * StationReport::kInterval;
  } else {
    station->second.endpoint = report.endpoint;
    station->second.last_seen = now;
  }
}

OverlayTable::Endpoint OverlayRoutes::resolve(const wire::IpAddress& address) {
  const std::optional<wire::IpAddress> source = underlay_.source_for(address);
  const std::optional<wire::MacAddress> mac =
      source ? underlay_.resolve(*source, address, NeighbourTable::Use::kContinuous) : std::nullopt;
  if (!mac) return {address};
  return {address, OverlayTable::NextHop{*source, *mac}};
}

const OverlayTable* OverlayRoutes::refresh(Time now) {
  constexpr auto kStationLifetime = std::chrono::minutes(5);
  std::erase_if(stations_,
                [&](const auto& item) { return now - item.second.last_seen > kStationLifetime; });
  OverlayTable table;
  // A broadcast does not wait for ARP, so the remotes are always kept resolved.
  for (const wire::IpAddress& remote : remotes_) table.remotes.push_back(resolve(remote));
  for (const auto& [mac, station] : stations_) {
    const bool is_needed =
        now < station.resolve_until || std::ranges::count(remotes_, station.endpoint) != 0;
    table.stations.push_back(
        {{mac}, is_needed ? resolve(station.endpoint) : OverlayTable::Endpoint{station.endpoint}});
  }
  if (table == table_) return nullptr;
  table_ = std::move(table);
  return &table_;
}

}  // namespace urnic::dataplane
