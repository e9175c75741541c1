// What `urnic run` and `urnic exec` were asked to check.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/output/named_files.h"

namespace urnic::cli {

struct CheckOptions {
  bool enabled = false;
  bool timing = false;
  std::vector<std::string> suppressions;  ///< the user's files
  bool no_default_suppressions = false;
  std::optional<std::string> json;
  bool mark_send_buffers = false;

  void add_files_to(NamedFiles& files) const {
    for (const std::string& path : suppressions) files.add_input("--suppressions", path);
    files.add_output("--check-json", json);
  }
};

}  // namespace urnic::cli
