// TOML's syntax, in both directions.
#pragma once

#include <string_view>

#include "config/syntax/node.h"

namespace urnic::config {

/// Throws abi::Error, which names the file and the line.
Node parse_toml(std::string_view text, const std::string& file_name);

/// Reads `text` if the whole of it is one TOML string, in its quotes, or one TOML number.
std::optional<Node> parse_toml_scalar(std::string_view text);

/// The position after the string whose opening quote is at `start`, or npos if it has no end.
size_t end_of_toml_string(std::string_view text, size_t start);

/// `text` with TOML's escapes for control characters, so that it stays on one line.
std::string on_one_line(std::string_view text);
/// `text` as a TOML string.
std::string toml_string(std::string_view text);

}  // namespace urnic::config
