// Where urnicd's log goes.
#pragma once

#include <string>

namespace urnic {

/// Logs to `fd`, or in colour to standard error if that is negative.
void start_logging(const std::string& level, int fd);
/// Throws if a line could not be written to the descriptor.
void check_log_is_whole();

}  // namespace urnic
