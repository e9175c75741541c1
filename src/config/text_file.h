// Reads the files that people write: configurations and rule files.
#pragma once

#include <string>
#include <string_view>

namespace urnic::config {

/// Pipes work too. Throws abi::Error, which calls the file "the `kind` `path`", if it cannot be
/// read, is longer than `max_bytes`, or is UTF-16 or binary.
std::string read_text_file(const std::string& path, std::string_view kind, size_t max_bytes);

}  // namespace urnic::config
