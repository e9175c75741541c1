#include "cli/check/summary.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "cli/check/report_text.h"
#include "cli/output/run_log.h"

namespace urnic::cli {
namespace {

constexpr size_t kMaxLeakPlaces = 5;

std::string with_noun(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

bool is_in_header_or_sanitizer(const Frame& frame) {
  return frame.file.find("/include/infiniband/") != std::string::npos ||
         frame.file.find("/include/rdma/") != std::string::npos ||
         frame.file.find("/include/c++/") != std::string::npos ||
         frame.function.find("__sanitizer") != std::string::npos ||
         frame.function.starts_with("__interceptor_") || frame.function.starts_with("__asan") ||
         frame.function.starts_with("__tsan") || frame.file.find("sanitizer/") != std::string::npos;
}

/// The innermost frame that the program's author can change, and if possible one that has a line.
std::string place_of(const CheckReport& report) {
  if (report.stacks.empty()) return "an unknown place";
  auto frames =
      report.stacks.front().frames | std::views::filter(std::not_fn(is_in_header_or_sanitizer));
  if (frames.empty()) return "an unknown place";
  const auto with_line =
      std::ranges::find_if(frames, [](const Frame& frame) { return !frame.file.empty(); });
  return describe_frame(with_line != frames.end() ? *with_line : frames.front());
}

void summarise_errors(const CheckResults& results) {
  if (!results.has_failed()) return;
  std::string lines;
  size_t errors = results.gaps.size();
  for (const CheckReport& report : results.reports) {
    if (!report.is_error()) continue;
    ++errors;
    lines += fmt::format("\n  {} x {} in {}", report.count, report.details.kind_name(),
                         place_of(report));
  }
  for (const std::string& gap : results.gaps) lines += "\n  " + gap;
  complain(fmt::format("SUMMARY: {}; docs/reference/checker.md explains each kind{}",
                       with_noun(errors, "error"), lines));
}

void summarise_leaks(const CheckResults& results) {
  std::map<std::string, uint64_t> counts;
  uint64_t total = 0;
  for (const CheckReport& report : results.reports) {
    if (!report.details.is_leak() || report.suppression != nullptr) continue;
    const std::string place =
        fmt::format("{} made in {}", shown_safely(report.details.text), place_of(report));
    add_occurrences(counts[place], report.count);
    add_occurrences(total, report.count);
  }
  if (counts.empty()) return;
  std::vector<std::pair<std::string, uint64_t>> places(counts.begin(), counts.end());
  std::ranges::stable_sort(places, std::greater(), [](const auto& place) { return place.second; });
  std::string text = fmt::format("object-not-destroyed: {} never destroyed, which is not an error",
                                 with_noun(total, "object") + (total == 1 ? " was" : " were"));
  const size_t shown = std::min(places.size(), kMaxLeakPlaces);
  for (const auto& [place, count] : std::span(places).first(shown)) {
    text += fmt::format("\n  {} x {}", count, place);
  }
  if (shown < places.size()) {
    text += fmt::format("\n  and those of {}, which --check-json lists",
                        with_noun(places.size() - shown, "more place"));
  }
  announce(text);
}

void summarise_suppressions(const CheckResults& results, const Suppressions& suppressions) {
  std::vector<std::string> uses;
  for (const Suppression& rule : suppressions.rules()) {
    if (const uint64_t count = results.occurrences_taken_by(rule)) {
      uses.push_back(fmt::format("{} x {} ({}:{})", count, shown_safely(rule.rule),
                                 shown_safely(rule.file), rule.line));
    }
  }
  if (!uses.empty()) announce(fmt::format("--check suppressed {}", fmt::join(uses, ", ")));
}

}  // namespace

void print_check_summary(const CheckResults& results, const Suppressions& suppressions) {
  if (results.process_count == 0 && results.gaps.empty()) {
    announce("--check: no process opened one of urnic's devices, so nothing was checked");
  }
  summarise_leaks(results);
  summarise_suppressions(results, suppressions);
  summarise_errors(results);
}

}  // namespace urnic::cli
