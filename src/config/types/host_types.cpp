#include "config/types/host_types.h"

#include <grp.h>
#include <net/if.h>
#include <pwd.h>
#include <sched.h>

#include <charconv>

#include "abi/socket.h"

namespace urnic::config {
namespace {

constexpr int64_t kMaxId = INT32_MAX;
constexpr const char* kUserValues = "a user's name or number";
constexpr const char* kGroupValues = "a group's name or number";

const passwd& read_user(const Value& value) {
  const passwd* user = value.is_integer() ? ::getpwuid(value.integer(0, kMaxId))
                                          : ::getpwnam(value.text(kUserValues).c_str());
  if (user == nullptr) value.expected("a user that this machine has");
  return *user;
}

gid_t read_group(const Value& value) {
  if (value.is_integer()) return value.integer(0, kMaxId);
  const group* found = ::getgrnam(value.text(kGroupValues).c_str());
  if (found == nullptr) value.expected("a group that this machine has");
  return found->gr_gid;
}

}  // namespace

Type plain_name(std::string& variable, size_t max_length) {
  const auto suits = [max_length](const std::string& name) {
    const auto allowed = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '-';
    };
    return name.size() <= max_length && std::ranges::all_of(name, allowed);
  };
  return text(variable, fmt::format("a name of up to {} letters, digits, '_' and '-'", max_length),
              suits);
}

Type interface_name(std::string& variable) {
  // This is the kernel's own rule. It also makes the name safe to use for a folder.
  const auto suits = [](const std::string& name) {
    return name.size() < IFNAMSIZ && name != "." && name != ".." &&
           name.find_first_of("/: \t\n\v\f\r") == std::string::npos;
  };
  return text(variable, fmt::format("an interface name of up to {} characters", IFNAMSIZ - 1),
              suits);
}

Type socket_path(std::string& variable) {
  return text(variable, fmt::format("a path of up to {} bytes", sizeof(sockaddr_un::sun_path) - 1))
      .then([&](const Value& value) { value.blame([&] { abi::socket_address(variable); }); });
}

Type file_mode(mode_t& variable) {
  constexpr const char* kValues = "an octal mode such as 0660";
  // The mode is a string, because TOML would read 660 as decimal.
  const auto read = [&variable](const Value& value) {
    const std::string& digits = value.text(kValues);
    const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), variable, 8);
    if (parsed.ec != std::errc() || *parsed.ptr != '\0' || variable > 0777) value.expected(kValues);
  };
  const auto show = [&variable] { return fmt::format("\"{:04o}\"", variable); };
  return {.values = kValues, .read = read, .show = show};
}

Type user_id(std::optional<uid_t>& variable) {
  const auto read = [&variable](const Value& value) {
    variable = value.is_integer() ? value.integer(0, kMaxId) : read_user(value).pw_uid;
  };
  return {.values = kUserValues, .read = read, .show = [&] { return show_integer(variable); }};
}

Type group_id(std::optional<gid_t>& variable) {
  return {.values = kGroupValues,
          .read = [&](const Value& value) { variable = read_group(value); },
          .show = [&] { return show_integer(variable); }};
}

Type daemon_user(AccessSettings& access) {
  const auto read = [&access](const Value& value) {
    const passwd& user = read_user(value);
    access.run_as = {user.pw_uid, user.pw_gid};
    access.owner = user.pw_uid;
  };
  const auto show = [&access] {
    return access.run_as ? show_integer(access.run_as->uid) : std::nullopt;
  };
  return {.values = kUserValues, .read = read, .show = show};
}

Type cpu_list(Settings& settings) {
  const auto read = [&settings](const Value& value) {
    for (const Value& item : value.is_list() ? value.list("", kMaxLcores) : std::vector{value}) {
      settings.cpus.push_back(item.integer(0, CPU_SETSIZE - 1));
    }
    if (settings.cpus.size() != settings.lcores) {
      value.fail(
          fmt::format("expected a CPU for each lcore, of which there are {}, found {}; change "
                      "`lcores` or this",
                      settings.lcores, settings.cpus.size()));
    }
  };
  const auto show = [&settings] {
    return show_list(settings.cpus, [](unsigned cpu) { return std::to_string(cpu); });
  };
  return {Shape::kList, "a CPU's number, or a list with one for each lcore", read, show};
}

}  // namespace urnic::config
