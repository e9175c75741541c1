// Writing a file so that no reader finds it half written.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string_view>

namespace urnic::cli {

/// Replaces `path` with a file that has this text and mode. On failure it leaves `path` as it was,
/// sets errno and returns false.
[[nodiscard]] bool replace_file(const std::filesystem::path& path, std::string_view text,
                                mode_t mode);

}  // namespace urnic::cli
