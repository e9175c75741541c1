// The CLI's own messages. They go to standard error, or to the file of `urnic run --log`.
#pragma once

#include <string>
#include <string_view>

#include "abi/fd.h"

namespace urnic::cli {

/// From now on, lines go to this file. Throws if it cannot be written.
void open_run_log(const std::string& path);
/// Empty without --log.
const abi::Fd& run_log_file();

/// A warning or a hint. It goes to standard error only if there is no log to take it.
void remark(std::string_view line);
/// A fact without which the command's output would mislead. It goes to standard error and the log.
void announce(std::string_view line);
/// A reason for the run's status. It goes to standard error, and to the log too.
void complain(std::string_view line);

}  // namespace urnic::cli
