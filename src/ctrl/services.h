// What every connection to the control socket shares.
#pragma once

#include "ctrl/adapter.h"
#include "dataplane/lcore/loop.h"

namespace urnic::ctrl {

class CmHost;
class ContextGroups;
class SysfsTree;

struct Services {
  const Adapters& adapters;
  dataplane::Loop& loop;
  CmHost& cm;
  SysfsTree& sysfs;
  ContextGroups& groups;
  config::DmaMode dma;
};

}  // namespace urnic::ctrl
