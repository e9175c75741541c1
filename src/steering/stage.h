// The order in which rules are looked up. Rules sit in one of five chains, and a chain is a row of
// stages, each like one of mlx5's flow tables: of the rules in it that match, only the oldest and
// those equal to it are hit. The fault rules are the exception: every one that matches is.
#pragma once

#include <cstdint>

#include "steering/rule.h"

namespace urnic::steering {

enum class Chain : uint8_t { kFault, kSniffer, kIngress, kEgress, kDefault };
inline constexpr size_t kChainCount = 5;

/// Each priority has a stage for the rules that let the search go on, then one for the others.
inline constexpr unsigned kMulticastStage = 2 * (kMaxPriority + 1);
inline constexpr unsigned kStageCount = kMulticastStage + 1;

inline Chain chain_of(const Rule& rule) {
  if (rule.is_fault()) return Chain::kFault;
  if (rule.kind == Kind::kSniffer) return Chain::kSniffer;
  if (rule.kind == Kind::kAllDefault || rule.kind == Kind::kMulticastDefault) {
    return Chain::kDefault;
  }
  return rule.flags.egress ? Chain::kEgress : Chain::kIngress;
}

inline bool traps(const Rule& rule) {
  const bool ordinary = rule.kind == Kind::kNormal || rule.kind == Kind::kMulticast;
  return ordinary && !rule.flags.dont_trap && rule.actions.decide_fate();
}

inline bool ends_search(const Rule& rule) { return traps(rule) || rule.actions.drop; }

inline unsigned stage_of(const Rule& rule) {
  if (rule.is_fault()) return 0;
  if (rule.kind == Kind::kMulticast) return kMulticastStage;
  if (rule.kind == Kind::kMulticastDefault) return 1;  // so that ALL_DEFAULT does not hide it
  return 2 * rule.priority + (traps(rule) ? 1 : 0);
}

/// The rule's match, with what its kind implies.
inline Match effective_match(const Rule& rule) {
  constexpr Value kGroupBit = Value{1} << 40;
  if (rule.kind != Kind::kMulticastDefault) return rule.match;
  return Match().require(field("eth.dst"), kGroupBit, kGroupBit);
}

}  // namespace urnic::steering
