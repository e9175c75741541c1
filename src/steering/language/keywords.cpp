#include "steering/language/keywords.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>

#include "steering/language/quantity_text.h"
#include "steering/language/value_text.h"

namespace urnic::steering {
namespace {

constexpr uint64_t kMinRate = 1000;
constexpr uint64_t kMaxRate = 1'000'000'000'000;

/// Indexed by Kind.
constexpr std::array<std::string_view, 5> kKindNames = {"normal", "multicast", "all_default",
                                                        "mc_default", "sniffer"};

std::optional<std::string> when(bool present, std::string suffix = "") {
  return present ? std::optional(std::move(suffix)) : std::nullopt;
}

std::optional<std::string> qpn_suffix(std::optional<wire::Qpn> qpn) {
  return when(qpn.has_value(), fmt::format(":{:#x}", value_of(qpn.value_or(wire::Qpn{}))));
}

std::optional<std::string> range_suffix(std::optional<Range> range) {
  if (!range) return std::nullopt;
  return fmt::format("={}{}", range->first,
                     range->first == range->last ? "" : fmt::format("-{}", range->last));
}

std::optional<std::string> quantity_suffix(uint64_t value, std::span<const Unit> units) {
  return when(value != 0, ":" + quantity_text(value, units));
}

uint64_t quantity(const Term& term, std::span<const Unit> units, uint64_t lowest, uint64_t limit) {
  const std::optional<uint64_t> value = parse_quantity(term.argument.value_or(""), units);
  if (value >= lowest && value <= limit) return *value;
  refuse(term.name,
         fmt::format("{} to {}, with the unit", quantity_text(lowest, units),
                     quantity_text(limit, units)),
         term.argument.value_or(""));
}

void parse_kind(Rule& rule, const Term& term) {
  const std::string_view name = term.argument.value_or("");
  const auto* found = std::ranges::find(kKindNames, name);
  if (found == kKindNames.end()) {
    refuse(term.name, fmt::format("one of {}", fmt::join(kKindNames, ", ")), name);
  }
  rule.kind = static_cast<Kind>(found - kKindNames.begin());
}

constexpr Keyword kSettings[] = {
    {"priority", "priority=N", "0 (the default, looked up first) to 15",
     [](Rule& rule, const Term& term) { rule.priority = term.number(kMaxPriority); },
     [](const Rule& rule) {
       return when(rule.kind == Kind::kNormal && !rule.is_fault(),
                   fmt::format("={}", rule.priority));
     }},
    {"type", "type=TYPE", "normal (the default), multicast, all_default, mc_default or sniffer",
     parse_kind,
     [](const Rule& rule) {
       return when(rule.kind != Kind::kNormal,
                   fmt::format("={}", kKindNames.at(static_cast<size_t>(rule.kind))));
     }},
    {"dont_trap", "dont_trap", "a hit does not end the search",
     [](Rule& rule, const Term& term) { rule.flags.dont_trap = term.present(); },
     [](const Rule& rule) { return when(rule.flags.dont_trap); }},
    {"egress", "egress", "match frames that are sent, not those received",
     [](Rule& rule, const Term& term) { rule.flags.egress = term.present(); },
     [](const Rule& rule) { return when(rule.flags.egress); }},
    {"chance", "chance=P%", "make it a fault rule, which acts on this share of its matches",
     [](Rule& rule, const Term& term) {
       rule.trigger.chance = quantity(term, kChanceUnits, 0, Trigger::kCertain);
     },
     [](const Rule& rule) {
       return when(rule.trigger.chance.has_value(),
                   "=" + quantity_text(rule.trigger.chance.value_or(0), kChanceUnits));
     }},
    {"seed", "seed=N", "which packets chance picks (default: 0)",
     [](Rule& rule, const Term& term) { rule.trigger.seed = term.number(UINT32_MAX); },
     [](const Rule& rule) {
       return when(rule.trigger.seed != 0, fmt::format("={}", rule.trigger.seed));
     }},
    {"nth", "nth=N[-N]", "make it a fault rule, which acts on these matches, counted from 1",
     [](Rule& rule, const Term& term) { rule.trigger.nth = term.range(1, UINT32_MAX); },
     [](const Rule& rule) { return range_suffix(rule.trigger.nth); }},
    {"qp.psn", "qp.psn=N[-N]", "make it a fault rule for these PSNs; a QP's first is 0",
     [](Rule& rule, const Term& term) { rule.trigger.psn = term.range(0, wire::kMask24); },
     [](const Rule& rule) { return range_suffix(rule.trigger.psn); }},
    {"qp.round", "qp.round=N[-N]", "make it a fault rule for these transmissions; the first is 1",
     [](Rule& rule, const Term& term) { rule.trigger.round = term.range(1, UINT32_MAX); },
     [](const Rule& rule) { return range_suffix(rule.trigger.round); }},
};

constexpr Keyword kActions[] = {
    {"tag", "tag:N", "give the receive completion this 24-bit flow tag",
     [](Rule& rule, const Term& term) { rule.actions.tag = term.number(kMaxTag); },
     [](const Rule& rule) {
       return when(rule.actions.tag.has_value(), fmt::format(":{}", rule.actions.tag.value_or(0)));
     }},
    {"count", "count[:HANDLE]", "count hits, as every rule does; HANDLE is a verbs counters object",
     [](Rule& rule, const Term& term) {
       if (term.argument) rule.counters = term.number(UINT32_MAX);
     },
     [](const Rule& rule) {
       if (rule.counters == 0)
         return when(rule.actions == Actions{} && rule.impairments == Impairments{});
       return when(true, fmt::format(":{}", rule.counters));
     }},
    {"mirror", "mirror:QPN", "give this queue pair an unchanged copy",
     [](Rule& rule, const Term& term) {
       rule.actions.mirror = wire::Qpn{term.number(wire::kMask24)};
     },
     [](const Rule& rule) { return qpn_suffix(rule.actions.mirror); }},
    {"decap", "decap", "strip the outer headers and VXLAN from what qp delivers",
     [](Rule& rule, const Term& term) { rule.actions.decapsulate = term.present(); },
     [](const Rule& rule) { return when(rule.actions.decapsulate); }},
    {"qp", "qp:QPN", "deliver to this queue pair and end the search",
     [](Rule& rule, const Term& term) { rule.actions.qp = wire::Qpn{term.number(wire::kMask24)}; },
     [](const Rule& rule) { return qpn_suffix(rule.actions.qp); }},
    {"drop", "drop", "discard the frame and end the search",
     [](Rule& rule, const Term& term) { rule.actions.drop = term.present(); },
     [](const Rule& rule) { return when(rule.actions.drop); }},
    {"roce", "roce", "pass the frame to the RoCE transport and end the search",
     [](Rule& rule, const Term& term) { rule.actions.pass = term.present(); },
     [](const Rule& rule) { return when(rule.actions.pass && !rule.flags.egress); }},
    {"pass", "pass", "the same as roce; in an egress rule, send the frame",
     [](Rule& rule, const Term& term) { rule.actions.pass = term.present(); },
     [](const Rule& rule) { return when(rule.actions.pass && rule.flags.egress); }},
    {"delay", "delay:TIME", "fault: hold the frame, for a time such as 250us or 2ms",
     [](Rule& rule, const Term& term) {
       rule.impairments.delay_us = quantity(term, kTimeUnits, 1, Impairments::kMaxDelayUs);
     },
     [](const Rule& rule) { return quantity_suffix(rule.impairments.delay_us, kTimeUnits); }},
    {"jitter", "jitter:TIME", "fault: make each delay up to this much longer or shorter",
     [](Rule& rule, const Term& term) {
       rule.impairments.jitter_us = quantity(term, kTimeUnits, 1, Impairments::kMaxDelayUs);
     },
     [](const Rule& rule) { return quantity_suffix(rule.impairments.jitter_us, kTimeUnits); }},
    {"rate", "rate:RATE", "fault: queue the frames for a link such as 100mbit or 2.5gbit",
     [](Rule& rule, const Term& term) {
       rule.impairments.bits_per_second = quantity(term, kRateUnits, kMinRate, kMaxRate);
     },
     [](const Rule& rule) {
       return quantity_suffix(rule.impairments.bits_per_second, kRateUnits);
     }},
    {"reorder", "reorder[:N]", "fault: let the next N frames (default: 1) overtake it",
     [](Rule& rule, const Term& term) {
       rule.impairments.reorder = term.argument ? term.number(Impairments::kMaxReorder, 1) : 1;
     },
     [](const Rule& rule) {
       return when(rule.impairments.reorder != 0, fmt::format(":{}", rule.impairments.reorder));
     }},
    {"duplicate", "duplicate", "fault: follow the frame with a copy",
     [](Rule& rule, const Term& term) { rule.impairments.duplicate = term.present(); },
     [](const Rule& rule) { return when(rule.impairments.duplicate); }},
    {"corrupt", "corrupt", "fault: flip one bit, which a RoCE packet's ICRC then gives away",
     [](Rule& rule, const Term& term) { rule.impairments.corrupt = term.present(); },
     [](const Rule& rule) { return when(rule.impairments.corrupt); }},
    {"ecn", "ecn", "fault: mark the frame as having met congestion, if it uses ECN",
     [](Rule& rule, const Term& term) { rule.impairments.mark = term.present(); },
     [](const Rule& rule) { return when(rule.impairments.mark); }},
};

}  // namespace

void refuse(std::string_view subject, std::string_view expected, std::string_view found) {
  throw RuleError(EINVAL, fmt::format("{}: expected {}, not {:?}", subject, expected, found));
}

uint32_t Term::number(uint32_t limit, uint32_t lowest) const {
  const auto value = parse_number(argument.value_or(""));
  if (value >= lowest && value <= limit) return *value;
  refuse(name, fmt::format("a number from {0} to {1} ({1:#x})", lowest, limit),
         argument.value_or(""));
}

Range Term::range(uint32_t lowest, uint32_t limit) const {
  const Term ends(argument.value_or(""), '-');
  const auto first = parse_number(ends.name);
  const auto last = parse_number(ends.argument.value_or(ends.name));
  if (first >= lowest && last >= first && last <= limit) {
    return {static_cast<uint32_t>(*first), static_cast<uint32_t>(*last)};
  }
  refuse(name, fmt::format("a number from {} to {}, or a range such as 3-5", lowest, limit),
         argument.value_or(""));
}

bool Term::present() const {
  if (argument) refuse(name, "no value", *argument);
  return true;
}

std::span<const Keyword> all_settings() { return kSettings; }

std::span<const Keyword> all_actions() { return kActions; }

}  // namespace urnic::steering
