// The MACs of the addresses that this device has asked for, or that have asked for it. The network
// alone can fill only a small part of the table.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "config/settings.h"
#include "transport/timeouts.h"
#include "wire/address.h"

namespace urnic::dataplane {

struct Neighbour {
  wire::IpAddress address;
  wire::MacAddress mac;
  std::optional<transport::Time> time_left;  ///< nothing for a static entry
};

class NeighbourTable {
 public:
  using Time = transport::Time;

  static constexpr size_t kMaxEntries = 65536;
  static constexpr size_t kMaxUnasked = 1024;
  static constexpr Time kLifetime = std::chrono::seconds(30);
  static constexpr Time kRequestInterval = std::chrono::milliseconds(250);
  /// How long a program waits for an address that nobody answers for.
  static constexpr Time kResolveTimeout = std::chrono::seconds(3);

  enum class Use : uint8_t {
    kOnce,
    kContinuous,  ///< the entry is asked for again before it runs out, so that there is no gap
  };

  struct Answer {
    std::optional<wire::MacAddress> mac;
    bool request_is_due;  ///< the caller must now ask the network
  };

  /// While the table is full of live entries, a new address gets no answer.
  Answer look_up(const wire::IpAddress& address, Time now, Use use);
  /// Replaces the entries that never age and that the network cannot change.
  void set_static(const std::vector<config::StaticNeighbour>& neighbours);
  void confirm(const wire::IpAddress& address, const wire::MacAddress& mac, Time now, bool may_add);
  /// The live entries, in order of address.
  [[nodiscard]] std::vector<Neighbour> list(Time now) const;

 private:
  bool has_room(size_t limit, Time now);

  struct Entry {
    wire::MacAddress mac{};
    Time valid_until{};
    Time next_request{};

    [[nodiscard]] bool is_static() const { return valid_until == transport::kNever; }
  };

  std::unordered_map<wire::IpAddress, Entry> entries_;
  Time next_sweep_{};
};

}  // namespace urnic::dataplane
