#include "ctrl/config/config.h"

#include <grp.h>
#include <pwd.h>
#include <sched.h>

#include <charconv>
#include <filesystem>

#include "ctrl/config/device.h"
#include "ctrl/text_file.h"

namespace urnic::ctrl {
namespace {

using dataplane::DeviceSettings;

constexpr int64_t kFormatVersion = 1;
constexpr size_t kMaxFileBytes = 1 << 20;
constexpr int64_t kMaxId = INT32_MAX;
// In the order of their enumerations.
constexpr std::array<std::string_view, 3> kPollModes{"auto", "always", "never"};
constexpr std::array<std::string_view, 2> kDmaModes{"copy", "mapped"};
constexpr std::array<std::string_view, 3> kHugePageModes{"auto", "always", "never"};

std::string read_socket(const Value& value) {
  const std::string& path = value.text("a path");
  value.blame([&] { abi::socket_address(path); });
  return path;
}

const passwd* read_user(const Value& value) {
  const passwd* user = value.is_text() ? ::getpwnam(value.text("a user's name").c_str())
                                       : ::getpwuid(value.integer(0, kMaxId));
  if (user == nullptr) value.expected("a user that this machine has");
  return user;
}

gid_t read_group(const Value& value) {
  if (!value.is_text()) return value.integer(0, kMaxId);
  const group* found = ::getgrnam(value.text("a group's name").c_str());
  if (found == nullptr) value.expected("a group that this machine has");
  return found->gr_gid;
}

/// In quotes, because TOML would read 660 as decimal.
mode_t read_mode(const Value& value) {
  constexpr std::string_view kWhat = "an octal mode such as 0660";
  const std::string& text = value.text(kWhat);
  mode_t mode = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), mode, 8);
  if (parsed.ec != std::errc() || *parsed.ptr != '\0' || mode > 0777) value.expected(kWhat);
  return mode;
}

AccessSettings read_access(const Value& table) {
  table.check_table({"owner", "group", "mode", "operators", "user"});
  AccessSettings access;
  if (const auto user = table["user"]) {
    const passwd* entry = read_user(*user);
    access.run_as = {entry->pw_uid, entry->pw_gid};
    access.owner = entry->pw_uid;
  }
  if (const auto owner = table["owner"]) {
    access.owner = owner->is_text() ? read_user(*owner)->pw_uid : owner->integer(0, kMaxId);
  }
  if (const auto group = table["group"]) {
    access.group = read_group(*group);
    access.mode = 0660;
  }
  if (const auto mode = table["mode"]) access.mode = read_mode(*mode);
  if (const auto group = table["operators"]) access.operators = read_group(*group);
  return access;
}

/// To rdma_cm, the devices behind one socket are one host, where an address means one device.
void check_tenants_apart(const Value& table, const DeviceSettings& device, const Config& config) {
  for (const DeviceSettings& other : config.dataplane.devices) {
    if ((!device.overlay && !other.overlay) ||
        config.socket_of(device.name) != config.socket_of(other.name)) {
      continue;
    }
    for (const dataplane::Address& address : device.addresses) {
      if (!has_address(other.addresses, address.ip)) continue;
      table.fail(
          fmt::format("{} has {} too, and rdma_cm could not tell the two apart; give one of "
                      "them a `socket` of its own",
                      other.name, address.ip.to_string()));
    }
  }
}

OperatorRules read_flows(const Value& table, const std::filesystem::path& folder) {
  OperatorRules rules;
  if (const auto file = table["flow_file"]) {
    const std::string path = folder / file->text("a path");
    rules.add_file(file->blame([&] { return read_rule_file(path); }), path);
  }
  if (const auto list = table["flows"]) {
    for (const Value& item : list->list(R"(a list such as ["udp.dport=53 actions=drop"])",
                                        steering::FlowTable::kMaxRules)) {
      rules.add_rule(item.text("a rule"), item.place());
    }
  }
  rules.check();
  return rules;
}

