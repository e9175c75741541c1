// Writing a file so that no reader finds it half written.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string_view>

namespace urnic::cli {

/// Puts a file with this text and mode in the place of `path`. On failure it leaves that as it was,
/// sets errno and returns false.
[[nodiscard]] bool replace_file(const std::filesystem::path& path, std::string_view text,
                                mode_t mode);

}  // namespace urnic::cli
