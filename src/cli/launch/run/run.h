// `urnic run`: a daemon that lives exactly as long as one command.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/check/check_options.h"
#include "cli/launch/process/command.h"

namespace urnic::cli {

struct RunOptions {
  unsigned nodes = 2;
  std::optional<unsigned> hosts;
  std::optional<std::string> fabric;
  std::optional<unsigned> lcores;
  std::optional<std::string> dma;
  std::vector<std::string> assignments;  ///< what follows each --set
  std::optional<std::string> flows;      ///< a rule file for every device
  std::optional<std::string> loss;       ///< as a rule's `chance`
  std::optional<uint32_t> seed;
  std::optional<std::string> capture;
  std::optional<std::string> stats;
  std::optional<std::string> report;
  std::optional<std::string> log;
  CheckOptions check;
  bool require_traffic = false;
  bool netns = false;
  bool no_explain = false;
  bool verbose = false;

  [[nodiscard]] bool makes_cluster() const { return hosts || fabric; }
  /// Without one, the devices are on the built-in switch.
  [[nodiscard]] bool has_fabric() const { return fabric || report; }
  /// The option for which the run needs namespaces, or null.
  [[nodiscard]] const char* namespace_option() const {
    if (fabric) return "--fabric";
    if (hosts) return "--hosts";
    return netns ? "--netns" : nullptr;
  }
};

/// Returns the command's status, as a shell would give it.
int run_with_private_daemon(const RunOptions& options, const Command& command);

}  // namespace urnic::cli
