// A fabric as its file describes it. Whoever makes one has checked it: names are unique among hosts
// and switches, each uplink names another switch, two switches share at most one link, and there is
// a path between any two hosts.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "wire/priority.h"

namespace urnic::fabric {

using Time = std::chrono::nanoseconds;

inline constexpr Time kNever = Time::max();

/// Both directions of a link are alike.
struct LinkSettings {
  double rate_gbps = 100;  ///< which is bits per nanosecond
  Time delay = std::chrono::microseconds(1);

  friend bool operator==(const LinkSettings&, const LinkSettings&) = default;
};

/// The chance of a mark rises from nothing to `chance` as a queue grows from `min_bytes` to
/// `max_bytes`. Beyond that, every packet is marked.
struct EcnSettings {
  uint64_t min_bytes = 40 << 10;
  uint64_t max_bytes = 200 << 10;
  double chance = 0.01;

  friend bool operator==(const EcnSettings&, const EcnSettings&) = default;
};

struct Uplink {
  std::string to;
  LinkSettings link;

  friend bool operator==(const Uplink&, const Uplink&) = default;
};

struct SwitchSettings {
  std::string name;
  /// A host that several switches name has a NIC on each, in the order of the switches.
  std::vector<std::string> hosts;
  LinkSettings host_link;
  std::vector<Uplink> uplinks;
  /// All ports share it. The headroom that PFC needs comes on top.
  uint64_t buffer_bytes = 2 << 20;
  wire::PrioritySet pfc = 0;  ///< the lossless priorities
  std::optional<EcnSettings> ecn;
  wire::Trust trust = wire::Trust::kDscp;  ///< its hosts' NICs trust the same field

  friend bool operator==(const SwitchSettings&, const SwitchSettings&) = default;
};

struct Nic {
  std::string host;
  unsigned index;       ///< among the host's NICs
  std::string name;     ///< that of its device in the daemon
  size_t switch_index;  ///< in Topology::switches
};

struct Topology {
  std::vector<SwitchSettings> switches;
  uint32_t seed = 0;  ///< for ECMP's hashes, ECN's marks and the losses of faults

  /// host0 is first, if there is one. The others are in order of name, with numbers by value.
  [[nodiscard]] std::vector<std::string> hosts() const;
  /// In order of host, and then of index.
  [[nodiscard]] std::vector<Nic> nics() const;

  friend bool operator==(const Topology&, const Topology&) = default;
};

/// A host's first NIC has the host's name. The later ones add `_1`, `_2` and so on, which no host's
/// name can have.
std::string nic_name(const std::string& host, unsigned index);

/// One switch with PFC and ECN, and default links.
Topology single_switch(std::vector<std::string> hosts);

}  // namespace urnic::fabric
