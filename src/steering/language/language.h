// The rule language of the command line, rule files and the configuration:
//
//   priority=1 vxlan.vni=42 inner.udp.dport=53 actions=tag:7,qp:0x12
//
// Every valid rule prints in a form that parses back to the same rule, but for its owner.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "steering/rule.h"

namespace urnic::steering {

enum class ActionsAre : uint8_t { kNeeded, kOptional };

/// Throws a RuleError that names the term at fault and what was expected.
Rule parse_rule(std::string_view text, ActionsAre actions = ActionsAre::kNeeded);

struct RuleFile {
  std::vector<Rule> rules;
  std::vector<unsigned> lines;  ///< where each rule stands, counted from 1
};

/// Throws a RuleError if no flow table can hold that many rules.
void check_rule_count(size_t count);

/// Reads one rule from each line that has one. Errors start with "FILE:LINE: ". A file that cannot
/// fit in a flow table beside `other_rules` is refused before any of its rules is parsed.
RuleFile parse_rule_file(std::string_view text, std::string_view file_name, size_t other_rules = 0);

std::string to_string(const Rule& rule);

/// A description of every setting, field and action.
std::string language_help();

}  // namespace urnic::steering
