// What `urnic run` writes and checks once its command has ended.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/launch/run/run.h"
#include "cli/output/output_file.h"

namespace urnic::cli {

class RunReport {
 public:
  /// Opens the files of --stats and --log, or throws. Neither may be one of the `rule_files`.
  RunReport(const RunOptions& options, const std::vector<std::string>& rule_files);

  /// Returns the run's status, given the command's. The daemon must not have been stopped yet.
  [[nodiscard]] int finish(const std::string& socket, int status) const;

 private:
  const RunOptions& options_;
  std::optional<ResultFile> stats_;
};

}  // namespace urnic::cli
