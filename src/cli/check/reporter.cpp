#include "cli/check/reporter.h"

#include "cli/check/report_text.h"
#include "cli/output/run_log.h"

namespace urnic::cli {

CheckReporter::Identity CheckReporter::identify(const Sighting& sighting) {
  std::vector<StackIdentity> stacks;
  for (const CallStack& stack : sighting.identifying_stacks()) {
    StackIdentity& calls = stacks.emplace_back();
    for (const auto& [module, address] : stack.calls) {
      calls.emplace_back(module ? module->id() : 0, address);
    }
  }
  // One call can make objects of several types, or post to QPs of several types.
  const FindingDetails& details = sighting.details;
  return {details.kind, details.is_leak() ? details.text : std::string(details.qp_type),
          std::move(stacks)};
}

CheckReport CheckReporter::describe(const Sighting& sighting) const {
  CheckReport report{.details = sighting.details, .suppression = suppressions_.match(sighting)};
  if (report.suppression != nullptr && !keeps_all_stacks_) return report;
  for (const CallStack& stack : sighting.stacks) {
    report.stacks.push_back({stack.title, stack.frames()});
  }
  return report;
}

void CheckReporter::add(const Sighting& sighting, uint64_t count) {
  const auto [number, is_new] =
      report_numbers_.try_emplace(identify(sighting), results_.reports.size());
  if (is_new) results_.reports.push_back(describe(sighting));
  CheckReport& report = results_.reports[number->second];
  if (is_new && report.is_error()) complain(format_report(report));
  add_occurrences(report.count, count);
  if (count != 0) ++report.process_count;
}

void CheckReporter::add_gap(const std::string& reason) {
  results_.gaps.push_back(reason);
  complain("ERROR: --check: " + reason);
}

}  // namespace urnic::cli
