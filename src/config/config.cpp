#include "config/config.h"

#include "config/keys/assignment.h"
#include "config/keys/device.h"
#include "config/keys/fabric_nics.h"
#include "config/text_file.h"

namespace urnic::config {
namespace {

constexpr size_t kMaxFileBytes = 1 << 20;

Config read_config(Node tree, const std::vector<std::string>& defaults, const Overrides& overrides,
                   const InterfaceLookup& lookup) {
  Draft draft{.lookup = lookup};
  draft.config.dataplane.fabric = overrides.fabric;
  const Keys keys = keys_of(draft);
  for (const std::string& assignment : defaults) assign_default(keys, tree, assignment);
  assign_overrides(keys, tree, overrides);

  const Value root(tree, "");
  // A file of another version would have other keys, so its version is the error to report.
  if (const auto version = root["version"]) find_key(keys, "version")->type.read(*version);
  read_members(keys, root);
  if (const auto devices = root["device"]) {
    for (const Value& table : devices->list("[[device]] tables", kMaxDevices)) {
      read_device(keys, table, draft);
    }
  }
  if (draft.config.dataplane.devices.empty()) {
    throw abi::Error(EINVAL,
                     *tree.origin.source + ": no device is defined; add a [[device]] table");
  }
  if (draft.config.dataplane.fabric) check_fabric(draft.config.dataplane, root);
  return std::move(draft.config);
}

}  // namespace

Config load_config(const std::string& path, const Overrides& overrides) {
  return parse_config(read_text_file(path, "configuration file", kMaxFileBytes), path,
                      read_host_interface, overrides);
}

Config parse_config(std::string_view text, const std::string& file_name,
                    const InterfaceLookup& lookup, const Overrides& overrides) {
  return read_config(parse_toml(text, file_name), {}, overrides, lookup);
}

Config config_for_interface(const std::string& name, const InterfaceLookup& lookup,
                            Overrides overrides) {
  overrides.add_option("--interface", "device.interface", name);
  return config_from_defaults("--interface", {"device={}"}, overrides, lookup);
}

Config config_from_defaults(const std::string& source, const std::vector<std::string>& defaults,
                            const Overrides& overrides, const InterfaceLookup& lookup) {
  const Node empty{.kind = Node::Kind::kTable, .origin = {std::make_shared<std::string>(source)}};
  return read_config(empty, defaults, overrides, lookup);
}

}  // namespace urnic::config
