// Which devices a cluster has, at which addresses, and on which hosts.
#pragma once

#include <string>
#include <vector>

#include "config/config.h"
#include "fabric/topology.h"

namespace urnic::cli {

struct Host {
  std::string name;
  std::string socket;  ///< the name of its socket's file, in the run's directory
  std::vector<config::DeviceSettings> devices;
};

/// The hosts are host0, host1 and so on.
fabric::Topology numbered_hosts_on_one_switch(unsigned count);

/// The assignments that make a device for each NIC. A host's NICs must follow one another.
std::vector<std::string> cluster_defaults(const std::vector<fabric::Nic>& nics);

/// `config` has been made from the cluster_defaults() of these NICs.
std::vector<Host> group_into_hosts(const std::vector<fabric::Nic>& nics,
                                   const config::Config& config);

/// The address by which a command knows a device: its first IPv4 address, or else its first
/// address.
const wire::IpAddress& main_address(const config::DeviceSettings& device);
std::vector<std::string> main_addresses(const std::vector<config::DeviceSettings>& devices);

}  // namespace urnic::cli
