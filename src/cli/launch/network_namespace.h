// `urnic run --netns`. Some programs look for their device's address on a kernel interface, and
// only a namespace of their own lets an ordinary user make one.
#pragma once

#include <string>
#include <vector>

#include "cli/launch/process.h"
#include "wire/address.h"

namespace urnic::cli {

/// One device of a run.
struct Node {
  std::string name;
  wire::MacAddress mac;
  unsigned mtu;
  std::string ipv4;  ///< in a /24
  std::string ipv6;  ///< in a /64
};

/// Moves this process, which must have one thread, into a new network namespace, where it is
/// root. That gets loopback and an interface like each node, and no route out.
void enter_private_network(const std::vector<Node>& nodes, const SignalQueue& signals);

}  // namespace urnic::cli
