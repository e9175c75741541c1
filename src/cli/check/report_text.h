// A report as people read it. No text here starts with "urnic: " or ends with a newline.
#pragma once

#include <string>
#include <string_view>

#include "cli/check/results.h"

namespace urnic::cli {

/// `text` with escapes for control characters and for bytes that are not UTF-8.
std::string shown_safely(std::string_view text);

/// Such as "server (pid 12 on host1)".
std::string describe_process(const ProcessName& process);
/// Such as "post pair.h:43", or "post (server+0x11d4)" without debug information.
std::string describe_frame(const Frame& frame);

std::string format_report(const CheckReport& report);

}  // namespace urnic::cli
