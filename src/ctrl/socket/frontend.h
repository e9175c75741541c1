// What one control socket leads to. Its programs see only its devices, which to rdma_cm are one
// host.
#pragma once

#include "config/config.h"
#include "ctrl/files/sysfs_tree.h"
#include "ctrl/rdmacm/cm_host.h"
#include "ctrl/socket/admissions.h"
#include "ctrl/socket/listener.h"
#include "ctrl/verbs/exported_groups.h"

namespace urnic::ctrl {

class Frontend {
 public:
  /// Starts taking connections on `socket`, which is at `path`.
  Frontend(const std::string& path, const SocketFile& socket, const config::Config& config,
           const Adapters& all, dataplane::ControlThread& control, dataplane::Lcores& lcores);
  Frontend(const Frontend&) = delete;
  Frontend& operator=(const Frontend&) = delete;
  ~Frontend();

 private:
  void serve(const abi::Fd& connection, const Client& client);
  void serve_passed(const abi::Fd& connection, const Client& standby);

  config::AccessSettings access_;
  config::DmaMode dma_;
  dataplane::ControlThread& control_;
  dataplane::Lcores& lcores_;
  Adapters adapters_;
  Adapters listed_;    ///< for the JSON protocol, which on the main socket has every device
  Adapters operated_;  ///< the same for an operator
  Admissions admissions_;
  SysfsTree sysfs_;
  ExportedGroups groups_{control_, lcores_};
  std::optional<CmHost> cm_;
  std::optional<Listener> listener_;
};

}  // namespace urnic::ctrl
