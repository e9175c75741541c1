#include "cli/output/run_log.h"

#include <fmt/format.h>

#include <array>
#include <cstdio>
#include <ctime>

#include "cli/output/output_file.h"

namespace urnic::cli {
namespace {

constinit abi::Fd log_of_run;

/// Logs a line in the daemon's format. False if there is no log, or it cannot be written.
bool add_to_run_log(std::string_view level, std::string_view line) {
  if (!log_of_run) return false;
  timespec now{};
  std::timespec_get(&now, TIME_UTC);
  std::tm local{};
  std::array<char, 32> time{};
  std::strftime(time.data(), time.size(), "%F %T", ::localtime_r(&now.tv_sec, &local));
  return abi::write_text(log_of_run.get(), fmt::format("{}.{:03} urnic {}: {}\n", time.data(),
                                                       now.tv_nsec / 1'000'000, level, line));
}

void print_on_standard_error(std::string_view line) {
  std::fputs(fmt::format("urnic: {}\n", line).c_str(), stderr);
}

}  // namespace

void open_run_log(const std::string& path) { log_of_run = open_output("--log", path); }

const abi::Fd& run_log_file() { return log_of_run; }

void remark(std::string_view line) {
  if (!add_to_run_log("warning", line)) print_on_standard_error(line);
}

void announce(std::string_view line) {
  add_to_run_log("warning", line);
  print_on_standard_error(line);
}

void complain(std::string_view line) {
  add_to_run_log("error", line);
  print_on_standard_error(line);
}

}  // namespace urnic::cli
