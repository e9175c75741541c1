#include "cli/check/report_text.h"

#include <fmt/format.h>

#include <filesystem>

namespace urnic::cli {
namespace {

/// A file in or below the working directory is named from there.
std::string shown_path(std::string_view path) {
  std::error_code unknown;
  const std::string here = std::filesystem::current_path(unknown).string() + '/';
  if (!unknown && path.starts_with(here)) path.remove_prefix(here.size());
  return shown_safely(path);
}

std::string describe_circumstances(const FindingDetails& details) {
  std::string text = describe_process(details.process);
  if (!details.device.empty()) text += ", " + shown_safely(details.device);
  if (details.qp_number != 0) text += fmt::format(", QP {:#x}", details.qp_number);
  if (details.wr_id) text += fmt::format(", wr_id {:#x}", *details.wr_id);
  if (details.length != 0) {
    text += fmt::format(", {} byte{} at {:#x}", details.length, details.length == 1 ? "" : "s",
                        details.address);
  }
  return text;
}

}  // namespace

std::string shown_safely(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string describe_process(const ProcessName& process) {
  return fmt::format(
      "{} (pid {}{}{})",
      process.program.empty() ? "a process" : shown_safely(base_name(process.program)), process.pid,
      process.host.empty() ? "" : " on ", shown_safely(process.host));
}

std::string describe_frame(const Frame& frame) {
  const std::string function = frame.function.empty() ? "" : shown_safely(frame.function) + ' ';
  if (!frame.file.empty()) {
    return function + shown_path(frame.file) +
           (frame.line > 0 ? fmt::format(":{}", frame.line) : "");
  }
  if (frame.module.empty()) return fmt::format("({:#x})", frame.offset);
  return fmt::format("{}({}+{:#x})", function, shown_path(frame.module), frame.offset);
}

std::string format_report(const CheckReport& report) {
  const FindingDetails& details = report.details;
  std::string text = fmt::format("ERROR: {}: {}\n  in {}", details.kind_name(),
                                 shown_safely(details.text), describe_circumstances(details));
  for (const auto& [title, frames] : report.stacks) {
    text +=
        fmt::format("\n  {} at{}", shown_safely(title), frames.empty() ? " an unknown place" : ":");
    for (size_t number = 0; number < frames.size(); ++number) {
      text += fmt::format("\n    #{} {}", number, describe_frame(frames[number]));
    }
  }
  return text;
}

}  // namespace urnic::cli
