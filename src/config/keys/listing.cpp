// What `urnicd --check` prints.
#include "config/keys/keys.h"

namespace urnic::config {
namespace {

/// A key that is not set becomes a comment, which gives its default.
std::string list_key(const Key& key) {
  if (const Shown value = key.type.show()) return fmt::format("{} = {}\n", key.last_part(), *value);
  std::string fallback(key.fallback == kRequired ? "none" : key.fallback);
  std::erase(fallback, '`');
  return fmt::format("# {}: {}\n", key.last_part(), fallback);
}

/// The table's own keys, and then the tables in it, but for the devices.
std::string list_table(const Keys& keys, std::string_view table) {
  std::string own;
  std::string inner;
  for (const Key& key : keys) {
    if (key.table() != table) continue;
    if (!key.has_members()) own += list_key(key);
    if (key.type.shape != Shape::kTable) continue;
    const bool is_set = std::ranges::any_of(
        keys, [&](const Key& member) { return member.table() == key.name && member.type.show(); });
    inner += fmt::format("\n{}[{}]\n{}", is_set ? "" : "# ", key.name, list_table(keys, key.name));
  }
  return own + inner;
}

/// Comments for the facts that no key holds: what the link gave the device, and what the kernel
/// shares.
std::string summarize_device(const DeviceSettings& device, size_t rules) {
  std::string summary =
      fmt::format("# {}: {} mac {} mtu {}\n", device.name, on_one_line(device.describe_link()),
                  device.mac == wire::MacAddress{} ? "the driver's" : device.mac.to_string(),
                  device.mtu == 0 ? "the driver's" : std::to_string(device.mtu));
  for (const Address& address : device.addresses) {
    summary += fmt::format("#     {}/{}{}\n", address.ip.to_string(), address.prefix_length,
                           address.shared_with_kernel ? " shared with the kernel" : "");
  }
  if (rules != 0) summary += fmt::format("#     {} flow rules\n", rules);
  return summary;
}

}  // namespace

std::string list_config(const Config& config) {
  Draft draft{.config = config};
  const Keys keys = keys_of(draft);
  std::string listing = list_table(keys, "");
  for (const DeviceSettings& device : config.dataplane.devices) {
    draft.device = device;
    draft.written = config.written.at(device.name);
    draft.overlay = device.overlay.value_or(Overlay{});
    listing += fmt::format("\n{}[[device]]\n{}",
                           summarize_device(device, config.flows.at(device.name).rules().size()),
                           list_table(keys, "device"));
  }
  return listing;
}

}  // namespace urnic::config
