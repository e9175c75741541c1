// What `urnic run` writes and checks once its command has ended.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/launch/run/run.h"
#include "cli/output/output_file.h"
#include "cli/report/fabric_report.h"

namespace urnic::cli {

class RunReport {
 public:
  /// Opens the files of --stats, --report and --log, or throws. None may be one of the
  /// `rule_files`.
  RunReport(const RunOptions& options, const Command& command,
            const std::vector<std::string>& rule_files);

  /// Returns the run's status, given the command's. The daemon must not have been stopped yet.
  [[nodiscard]] int finish(const std::string& socket, int status) const;

 private:
  /// These throw abi::Error.
  void write_stats(const std::string& socket) const;
  void report_on_fabric(const std::string& socket) const;

  const RunOptions& options_;
  const Command& command_;
  std::optional<ResultFile> stats_;
  std::optional<FabricReport> fabric_report_;
};

}  // namespace urnic::cli
