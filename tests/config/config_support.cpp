#include "config_support.h"

#include <fmt/format.h>
#include <grp.h>
#include <pwd.h>

#include <fstream>
#include <sstream>

namespace urnic::config {
namespace {

Address shared(std::string_view ip, uint8_t prefix_length) {
  return {*wire::IpAddress::parse(ip), prefix_length, true};
}

/// Each is both a user and a group.
const std::map<std::string, unsigned, std::less<>> kAccounts{
    {"root", 0}, {"urnic", 900}, {"rdma", 901}, {"netadm", 902}};

}  // namespace

// The linker's --wrap puts these in place of the machine's accounts.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" passwd* __wrap_getpwuid(uid_t id) {
  static passwd user;
  user = {.pw_uid = id, .pw_gid = id};
  const auto has_id = [id](const auto& account) { return account.second == id; };
  return std::ranges::any_of(kAccounts, has_id) ? &user : nullptr;
}

extern "C" passwd* __wrap_getpwnam(const char* name) {
  return kAccounts.contains(name) ? __wrap_getpwuid(kAccounts.at(name)) : nullptr;
}

extern "C" group* __wrap_getgrnam(const char* name) {
  static group found;
  if (!kAccounts.contains(name)) return nullptr;
  found.gr_gid = kAccounts.at(name);
  return &found;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

HostInterface fake_interface(const std::string& name) {
  HostInterface host{.mac = {{2, 0, 0, 0, 0, 9}}, .mtu = 1500};
  host.addresses = {shared("192.0.2.9", 24), shared("fe80::ff:fe00:9", 64)};
  if (name == "jumbo") host.mtu = 65535;
  if (name == "tiny") host.mtu = 500;
  if (name == "missing") throw abi::Error(ENODEV, "interface 'missing' does not exist");
  for (int i = 1; name == "crowded" && i <= 31; ++i) {
    host.addresses.push_back(shared(fmt::format("198.51.100.{}", i), 24));
  }
  return host;
}

Config parse(std::string_view text, const std::vector<std::string>& assignments) {
  return parse_config(text, "a.toml", fake_interface, {.assignments = assignments});
}

Config parse_file(const std::filesystem::path& path) {
  return parse_config(contents_of(path), path, fake_interface);
}

std::string contents_of(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::string error_from(const std::function<void()>& action) {
  try {
    action();
  } catch (const abi::Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace urnic::config
