#include "config/fabric/fabric_file.h"

#include "config/fabric/keys.h"
#include "config/fabric/quantities.h"
#include "config/fabric/wiring.h"
#include "config/text_file.h"

namespace urnic::config {
namespace {

std::string list_uplink(const fabric::Uplink& uplink) {
  return fmt::format(R"({{ to = {}, rate = "{}", delay = "{}" }})", toml_string(uplink.to),
                     rate_text(uplink.link.rate_gbps), delay_text(uplink.link.delay));
}

std::string list_switch(const fabric::SwitchSettings& settings) {
  FabricDraft draft{.current = {.settings = settings}};
  std::string listing = "\n[[switch]]\n";
  for (const Key& key : fabric_keys(draft)) {
    const Shown value = key.table() == "switch" ? key.type.show() : std::nullopt;
    if (value) listing += fmt::format("{} = {}\n", key.last_part(), *value);
  }
  // Each link has its own rate and delay here, wherever they first came from.
  if (!settings.hosts.empty()) {
    listing +=
        fmt::format("rate = \"{}\"\ndelay = \"{}\"\n", rate_text(settings.host_link.rate_gbps),
                    delay_text(settings.host_link.delay));
  }
  if (const Shown uplinks = show_list(settings.uplinks, list_uplink)) {
    listing += fmt::format("uplinks = {}\n", *uplinks);
  }
  return listing;
}

}  // namespace

fabric::Topology load_fabric(const std::string& path) {
  constexpr size_t kMaxBytes = 1 << 20;
  return parse_fabric(read_text_file(path, "fabric file", kMaxBytes), path);
}

fabric::Topology parse_fabric(std::string_view text, const std::string& file_name) {
  const Node tree = parse_toml(text, file_name);
  const Value root(tree, "");
  FabricDraft draft;
  const Keys keys = fabric_keys(draft);
  // A file of another version would have other keys, so its version is the error to report.
  if (const auto version = root["version"]) find_key(keys, "version")->type.read(*version);
  if (const auto devices = root["device"]) {
    devices->fail("this is a daemon's configuration; a fabric file has [[switch]] tables");
  }
  read_members(keys, root);

  std::vector<WrittenSwitch> switches;
  if (const auto tables = root["switch"]) {
    for (const Value& table : tables->list("[[switch]] tables", kMaxSwitches)) {
      draft.current = {};
      read_members(keys, table);
      check_buffer(draft.current.settings, table);
      switches.push_back(draft.current);
    }
  }
  if (switches.empty()) {
    throw abi::Error(EINVAL, file_name + ":1: no switch is defined; add a [[switch]] table");
  }
  return {wire_switches(switches, draft.link), draft.seed};
}

std::string list_fabric(const fabric::Topology& topology) {
  std::string listing = fmt::format("version = {}\nseed = {}\n", kFabricVersion, topology.seed);
  for (const fabric::SwitchSettings& settings : topology.switches) listing += list_switch(settings);
  return listing;
}

}  // namespace urnic::config
