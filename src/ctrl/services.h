// What every connection to the control socket shares.
#pragma once

#include "ctrl/adapter.h"

namespace urnic::ctrl {

class CmHost;
class ExportedGroups;
class SysfsTree;

struct Services {
  const Adapters& adapters;
  dataplane::ControlThread& control;
  dataplane::Lcores& lcores;
  CmHost& cm;
  SysfsTree& sysfs;
  ExportedGroups& groups;
  config::DmaMode dma;
};

}  // namespace urnic::ctrl
