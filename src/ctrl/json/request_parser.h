// Turns one line of the JSON protocol into the body of a request. Time and memory grow in step with
// the line's length, whatever its shape.
#pragma once

#include <string_view>

#include "ctrl/json/request.h"

namespace urnic::ctrl {

inline constexpr int kJsonProtocolVersion = 1;

/// Throws abi::Error unless the line is an object of this protocol version, within the limits on
/// nesting and on the number of values.
RequestBody parse_request(std::string_view line);

}  // namespace urnic::ctrl
