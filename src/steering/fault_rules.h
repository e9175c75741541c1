// The rules that make the network misbehave. They only decide; the caller does it to the frame.
//
// Chance comes from a hash of the seed and the packet's identity, and not from a stream of random
// numbers. So the same packets are hit whatever the timing, and whatever else is on the wire.
//
// A copy of the rules shares their history with the original. Rules count packets and limit rates
// for a whole device, so its threads take turns to judge.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "steering/hits.h"
#include "steering/rule.h"

namespace urnic::steering {

class FaultRules {
 public:
  using Time = std::chrono::nanoseconds;

  static constexpr size_t kMaxRules = 256;
  /// A frame that would wait longer than this for a rate limit is dropped.
  static constexpr Time kMaxBacklog = std::chrono::milliseconds(50);

  struct Item {
    Rule rule;
    uint64_t serial;
    HitCounter hits;  ///< the packets that it acted on
    uint64_t matches = 0;
    uint64_t unplaced_matches = 0;  ///< the matches that had no place
    Time busy_until{};
    uint64_t hash_seed = 0;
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

    [[nodiscard]] bool is_plain_pass() const {
      return !drop && !duplicate && !corrupt && !mark && reorder == 0 && delay == Time{};
    }
  };

  /// `salt` keeps devices with the same rules from losing the same packets.
  explicit FaultRules(uint64_t salt = 0) : salt_(salt) {}

  [[nodiscard]] size_t size() const { return items_.size(); }
  void insert(std::shared_ptr<Item> item);
  void erase(const Item& item);

  [[nodiscard]] bool watch(bool egress) const { return counts_[egress ? 1 : 0] != 0; }
  /// Call it once for each packet that passes that way. It does not allocate or throw.
  Outcome judge(const wire::Packet& packet, bool egress, std::optional<Place> place,
                Time now) const;

 private:
  /// How many times one packet has passed.
  struct PassCount {
    uint32_t fingerprint;
    uint32_t times;
  };
  /// Latest first. With one slot, two packets that are resent in turn would wipe each other out.
  using PassCountSet = std::array<PassCount, 8>;

  struct History {
    std::mutex mutex;  ///< also guards the items
    std::vector<PassCountSet> pass_counts;
  };

  [[nodiscard]] uint32_t count_round(uint64_t stream, const Place& place) const;

  std::vector<std::shared_ptr<Item>> items_;  ///< oldest first
  std::array<size_t, 2> counts_{};
  std::shared_ptr<History> history_;  ///< made with the first rule
  WordSet words_ = 0;                 ///< those that any rule has ever matched on
  uint64_t salt_ = 0;
};

}  // namespace urnic::steering
