#include "ctrl/rdmacm/low_ports.h"

#include <fmt/format.h>
#include <linux/capability.h>

#include <fstream>
#include <sstream>

#include "abi/error.h"

namespace urnic::ctrl {
namespace {

/// Empty if the file cannot be read.
std::string proc_file(const std::string& process, const char* name) {
  std::ostringstream text;
  text << std::ifstream(fmt::format("/proc/{}/{}", process, name)).rdbuf();
  return text.str();
}

/// What follows a label in /proc/PID/status.
std::istringstream status_field(const std::string& status, const std::string& label) {
  const size_t start = status.find('\n' + label);
  return std::istringstream(start == std::string::npos ? ""
                                                       : status.substr(start + 1 + label.size()));
}

bool has_bind_capability(const ucred& process) {
  const std::string pid = std::to_string(process.pid);
  const std::string status = proc_file(pid, "status");
  if (status.empty()) return process.uid == 0;
  uid_t real_user = 0;
  uid_t effective_user = 0;
  uint64_t capabilities = 0;
  status_field(status, "Uid:") >> real_user >> effective_user;
  status_field(status, "CapEff:") >> std::hex >> capabilities;
  // The process may have run a set-user-id program since it connected. And anybody can have every
  // capability in a user namespace of their own, which has another map of users.
  return (capabilities >> CAP_NET_BIND_SERVICE & 1) != 0 && effective_user == process.uid &&
         proc_file(pid, "uid_map") == proc_file("self", "uid_map");
}

}  // namespace

void check_may_bind(const ucred& process, uint16_t port) {
  constexpr uint16_t kFirstUnprivilegedPort = 1024;
  if (port == 0 || port >= kFirstUnprivilegedPort || has_bind_capability(process)) return;
  throw abi::Error(
      EACCES,
      fmt::format("binding port {} needs CAP_NET_BIND_SERVICE; choose a port from 1024 up", port));
}

}  // namespace urnic::ctrl
