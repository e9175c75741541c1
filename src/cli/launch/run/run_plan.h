// The devices of one `urnic run`, and the configuration of its daemon.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "cli/launch/cluster/hosts.h"
#include "cli/launch/run/loopback_subnet.h"
#include "cli/launch/run/run.h"
#include "config/config.h"

namespace urnic::cli {

class RunPlan {
 public:
  /// Applies --set to the run's defaults, and throws abi::Error unless the result suits a run.
  /// Other runs cannot use the default addresses for as long as the plan lives.
  explicit RunPlan(const RunOptions& options);

  /// Each device has an address. With --netns or in a cluster, each also has a `netdev` to create.
  [[nodiscard]] const std::vector<config::DeviceSettings>& devices() const {
    return config_.dataplane.devices;
  }
  /// Empty unless the run makes a cluster.
  [[nodiscard]] const std::vector<Host>& hosts() const { return hosts_; }

  [[nodiscard]] std::vector<std::string> rule_files() const;

  /// Puts the fabric's file, the rule files and the hosts' sockets beside `path`. If the socket
  /// `admits_others`, its directory must keep out those who lack the key.
  void write_config(const std::filesystem::path& path, bool admits_others) const;

 private:
  std::optional<LoopbackSubnet> loopback_;  ///< a private network namespace needs none
  config::Config config_;
  std::vector<Host> hosts_;
};

}  // namespace urnic::cli
