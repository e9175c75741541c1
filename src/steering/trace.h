// Explains what a flow table would do with a frame, without counting it.
#pragma once

#include <string>
#include <vector>

#include "steering/flow_table.h"

namespace urnic::steering {

enum class Path : uint8_t {
  kReceived,   ///< what FlowTable::steer looks at
  kUnclaimed,  ///< what FlowTable::steer_unclaimed looks at
  kSent,       ///< what FlowTable::steer_egress looks at
};

struct TraceStep {
  RuleId id;
  const Rule* rule;
  bool hit;
  std::string reason;  ///< why it missed
};

struct Trace {
  std::vector<TraceStep> steps;  ///< in lookup order, up to the last rule of a search that ended
  size_t misses_omitted = 0;
  bool claimed = false;
  bool dropped = false;
};

/// Takes time in proportion to the number of rules.
Trace trace(const FlowTable& table, const wire::Packet& packet, Path path = Path::kReceived);
/// The same for what FlowTable::list gave. Misses after the first `max_misses` are only counted.
Trace trace(std::span<const ListedRule> rules, const wire::Packet& packet, Path path,
            size_t max_misses);

}  // namespace urnic::steering
