#include "ctrl/files/sysfs_tree.h"

#include <fmt/format.h>

#include "abi/capacity.h"
#include "abi/device_numbers.h"

namespace urnic::ctrl {
namespace {

/// In the order of mad::PerformanceAgent::Index.
constexpr std::array<std::string_view, mad::PerformanceAgent::kCount> kPortCounters{
    "port_xmit_data",
    "port_rcv_data",
    "port_xmit_packets",
    "port_rcv_packets",
    "unicast_xmit_packets",
    "unicast_rcv_packets",
    "multicast_xmit_packets",
    "multicast_rcv_packets",
    "port_rcv_errors",
    "port_xmit_discards",
    "port_rcv_constraint_errors"};

auto fixed(std::string text) {
  return [text = std::move(text)] { return text; };
}

std::string in_groups_of_four(wire::Bytes bytes) {
  std::string text;
  for (size_t i = 0; i < bytes.size(); i += 2) {
    text += fmt::format("{}{:02x}{:02x}", i == 0 ? "" : ":", bytes[i], bytes[i + 1]);
  }
  return text;
}

const std::string& netdev_of(const dataplane::DeviceSettings& settings) {
  return settings.netdev.empty() ? settings.shared_interface() : settings.netdev;
}

abi::LookUpFile::Reply file_reply(abi::FileKind kind, const std::string& text = {}) {
  abi::LookUpFile::Reply reply{kind};
  reply.size = text.copy(reply.text.data(), reply.text.size());
  return reply;
}

}  // namespace

void SysfsTree::add_device(Adapter& adapter, size_t index) {
  const dataplane::DeviceSettings& settings = adapter.device().settings();
  const std::string folder = "/sys/class/infiniband/" + settings.name + "/";
  files_[folder + "node_type"] = fixed("1: CA");
  files_[folder + "node_guid"] = files_[folder + "sys_image_guid"] =
      fixed(in_groups_of_four(settings.mac.eui64()));
  files_[folder + "node_desc"] = fixed(settings.name);
  files_[folder + "fw_ver"] = fixed(URNIC_VERSION);
  files_[folder + "hw_rev"] = fixed("0");
  files_[folder + "hca_type"] = files_[folder + "board_id"] = fixed("urnic");
  // It is on no bus, so every CPU is as near as any other.
  files_[folder + "device/numa_node"] = fixed("-1");
  if (const std::string& netdev = netdev_of(settings); !netdev.empty()) {
    files_[folder + "device/net/" + netdev + "/address"] = fixed(settings.mac.to_string());
  }
  add_port(adapter, folder + "ports/1/");

  const std::string umad =
      fmt::format("/sys/class/infiniband_mad/umad{}/", abi::umad_number(index));
  files_[umad + "ibdev"] = fixed(settings.name);
  files_[umad + "port"] = fixed("1");
  files_[fmt::format("/dev/infiniband/umad{}", abi::umad_number(index))] = nullptr;
  // UCX passes over a device that has no such node.
  files_[fmt::format("/dev/infiniband/uverbs{}", abi::uverbs_number(index))] = nullptr;
}

void SysfsTree::add_port(Adapter& adapter, const std::string& folder) {
  dataplane::Device& device = adapter.device();
  const auto by_link = [&device](const char* up, const char* down) {
    return [&device, up, down] { return std::string(device.is_up() ? up : down); };
  };
  files_[folder + "state"] = by_link("4: ACTIVE", "1: DOWN");
  files_[folder + "phys_state"] = by_link("5: LinkUp", "3: Disabled");
  files_[folder + "link_layer"] = fixed("Ethernet");
  files_[folder + "rate"] = fixed("25 Gb/sec (1X EDR)");
  files_[folder + "lid"] = fixed("0x0");
  files_[folder + "lid_mask_count"] = files_[folder + "sm_sl"] = fixed("0");
  // Tools take a zero here to mean that there is no administrator to ask.
  files_[folder + "sm_lid"] = fixed(device.settings().administrator ? "0x1" : "0x0");
  files_[folder + "cap_mask"] = [&adapter] {
    return fmt::format("{:#010x}", adapter.describe_port().attributes.port_cap_flags);
  };
  files_[folder + "pkeys/0"] = fixed("0xffff");
  add_gid_table(adapter, folder);
  for (size_t i = 0; i < kPortCounters.size(); ++i) {
    files_[fmt::format("{}counters/{}", folder, kPortCounters[i])] = [&adapter, i] {
      return std::to_string(adapter.management().performance().values()[i]);
    };
  }
  for (size_t i = 0; i < transport::kCounterNames.size(); ++i) {
    files_[fmt::format("{}hw_counters/{}", folder, transport::kCounterNames[i])] = [&device, i] {
      return std::to_string(device.counters().values[i]);
    };
  }
}

/// As in the kernel, an empty slot reads as zeros, and its attributes cannot be read.
void SysfsTree::add_gid_table(Adapter& adapter, const std::string& folder) {
  dataplane::Device& device = adapter.device();
  for (size_t slot = 0; slot < abi::kGidTableSize; ++slot) {
    const auto gid = [&device, slot] {
      const auto& gids = device.engine().port().gids;
      return slot < gids.size() ? gids[slot] : wire::IpAddress{};
    };
    const auto attribute = [gid](std::string value) {
      return [gid, value = std::move(value)] {
        return gid() == wire::IpAddress{} || value.empty() ? std::nullopt : std::optional(value);
      };
    };
    files_[fmt::format("{}gids/{}", folder, slot)] = [gid] {
      return in_groups_of_four(gid().bytes);
    };
    files_[fmt::format("{}gid_attrs/types/{}", folder, slot)] = attribute("RoCE v2");
    files_[fmt::format("{}gid_attrs/ndevs/{}", folder, slot)] =
        attribute(netdev_of(device.settings()));
  }
}

std::string SysfsTree::names_in(const std::string& folder) const {
  std::string names;
  std::string_view last;
  for (auto file = files_.lower_bound(folder);
       file != files_.end() && file->first.starts_with(folder); ++file) {
    const std::string_view rest = std::string_view(file->first).substr(folder.size());
    const std::string_view name = rest.substr(0, rest.find('/'));
    if (std::exchange(last, name) != name) names.append(name).push_back('\n');
  }
  return names;
}

abi::LookUpFile::Reply SysfsTree::look_up(const std::string& path) {
  using abi::FileKind;
  std::call_once(built_, [this] {
    files_["/sys/class/infiniband_mad/abi_version"] = fixed("5");
    files_["/dev/infiniband/rdma_cm"] = nullptr;
    for (size_t index = 0; index < adapters_.size(); ++index) add_device(*adapters_[index], index);
  });
  const auto file = files_.find(path);
  if (file == files_.end()) {
    const std::string names = names_in(path + '/');
    return file_reply(names.empty() ? FileKind::kMissing : FileKind::kDirectory, names);
  }
  if (!file->second) return file_reply(FileKind::kDevice);
  const std::optional<std::string> line = loop_.call(file->second);
  return line ? file_reply(FileKind::kFile, *line + '\n') : file_reply(FileKind::kUnreadable);
}

}  // namespace urnic::ctrl
