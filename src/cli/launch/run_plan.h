// The devices of one `urnic run`, and the configuration of its daemon.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "cli/commands.h"
#include "cli/launch/loopback_subnet.h"
#include "cli/launch/network_namespace.h"

namespace urnic::cli {

class RunPlan {
 public:
  /// Keeps other runs from using the devices' addresses for as long as it lives.
  explicit RunPlan(const RunOptions& options);

  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }

  /// If the socket `admits_others`, its directory must keep out those who lack the key.
  void write_config(const std::filesystem::path& path, bool admits_others) const;

 private:
  RunOptions options_;
  std::optional<LoopbackSubnet> loopback_;  ///< a private network namespace needs none
  std::vector<Node> nodes_;
};

}  // namespace urnic::cli
