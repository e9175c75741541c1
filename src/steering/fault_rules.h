// The rules that make the network misbehave. They only decide; the caller does it to the frame.
//
// Chance comes from a hash of the seed and the packet's identity, and not from a stream of random
// numbers. So the same packets are hit whatever the timing, and whatever else is on the wire.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <vector>

#include "steering/rule.h"

namespace urnic::steering {

struct Hits {
  uint64_t packets = 0;
  uint64_t bytes = 0;

  bool operator==(const Hits&) const = default;
};

class FaultRules {
 public:
  using Time = std::chrono::nanoseconds;

  static constexpr size_t kMaxRules = 256;
  /// A frame that would wait longer than this for a rate limit is dropped.
  static constexpr Time kMaxBacklog = std::chrono::milliseconds(50);

  struct Item {
    Rule rule;
    uint64_t serial;
    Hits hits;  ///< the packets that it acted on
    uint64_t matches = 0;
    uint64_t strays = 0;  ///< the matches that had no place
    Time busy_until{};
    uint64_t flavour = 0;
  };

  /// Where a packet stands in the life of the device's own queue pair.
  struct Place {
    wire::Qpn qp;
    uint32_t incarnation;
    uint32_t psn;  ///< counted from the first
  };

  struct Outcome {
    bool drop = false;
    bool duplicate = false;
    bool corrupt = false;
    bool mark = false;
    uint8_t reorder = 0;
    Time delay{};
    uint64_t noise = 0;  ///< for choosing what to corrupt
  };

  /// Keeps devices with the same rules from losing the same packets.
  void set_salt(uint64_t salt) { salt_ = salt; }

  [[nodiscard]] size_t size() const { return items_.size(); }
  void insert(std::shared_ptr<Item> item);
  void erase(const Item& item);

  [[nodiscard]] bool watch(bool egress) const { return counts_[egress ? 1 : 0] != 0; }
  /// Call it once for each packet that passes that way. It does not allocate or throw.
  Outcome judge(const wire::Packet& packet, bool egress, std::optional<Place> place, Time now);

 private:
  struct Sighting {
    uint32_t fingerprint;
    uint32_t times;
  };
  /// Latest first. With one slot, two packets that are resent in turn would wipe each other out.
  using SightingSet = std::array<Sighting, 8>;

  uint32_t count_round(uint64_t stream, const Place& place);

  std::vector<std::shared_ptr<Item>> items_;  ///< oldest first
  std::array<size_t, 2> counts_{};
  std::vector<SightingSet> sightings_;
  WordSet words_ = 0;  ///< those that any rule has ever matched on
  uint64_t salt_ = 0;
};

}  // namespace urnic::steering
