// The report on a modelled fabric, as a page and as JSON. The daemon does the analysis.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/output/output_file.h"

namespace urnic::cli {

class FabricReport {
 public:
  /// Opens the files that files_of() lists, or throws. Errors begin with `option`.
  explicit FabricReport(const std::string& file, const std::string& option = "--report");

  /// X.html stands for itself and X.json, and X.json for itself alone. Throws for any other name.
  static std::vector<std::string> files_of(const std::string& file,
                                           const std::string& option = "--report");

  /// Asks the daemon, and writes each file whole or not at all.
  void write(const std::string& socket, const std::string& title) const;

 private:
  std::optional<ResultFile> page_;
  std::optional<ResultFile> data_;
};

/// One sentence if fabric time was slowed by more than a fifth. Throws if there is no fabric.
std::optional<std::string> describe_slowdown(const std::string& socket);

}  // namespace urnic::cli
