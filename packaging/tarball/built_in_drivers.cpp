// DPDK loads no driver from the machine when it is linked statically, so no package can add one.

#include "dataplane/dpdk/machine.h"

std::string_view urnic::dataplane::built_in_drivers() { return URNIC_BUILT_IN_DRIVERS; }
