// `urnic cdi`: tells container engines how to give a container a daemon's devices, in a spec of the
// Container Device Interface.
#pragma once

#include <string>

namespace urnic::cli {

struct CdiOptions {
  std::string spec_dir = "/etc/cdi";
  std::string name = "all";  ///< the CDI device is urnic/rdma=NAME
};

/// Writes the spec for the daemon at `socket`, and prints the CDI device's full name.
void write_cdi_spec(const std::string& socket, const CdiOptions& options);

}  // namespace urnic::cli
