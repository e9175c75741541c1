// A flow rule, whether it came from ibv_create_flow or from the operator.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "steering/key.h"
#include "wire/psn.h"

namespace urnic::steering {

/// Never 0.
using RuleId = uint32_t;

inline constexpr unsigned kMaxPriority = 15;
inline constexpr uint32_t kMaxTag = wire::kMask24;

class RuleError : public std::runtime_error {
 public:
  RuleError(int code, const std::string& message) : std::runtime_error(message), code_(code) {}

  /// The errno that ibv_create_flow reports.
  [[nodiscard]] int code() const { return code_; }

 private:
  int code_;
};

/// The packets whose key, ANDed with `mask()`, is `value()`. At first that is every packet.
class Match {
 public:
  /// Narrows the match to packets that have the field, with `value` in the bits of `mask`. A zero
  /// mask asks only that they have it. Throws EINVAL if the value does not fit the mask, or the
  /// mask the field, or if this contradicts an earlier call.
  Match& require(Field field, Value value, Value mask);
  Match& require(Field field, Value value) { return require(field, value, field.full_mask()); }

  /// Whether any bit of the field is matched.
  [[nodiscard]] bool uses(Field field) const;
  /// `key` has at least the words that the mask uses.
  [[nodiscard]] bool admits(const Key& key) const;
  [[nodiscard]] const Key& value() const { return value_; }
  [[nodiscard]] const Key& mask() const { return mask_; }

  bool operator==(const Match&) const = default;

 private:
  void narrow(Field field, Value value, Value mask, Field cause);

  Key value_{};
  Key mask_{};
};

enum class Kind : uint8_t {
  kNormal,
  kMulticast,  ///< looked up after every priority
  kAllDefault,
  kMulticastDefault,
  kSniffer,
};

struct Flags {
  bool dont_trap = false;  ///< a hit does not end the search
  bool egress = false;     ///< matches frames that are sent, not those received

  bool operator==(const Flags&) const = default;
};

struct Actions {
  std::optional<uint32_t> tag;
  std::optional<wire::Qpn> qp;
  std::optional<wire::Qpn> mirror;  ///< gets an unchanged copy
  bool decapsulate = false;         ///< `qp` gets the frame inside the VXLAN header
  bool drop = false;
  bool pass = false;  ///< the frame goes on to the RoCE transport or, on egress, the wire

  /// A rule that does not say where the frame goes lets the search go on.
  [[nodiscard]] bool decide_fate() const { return qp || drop || pass; }

  bool operator==(const Actions&) const = default;
};

/// Both ends are in it.
struct Range {
  uint32_t first;
  uint32_t last;

  [[nodiscard]] bool holds(uint64_t value) const { return value >= first && value <= last; }
  bool operator==(const Range&) const = default;
};

/// Which of the packets that a fault rule matches it acts on. All that is set must hold.
struct Trigger {
  static constexpr uint32_t kCertain = 1'000'000'000;

  std::optional<uint32_t> chance;  ///< out of kCertain
  uint32_t seed = 0;
  std::optional<Range> nth;    ///< among the matches, from 1
  std::optional<Range> psn;    ///< counted from the first of the queue pair, which is 0
  std::optional<Range> round;  ///< 1 is a packet's first transmission

  bool operator==(const Trigger&) const = default;
};

/// What a fault rule does, apart from dropping.
struct Impairments {
  static constexpr uint32_t kMaxDelayUs = 10'000'000;
  static constexpr uint32_t kMaxReorder = 64;

  uint32_t delay_us = 0;
  uint32_t jitter_us = 0;
  uint64_t bits_per_second = 0;
  uint8_t reorder = 0;  ///< how many later frames overtake it
  bool duplicate = false;
  bool corrupt = false;
  bool mark = false;

  bool operator==(const Impairments&) const = default;
};

struct Rule {
  Match match;
  uint16_t priority = 0;  ///< lowest first
  Kind kind = Kind::kNormal;
  Flags flags;
  Actions actions;
  uint32_t counters = 0;  ///< the handle of a verbs counters object, or 0
  uint64_t owner = 0;     ///< opaque to this library
  Trigger trigger;
  Impairments impairments;

  /// A fault rule stands for the network, so it acts before all others, and hides none.
  [[nodiscard]] bool is_fault() const {
    return trigger != Trigger{} || impairments != Impairments{};
  }

  bool operator==(const Rule&) const = default;
};

/// Throws if a value is out of range or the rule's parts do not go together.
void validate(const Rule& rule);

}  // namespace urnic::steering
