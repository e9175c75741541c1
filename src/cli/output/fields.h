// Members of a JSON object as "key value" pairs on a line, as iproute2 prints them.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "cli/client/control_client.h"

namespace urnic::cli {

/// Identifiers are in hexadecimal, as the verbs tools print them.
std::string field_text(std::string_view key, const Json& value);

/// "key value" for each of `keys` that has a value.
std::string fields(const Json& object, std::initializer_list<const char*> keys);

}  // namespace urnic::cli
