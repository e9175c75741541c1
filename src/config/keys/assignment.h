// Puts KEY=VALUE and KEY+=VALUE into the tree of a configuration, as if its file had said so. Only
// the key and the syntax are checked here; the values are checked when the tree is read.
#pragma once

#include "config/config.h"
#include "config/types/key.h"

namespace urnic::config {

/// Errors name the source of `tree` as the value's origin.
void assign_default(const Keys& keys, Node& tree, std::string_view assignment);

void assign_overrides(const Keys& keys, Node& tree, const Overrides& overrides);

}  // namespace urnic::config
