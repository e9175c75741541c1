#include "cli/launch/namespaces/user_namespace.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/capability.h>
#include <pwd.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "abi/explanation.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/process/system_program.h"

namespace urnic::cli {
namespace {

/// What differs between the maps of users and of groups.
struct IdKind {
  const char* map_file;
  const char* subordinate_file;
  const char* mapping_program;
  id_t (*own_id)();
};

constexpr IdKind kUserIds{"uid_map", "/etc/subuid", "newuidmap", ::geteuid};
constexpr IdKind kGroupIds{"gid_map", "/etc/subgid", "newgidmap", ::getegid};

bool has_capability(int capability) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return ::syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[CAP_TO_INDEX(capability)].permitted & CAP_TO_MASK(capability)) != 0;
}

/// Throws abi::Error. The kernel takes a map only in one write.
void write_setting(const std::string& path, const std::string& text) {
  const abi::Fd file(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (!file || ::write(file.get(), text.data(), text.size()) < 0) {
    const int code = errno;
    throw abi::system_error("cannot write " + path, code);
  }
}

/// Gives the namespace of process `pid` every id that this process's namespace has.
void map_same_ids(const IdKind& kind, const std::string& pid) {
  std::ifstream own_map(fmt::format("/proc/self/{}", kind.map_file));
  std::string map;
  for (uint64_t first = 0, outside = 0, count = 0; own_map >> first >> outside >> count;) {
    map += fmt::format("{0} {0} {1}\n", first, count);
  }
  write_setting(fmt::format("/proc/{}/{}", pid, kind.map_file), map);
}

/// Makes this user root in the namespace of process `pid`, and its subordinate ids 1, 2, ... there.
void map_subordinate_ids(const IdKind& kind, const std::string& pid, const SignalQueue& signals) {
  const std::string uid = std::to_string(::geteuid());
  const passwd* account = ::getpwuid(::geteuid());
  const std::string name = account != nullptr ? account->pw_name : uid;
  std::ifstream ranges(kind.subordinate_file);
  for (std::string line; std::getline(ranges, line);) {
    std::istringstream fields(line);
    std::string owner, first, count;
    std::getline(std::getline(fields, owner, ':'), first, ':') >> count;
    if (owner != name && owner != uid) continue;

    const std::optional<std::string> program = find_system_program(kind.mapping_program);
    if (!program) {
      throw abi::Error(ENOENT, fmt::format("{} is missing; install uidmap", kind.mapping_program));
    }
    const Command command{*program, pid, "0",   std::to_string(kind.own_id()),
                          "1",      "1", first, count};
    if (const auto failure = run_system_program(command, signals)) {
      throw abi::Error(EPERM, *failure);
    }
    return;
  }
  throw abi::Error(ENOENT, fmt::format("{} lends no ids to {}; add a range there, or run as root",
                                       kind.subordinate_file, name));
}

/// Maps every id that it can. Returns why there are no others, or nothing if there are.
std::string map_other_ids(const std::string& pid, const SignalQueue& signals) {
  try {
    for (const IdKind& kind : {kUserIds, kGroupIds}) {
      if (::geteuid() == 0) {
        map_same_ids(kind, pid);
      } else {
        map_subordinate_ids(kind, pid, signals);
      }
    }
    return "";
  } catch (const abi::Error& error) {
    return error.what();
  }
}

/// Returns why root is the only user in the new namespace, or nothing if there are others.
std::string enter_user_namespace(const SignalQueue& signals) {
  const uid_t user = ::geteuid();
  const gid_t group = ::getegid();
  // This is the number by which /proc knows the process, even if that is of another PID namespace.
  const std::string pid = std::filesystem::read_symlink("/proc/self");

  // Only a process that stays outside can map more than one id.
  std::array<int, 2> ends{};
  abi::checked(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()),
               "cannot make a socket pair");
  const abi::Fd own_end(ends[0]);
  abi::Fd mapper_end(ends[1]);
  const Child mapper([&] {
    char start = 0;
    ::recv(mapper_end.get(), &start, sizeof(start), 0);
    const std::string reason = map_other_ids(pid, signals);
    ::send(mapper_end.get(), reason.data(), reason.size(), 0);
  });
  mapper_end = {};

  abi::checked(::unshare(CLONE_NEWUSER), "cannot make a user namespace");
  ::shutdown(own_end.get(), SHUT_WR);
  std::array<char, 512> reason{};
  TEMP_FAILURE_RETRY(::recv(own_end.get(), reason.data(), reason.size() - 1, 0));

  const auto is_empty = [](const char* path) { return std::ifstream(path).peek() == EOF; };
  if (is_empty("/proc/self/gid_map")) {
    // The kernel maps a group for an ordinary user only once setgroups is given up.
    write_setting("/proc/self/setgroups", "deny");
    write_setting("/proc/self/gid_map", fmt::format("0 {} 1", group));
  }
  if (is_empty("/proc/self/uid_map")) {
    write_setting("/proc/self/uid_map", fmt::format("0 {} 1", user));
  }
  return reason.data();
}

}  // namespace

void enter_network_namespace_as_root(std::string_view option, const SignalQueue& signals) {
  try {
    if (::geteuid() != 0 || !has_capability(CAP_SYS_ADMIN) || !has_capability(CAP_NET_ADMIN)) {
      const std::string reason = enter_user_namespace(signals);
      if (!reason.empty()) set_variable(abi::kOneUserVariable, reason);
    }
    // This is a call of its own, because AppArmor may grant a user namespace but no right in it.
    abi::checked(::unshare(CLONE_NEWNET), "cannot make a network namespace");
  } catch (const abi::Error& error) {
    throw abi::Error(
        error.code(),
        fmt::format("{0} {1}; allow namespaces (see the sysctls user.max_user_namespaces and "
                    "kernel.apparmor_restrict_unprivileged_userns, and any container's policy), "
                    "run as root "
                    "with CAP_SYS_ADMIN and CAP_NET_ADMIN, or leave {0} out",
                    option, error.what()));
  }
}

bool can_change_user() {
  return has_capability(CAP_SETUID) && std::getenv(abi::kOneUserVariable) == nullptr;
}

}  // namespace urnic::cli
