// Values as people type them in a shell: TOML's, but a string needs no quotes, and a list needs no
// brackets. The key decides how a value is taken apart, so a scalar never becomes anything else.
//
// Errors are abi::Error, and start with the `origin`.
#pragma once

#include <string_view>

#include "config/syntax/node.h"

namespace urnic::config {

[[noreturn]] void fail_at(const Origin& origin, std::string_view problem);

std::string_view trimmed(std::string_view text);

/// `text` as it is, quotes and all. It can be read as a number too, if it looks like one.
Node literal_scalar(std::string_view text, const Origin& origin);
/// The same, unless `text` is a TOML string.
Node shell_scalar(std::string_view text, const Origin& origin);

/// The items of `a, b` or `[a, b]`.
std::vector<std::string_view> split_list(std::string_view text, const Origin& origin);
/// The names and values of `{a = 1, b = 2}`.
std::vector<std::pair<std::string_view, std::string_view>> split_table(std::string_view text,
                                                                       const Origin& origin);

/// A scalar, or a table of scalars in braces.
Node shell_item(std::string_view text, const Origin& origin);

}  // namespace urnic::config
