// Merges the processes' findings into reports, and prints each new one that is not suppressed.
#pragma once

#include <map>
#include <tuple>

#include "cli/check/results.h"

namespace urnic::cli {

class CheckReporter {
 public:
  /// A suppressed report has no stacks unless it `keeps_all_stacks`, which saves reading symbols.
  CheckReporter(const Suppressions& suppressions, bool keeps_all_stacks, CheckResults& results)
      : suppressions_(suppressions), keeps_all_stacks_(keeps_all_stacks), results_(results) {}

  /// As in SightingSink.
  void add(const Sighting& sighting, uint64_t count);
  void add_gap(const std::string& reason);

 private:
  using StackIdentity = std::vector<std::pair<uint32_t, uint64_t>>;  ///< modules and addresses
  using Identity = std::tuple<abi::FindingKind, std::string, std::vector<StackIdentity>>;

  static Identity identify(const Sighting& sighting);
  [[nodiscard]] CheckReport describe(const Sighting& sighting) const;

  const Suppressions& suppressions_;
  bool keeps_all_stacks_;
  CheckResults& results_;
  std::map<Identity, size_t> report_numbers_;
};

}  // namespace urnic::cli
