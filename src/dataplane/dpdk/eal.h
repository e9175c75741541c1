// DPDK's environment.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "abi/error.h"
#include "config/settings.h"

namespace urnic::dataplane {

/// DPDK can be started once in a process. It needs no privileges, and writes no file but for
/// telemetry. Its lcore 0 is the thread that starts it, and ours are numbered from 1.
class Eal {
 public:
  Eal(const config::Settings& settings, size_t memory_bytes);
  Eal(const Eal&) = delete;
  Eal& operator=(const Eal&) = delete;
  ~Eal();

 private:
  std::vector<std::string> arguments_;
};

/// An error that quotes DPDK's last complaint.
abi::Error dpdk_error(const std::string& what, int code);

/// A name that no other pool or ring has. For the thread that sets the data plane up.
std::string fresh_dpdk_name(const char* kind);

}  // namespace urnic::dataplane
