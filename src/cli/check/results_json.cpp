#include "cli/check/results_json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"

namespace urnic::cli {
namespace {

constexpr int kCheckJsonVersion = 1;
/// JavaScript's numbers are exact up to here. No real count or length comes near it.
constexpr uint64_t kLargestExactNumber = (uint64_t{1} << 53) - 1;

Json exact_number(uint64_t number) { return std::min(number, kLargestExactNumber); }
Json hex_string(uint64_t number) { return fmt::format("{:#x}", number); }
Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json frame_json(const Frame& frame) {
  return {{"function", text_or_null(frame.function)},
          {"file", text_or_null(frame.file)},
          {"line", frame.line > 0 ? Json(frame.line) : Json()},
          {"module", text_or_null(frame.module)},
          {"offset", hex_string(frame.offset)},
          {"inlined", frame.is_inlined}};
}

Json stacks_json(const CheckReport& report) {
  Json stacks = Json::array();
  for (const ReportedStack& stack : report.stacks) {
    Json frames = Json::array();
    for (const Frame& frame : stack.frames) frames.push_back(frame_json(frame));
    stacks.push_back({{"title", stack.title}, {"frames", std::move(frames)}});
  }
  return stacks;
}

Json suppression_json(const Suppression& rule) {
  return {{"rule", rule.rule}, {"file", rule.file}, {"line", rule.line}};
}

Json finding_json(const CheckReport& report) {
  const FindingDetails& details = report.details;
  Json finding{{"kind", details.kind_name()},
               {details.is_leak() ? "type" : "text", details.text},
               {"count", exact_number(report.count)},
               {"processes", report.process_count},
               {"program", text_or_null(details.process.program)},
               {"pid", details.process.pid},
               {"host", text_or_null(details.process.host)},
               {"device", text_or_null(details.device)},
               {"qp", details.qp_number != 0 ? Json(details.qp_number) : Json()},
               {"qp_type", text_or_null(std::string(details.qp_type))},
               {"wr_id", details.wr_id ? hex_string(*details.wr_id) : Json()},
               {"address", details.length != 0 ? hex_string(details.address) : Json()},
               {"length", exact_number(details.length)},
               {"stacks", stacks_json(report)}};
  if (report.suppression != nullptr) finding["suppression"] = suppression_json(*report.suppression);
  return finding;
}

}  // namespace

std::string results_as_json(const CheckResults& results, const Suppressions& suppressions,
                            int command_status) {
  Json file{
      {"version", kCheckJsonVersion},       {"passed", !results.has_failed()},
      {"command_status", command_status},   {"seed", results.seed ? Json(*results.seed) : Json()},
      {"processes", results.process_count}, {"incomplete", results.gaps}};
  for (const char* list : {"errors", "not_destroyed", "suppressed", "suppressions"}) {
    file[list] = Json::array();
  }
  for (const CheckReport& report : results.reports) {
    const char* list = report.details.is_leak() ? "not_destroyed" : "errors";
    file[report.suppression != nullptr ? "suppressed" : list].push_back(finding_json(report));
  }
  for (const Suppression& rule : suppressions.rules()) {
    Json use = suppression_json(rule);
    use["count"] = exact_number(results.occurrences_taken_by(rule));
    file["suppressions"].push_back(std::move(use));
  }
  return file.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

}  // namespace urnic::cli
