// Translates the argument of ibv_create_flow, accepting and refusing what mlx5 does.
#pragma once

#include "steering/rule.h"
#include "wire/bytes.h"

namespace urnic::steering {

/// `attr_and_specs` is an ibv_flow_attr and its specs, untrusted and of any alignment. In an
/// ACTION_COUNT spec the `counters` pointer holds the object's handle. Throws RuleError.
Rule rule_from_verbs(wire::Bytes attr_and_specs, wire::Qpn qpn);

}  // namespace urnic::steering
