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

/// Reads one rule from each line that has one. Errors start with "FILE:LINE: ".
RuleFile parse_rule_file(std::string_view text, std::string_view file_name);

std::string to_string(const Rule& rule);

/// A description of every setting, field and action.
std::string language_help();

}  // namespace urnic::steering
