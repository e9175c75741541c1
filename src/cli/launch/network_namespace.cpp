#include "cli/launch/network_namespace.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>

#include "cli/launch/environment.h"

namespace urnic::cli {
namespace {

std::string find_ip() {
  // An ordinary user's PATH often lacks the folders for administrators.
  const char* path = std::getenv("PATH");
  std::istringstream folders(fmt::format("{}:/usr/sbin:/sbin", path != nullptr ? path : ""));
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string program = folder + "/ip";
    std::error_code ignored;
    if (!folder.empty() && std::filesystem::is_regular_file(program, ignored) &&
        ::access(program.c_str(), X_OK) == 0) {
      return program;
    }
  }
  throw abi::Error(ENOENT,
                   "--netns needs the `ip` program, which is not in PATH, /usr/sbin or /sbin; "
                   "install iproute2");
}

[[noreturn]] void fail_to_unshare(std::string_view step) {
  const int code = errno;
  throw abi::Error(
      code, fmt::format("--netns cannot {}: {}; allow user namespaces (see the sysctl "
                        "user.max_user_namespaces and any container or AppArmor policy), or leave "
                        "--netns out",
                        step, std::generic_category().message(code)));
}

void write_setting(const char* path, const std::string& text) {
  const abi::Fd file(::open(path, O_WRONLY | O_CLOEXEC));
  if (!file || ::write(file.get(), text.data(), text.size()) < 0) {
    fail_to_unshare(fmt::format("write {}", path));
  }
}

void unshare_as_root() {
  const uid_t user = ::geteuid();
  const gid_t group = ::getegid();
  if (::unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) {
    fail_to_unshare("make a user and network namespace");
  }
  // The kernel maps a group for an ordinary user only once setgroups is given up.
  write_setting("/proc/self/setgroups", "deny");
  write_setting("/proc/self/gid_map", fmt::format("0 {} 1", group));
  write_setting("/proc/self/uid_map", fmt::format("0 {} 1", user));
}

bool kernel_has_ipv6() {
  int disabled = 1;
  return std::ifstream("/proc/sys/net/ipv6/conf/default/disable_ipv6") >> disabled && disabled == 0;
}

abi::Fd memory_file(std::string_view text) {
  abi::Fd file(abi::checked(::memfd_create("ip", MFD_CLOEXEC), "cannot make a file for `ip`"));
  abi::checked(::pwrite(file.get(), text.data(), text.size(), 0), "cannot write a file for `ip`");
  return file;
}

/// Runs `script`, one command on each line. Returns the complaint if one of them fails.
std::optional<std::string> run_ip(const std::string& ip, const std::string& script,
                                  const SignalQueue& signals) {
  const abi::Fd input = memory_file(script);
  const abi::Fd output = memory_file("");
  Child child({ip, "-batch", "-"}, signals, [&] {
    unload_shim();
    ::dup2(input.get(), STDIN_FILENO);
    ::dup2(output.get(), STDOUT_FILENO);
    ::dup2(output.get(), STDERR_FILENO);
  });
  const int status = child.wait();
  if (status == 0) return std::nullopt;

  std::array<char, 256> text{};
  const ssize_t length = ::pread(output.get(), text.data(), text.size(), 0);
  const std::string_view said(text.data(), std::max<ssize_t>(length, 0));
  return fmt::format("{} {}, saying {:?}", ip, describe_end(status),
                     said.substr(0, said.find('\n')));
}

/// The kernel's own link-local address would be unusable until duplicate detection ended.
std::string bring_up(const std::string& interface, bool has_ipv6) {
  return (has_ipv6 ? fmt::format("link set dev {} addrgenmode none\n", interface) : "") +
         fmt::format("link set dev {} up\n", interface);
}

std::string interface_script(const Node& node, bool has_dummy, bool has_ipv6) {
  std::string script = fmt::format("link add name {} address {} mtu {} type ", node.name,
                                   node.mac.to_string(), node.mtu);
  if (has_dummy) {
    script += "dummy\n";
  } else {
    // A veth has a carrier only while its peer is up.
    const std::string peer = node.name + "-peer";
    script += fmt::format("veth peer name {} mtu {}\n{}", peer, node.mtu, bring_up(peer, has_ipv6));
  }
  script += bring_up(node.name, has_ipv6);
  script += fmt::format("address add {}/24 dev {}\n", node.ipv4, node.name);
  if (!has_ipv6) return script;
  for (const std::string& address :
       {node.ipv6, wire::IpAddress::link_local(node.mac).to_string()}) {
    script += fmt::format("address add {}/64 dev {} nodad\n", address, node.name);
  }
  return script;
}

}  // namespace

void enter_private_network(const std::vector<Node>& nodes, const SignalQueue& signals) {
  const std::string ip = find_ip();
  unshare_as_root();

  const bool has_ipv6 = kernel_has_ipv6();
  const auto make_interfaces = [&](bool has_dummy) {
    std::string script = "link set dev lo up\n";
    for (const Node& node : nodes) script += interface_script(node, has_dummy, has_ipv6);
    return run_ip(ip, script, signals);
  };
  // Without the dummy driver, the first attempt stops before it has made anything.
  const auto dummy_failure = make_interfaces(true);
  if (!dummy_failure) return;
  if (const auto veth_failure = make_interfaces(false)) {
    throw abi::Error(ENODEV, fmt::format("--netns can make neither dummy interfaces ({}) nor veth "
                                         "pairs ({}); load the dummy or veth kernel module",
                                         *dummy_failure, *veth_failure));
  }
}

}  // namespace urnic::cli
