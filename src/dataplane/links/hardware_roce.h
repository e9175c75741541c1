// A NIC that has RoCE of its own switched on keeps UDP port 4791 for itself, so that software on
// its interface gets every frame but RoCE.
#pragma once

#include <string>

namespace urnic::dataplane {

/// Logs a warning, with the way out, for each such NIC that is the interface or lies under it, as
/// under a VLAN or a bond.
void warn_of_hardware_roce(const std::string& interface);

}  // namespace urnic::dataplane