void read_devices(const Value& value, const std::filesystem::path& folder,
                  const InterfaceLookup& lookup, Config& config) {
  std::vector<DeviceSettings>& devices = config.dataplane.devices;
  for (const Value& table : value.list("[[device]] tables", dataplane::kMaxDevices)) {
    DeviceSettings device = read_device(table, devices, lookup);
    if (const auto socket = table["socket"]) config.own_sockets[device.name] = read_socket(*socket);
    check_tenants_apart(table, device, config);
    config.flows[device.name] = read_flows(table, folder);
    devices.push_back(std::move(device));
  }
}

/// It names a directory, in the path of a socket.
std::string read_file_prefix(const Value& value) {
  constexpr std::string_view kWhat = "a name of up to 32 letters, digits, _ and -";
  const std::string& name = value.text(kWhat);
  const auto suits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  if (name.size() > 32 || !std::ranges::all_of(name, suits)) value.expected(kWhat);
  return name;
}

void read_dataplane(const Value& table, dataplane::Settings& settings) {
  table.check_table({"poll", "dma", "lcores", "cpu", "huge_pages", "telemetry"});
  if (const auto poll = table["poll"]) {
    settings.poll = static_cast<dataplane::PollMode>(poll->choice(kPollModes));
  }
  if (const auto dma = table["dma"]) {
    settings.dma = static_cast<dataplane::DmaMode>(dma->choice(kDmaModes));
  }
  if (const auto pages = table["huge_pages"]) {
    settings.huge_pages = static_cast<dataplane::HugePages>(pages->choice(kHugePageModes));
  }
  if (const auto name = table["telemetry"]) settings.telemetry = read_file_prefix(*name);
  if (const auto lcores = table["lcores"])
    settings.lcores = lcores->integer(1, dataplane::kMaxLcores);
  const auto cpu = table["cpu"];
  if (!cpu) return;
  for (const Value& item :
       cpu->is_list() ? cpu->list("", dataplane::kMaxLcores) : std::vector{*cpu}) {
    settings.cpus.push_back(item.integer(0, CPU_SETSIZE - 1));
  }
  if (settings.cpus.size() != settings.lcores) {
    cpu->fail(
        fmt::format("expected a CPU for each lcore, of which there are {}, found {}; change "
                    "`lcores` or this",
                    settings.lcores, settings.cpus.size()));
  }
}

toml::table parse_toml(std::string_view text, const std::string& file_name) {
  try {
    return toml::parse(text, std::string_view(file_name));
  } catch (const toml::parse_error& error) {
    fail_at(error.source(), fmt::format("not valid TOML: {}", error.description()));
  }
}

}  // namespace

Config load_config(const std::string& path) {
  return parse_config(read_text_file(path, "configuration file", kMaxFileBytes), path);
}

Config parse_config(std::string_view text, const std::string& file_name,
                    const InterfaceLookup& lookup) {
  const toml::table document = parse_toml(text, file_name);
  const Value root(document, "");
  // A file of another version would have other keys, so its version is the error to report.
  if (const auto version = root["version"]) {
    std::ignore = version->integer(kFormatVersion, kFormatVersion);
  }
  root.check_table(
      {"version", "socket", "log_level", "log_explanations", "access", "dataplane", "device"});

  Config config;
  if (const auto socket = root["socket"]) config.socket = read_socket(*socket);
  if (const auto table = root["access"]) config.access = read_access(*table);
  if (const auto level = root["log_level"])
    config.log_level = kLogLevels[level->choice(kLogLevels)];
  if (const auto which = root["log_explanations"]) {
    constexpr std::array<std::string_view, 2> kChoices{"all", "unseen"};
    config.logs_only_unseen = which->choice(kChoices) == 1;
  }
  if (const auto table = root["dataplane"]) read_dataplane(*table, config.dataplane);
  if (const auto list = root["device"]) {
    read_devices(*list, std::filesystem::path(file_name).parent_path(), lookup, config);
  }
  if (config.dataplane.devices.empty()) {
    throw abi::Error(EINVAL, file_name + ": no device is defined; add a [[device]] table");
  }
  return config;
}

Config config_for_interface(const std::string& name, const InterfaceLookup& lookup) {
  DeviceSettings device{.name = "urnic0", .interface = name, .follows_addresses = true};
  take_from_interface(device, lookup(name));
  return {.dataplane = {.devices = {device}}};
}

}  // namespace urnic::ctrl
