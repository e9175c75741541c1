#include "cli/report/ranking.h"

#include <algorithm>

#include "cli/report/report_data.h"

namespace urnic::cli {

std::vector<RankedFlow> rank_flows(const Json& data) {
  enum Rank : uint8_t { kRest, kInvolved, kExtreme, kWorstVictim };
  struct Entry {
    RankedFlow ranked;
    Rank rank;
    double bytes;
  };
  std::vector<Entry> entries;
  for (const Json& flow : data.at("flows")) {
    entries.push_back({{&flow}, kRest, number_at(flow, "bytes")});
  }
  const auto promote = [&](const Json& mention, std::string_view role, Rank rank) {
    Entry& entry = entries.at(mention.at("flow").get<size_t>());
    entry.ranked.role = role;
    entry.rank = rank;
  };
  if (const Json& bottleneck = data.at("bottleneck"); !bottleneck.is_null()) {
    const Json& shares = bottleneck.at("shares");
    for (size_t i = 0; i < shares.size(); ++i) {
      promote(shares[i], "at bottleneck", i == 0 || i + 1 == shares.size() ? kExtreme : kInvolved);
    }
  }
  const Json& victims = data.at("victims");
  for (size_t i = 0; i < victims.size(); ++i) {
    promote(victims[i], "victim", i < 2 ? kWorstVictim : kInvolved);
  }
  std::ranges::stable_sort(entries, std::greater(),
                           [](const Entry& entry) { return std::pair(entry.rank, entry.bytes); });
  std::vector<RankedFlow> flows;
  std::ranges::transform(entries, std::back_inserter(flows), &Entry::ranked);
  return flows;
}

std::vector<const Json*> rank_ports(const Json& data) {
  std::vector<const Json*> ports;
  for (const Json& port : data.at("ports")) {
    if (counter_at(port, "tx_packets") + drops_at(port) != 0) ports.push_back(&port);
  }
  std::ranges::stable_sort(ports, std::greater(), [&](const Json* port) {
    return std::tuple(is_bottleneck(data, *port), port->at("congested").get<bool>(),
                      drops_at(*port), number_at(*port, "paused"), number_at(*port, "load"));
  });
  return ports;
}

}  // namespace urnic::cli
