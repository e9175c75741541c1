// The launcher's side of --check. The checker itself is in the shim, and abi/findings.h says what
// it sends.
//
// The listener's thread takes each process's findings. A second thread merges them into reports,
// reads symbols and prints. Call listen(), fork the command, call start(), and at the end finish().
#pragma once

#include <optional>

#include "cli/check/job_queue.h"
#include "cli/check/listener.h"
#include "cli/check/reporter.h"
#include "cli/launch/run/private_directory.h"
#include "cli/output/output_file.h"

namespace urnic::cli {

class Check {
 public:
  /// Reads the suppressions and opens the JSON file, or throws abi::Error.
  Check(const CheckOptions& options, uint32_t seed);

  /// Makes the socket, and sets the variables that turn the checker on.
  void listen(const PrivateDirectory& directory);
  /// Starts the threads, so this process must not fork afterwards.
  void start();
  /// Prints the summary and writes the JSON. Returns 0, or the status that the run must have if it
  /// would otherwise succeed.
  [[nodiscard]] int finish(int command_status);

 private:
  const CheckOptions& options_;
  const Suppressions suppressions_;
  std::optional<ResultFile> json_;
  CheckResults results_;
  CheckReporter reporter_;
  JobQueue reporting_;
  std::optional<CheckListener> listener_;
};

}  // namespace urnic::cli
