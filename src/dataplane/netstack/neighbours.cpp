#include "dataplane/netstack/neighbours.h"

#include <algorithm>

namespace urnic::dataplane {

bool NeighbourTable::has_room(size_t limit, Time now) {
  if (entries_.size() >= limit && now >= next_sweep_) {
    next_sweep_ = now + kRequestInterval;
    std::erase_if(entries_, [&](const auto& item) {
      return std::max(item.second.valid_until, item.second.next_request) <= now;
    });
  }
  return entries_.size() < limit;
}

NeighbourTable::Answer NeighbourTable::look_up(const wire::IpAddress& address, Time now, Use use) {
  if (!entries_.contains(address) && !has_room(kMaxEntries, now)) return {};
  Entry& entry = entries_[address];
  const Time margin = use == Use::kContinuous ? kResolveTimeout : Time{};
  const bool due = now + margin >= entry.valid_until && now >= entry.next_request;
  if (due) entry.next_request = now + kRequestInterval;
  return {now < entry.valid_until ? std::optional(entry.mac) : std::nullopt, due};
}

void NeighbourTable::set_static(const std::vector<config::StaticNeighbour>& neighbours) {
  std::erase_if(entries_, [](const auto& item) { return item.second.is_static(); });
  for (const config::StaticNeighbour& neighbour : neighbours) {
    Entry& entry = entries_[neighbour.address];
    if (!entry.is_static()) entry = {neighbour.mac, transport::kNever};
  }
}

void NeighbourTable::confirm(const wire::IpAddress& address, const wire::MacAddress& mac, Time now,
                             bool may_add) {
  if (!entries_.contains(address) && (!may_add || !has_room(kMaxUnasked, now))) return;
  Entry& entry = entries_[address];
  if (entry.is_static()) return;
  entry.mac = mac;
  entry.valid_until = now + kLifetime;
}

std::vector<Neighbour> NeighbourTable::list(Time now) const {
  std::vector<Neighbour> live;
  for (const auto& [address, entry] : entries_) {
    if (now >= entry.valid_until) continue;
    live.push_back({address, entry.mac});
    if (!entry.is_static()) live.back().time_left = entry.valid_until - now;
  }
  std::ranges::sort(live, {}, [](const Neighbour& neighbour) { return neighbour.address.bytes; });
  return live;
}

}  // namespace urnic::dataplane
