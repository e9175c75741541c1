// Keeps the devices that share a kernel interface in step with it: its link, MTU, addresses, routes
// and permanent neighbours.
#pragma once

#include <thread>

#include "dataplane/dataplane.h"

namespace urnic::ctrl {

class InterfaceWatcher {
 public:
  /// First gives each tap its device's addresses. Throws abi::Error.
  explicit InterfaceWatcher(dataplane::Dataplane& dataplane);
  InterfaceWatcher(const InterfaceWatcher&) = delete;
  InterfaceWatcher& operator=(const InterfaceWatcher&) = delete;
  ~InterfaceWatcher();

 private:
  void watch();
  bool take_news();
  void update(dataplane::Device& device);

  dataplane::ControlThread& control_;
  std::vector<dataplane::Device*> devices_;
  abi::Fd netlink_;
  abi::Fd stop_;
  std::jthread thread_;
};

}  // namespace urnic::ctrl
