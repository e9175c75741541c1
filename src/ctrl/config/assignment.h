// Puts KEY=VALUE and KEY+=VALUE into the tree of a configuration, as if its file had said so. Only
// the key and the syntax are checked here; the values are checked when the tree is read.
#pragma once

#include "ctrl/config/config.h"
#include "ctrl/config/key.h"

namespace urnic::ctrl {

/// Errors call the value by the source of the `tree`.
void assign_default(const Keys& keys, Node& tree, std::string_view assignment);

void assign_overrides(const Keys& keys, Node& tree, const Overrides& overrides);

}  // namespace urnic::ctrl
