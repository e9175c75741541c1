#include "ctrl/files/sysfs_tree.h"

#include <fmt/format.h>
#include <rdma/ib_user_mad.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <sys/sysinfo.h>

#include <filesystem>

#include "abi/capacity.h"

namespace urnic::ctrl {
namespace {

using abi::FileKind;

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

/// Open MPI prefers UCX only where the driver's name starts with "mlx". Elsewhere its one-sided
/// operations go over libfabric's datagram provider, on which MPI_Win_lock can hang.
constexpr std::string_view kDriverName = "mlx_urnic";

std::string driver_folder() { return "/sys/devices/urnic/drivers/" + std::string(kDriverName); }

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

/// The first `count` CPUs, in the kernel's groups of 32 bits.
std::string cpu_mask(unsigned count) {
  const unsigned whole_groups = (count - 1) / 32;
  std::string mask = fmt::format("{:x}", (uint64_t{1} << (count - whole_groups * 32)) - 1);
  for (unsigned group = 0; group < whole_groups; ++group) mask += ",ffffffff";
  return mask;
}

std::string directory_above(const std::string& path) { return path.substr(0, path.rfind('/')); }

abi::LookUpFile::Reply file_reply(FileKind kind, const std::string& path,
                                  const std::string& text = {}) {
  abi::LookUpFile::Reply reply{kind};
  // No name is better than one that is cut short.
  if (path.size() < reply.path.size()) path.copy(reply.path.data(), path.size());
  reply.size = text.copy(reply.text.data(), reply.text.size());
  return reply;
}

}  // namespace

void SysfsTree::add(const std::string& path, Entry entry) {
  const std::string above = directory_above(path);
  if (!entries_.contains(above)) add(above, {});
  entries_[above].text += static_cast<char>(entry.kind) + path.substr(above.size() + 1) + '\n';
  entries_[path] = std::move(entry);
}

void SysfsTree::add_file(const std::string& path, Content content) {
  add(path, {.kind = FileKind::kFile, .content = std::move(content)});
}

/// As in the kernel, the link is relative and ends in its target's name.
void SysfsTree::add_link(const std::string& path, const std::string& target) {
  const std::filesystem::path whole(target);
  const std::filesystem::path way = whole.parent_path().lexically_relative(directory_above(path));
  add(path, {.kind = FileKind::kLink, .text = way / whole.filename()});
}

std::string SysfsTree::add_to_class(const std::string& class_name, const std::string& parent,
                                    const std::string& name) {
  const std::string folder = fmt::format("{}/{}/{}", parent, class_name, name);
  add_link(fmt::format("/sys/class/{}/{}", class_name, name), folder);
  add_link(folder + "/subsystem", "/sys/class/" + class_name);
  if (!parent.ends_with("/virtual")) add_link(folder + "/device", parent);
  return folder + '/';
}

void SysfsTree::add_node(const std::string& folder, const std::string& name, abi::NodeNumber node) {
  add("/dev/infiniband/" + name, {.kind = FileKind::kDevice, .node = node});
  add_file(folder + "dev", fixed(fmt::format("{}:{}", node.major_number, node.minor_number)));
  add_file(folder + "uevent",
           fixed(fmt::format("MAJOR={}\nMINOR={}\nDEVNAME=infiniband/{}\nDEVMODE=0666",
                             node.major_number, node.minor_number, name)));
}

void SysfsTree::build() {
  const std::string cm = add_to_class("misc", "/sys/devices/virtual", "rdma_cm");
  add_node(cm, "rdma_cm", abi::kCmNode);
  add_file(cm + "abi_version", fixed(std::to_string(RDMA_USER_CM_ABI_VERSION)));
  add_file("/sys/class/infiniband_mad/abi_version", fixed(std::to_string(IB_USER_MAD_ABI_VERSION)));
  add_file("/sys/class/infiniband_verbs/abi_version",
           fixed(std::to_string(IB_USER_VERBS_ABI_VERSION)));
  add(driver_folder(), {});
  for (uint32_t position = 0; position < adapters_.size(); ++position) {
    add_adapter(*adapters_[position], position);
  }
}

void SysfsTree::add_adapter(Adapter& adapter, uint32_t position) {
  // Not under /sys/devices/virtual, whose devices hwloc leaves out.
  const std::string parent = fmt::format("/sys/devices/urnic/urnic.{}", position);
  add_file(parent + "/uevent", fixed("DRIVER=" + std::string(kDriverName)));
  add_link(parent + "/driver", driver_folder());
  // It is on no bus, so every CPU is as near as any other.
  const unsigned cpus = ::get_nprocs_conf();
  add_file(parent + "/numa_node", fixed("-1"));
  add_file(parent + "/local_cpus", fixed(cpu_mask(cpus)));
  add_file(parent + "/local_cpulist", fixed(cpus == 1 ? "0" : fmt::format("0-{}", cpus - 1)));
  add_interface(adapter, fmt::format("{}/net/{}/", parent, adapter.netdev()));
  add_device(adapter, add_to_class("infiniband", parent, adapter.verbs_name()));

  const std::string uverbs_name = fmt::format("uverbs{}", abi::uverbs_number(position));
  const std::string uverbs = add_to_class("infiniband_verbs", parent, uverbs_name);
  add_node(uverbs, uverbs_name, abi::uverbs_node(position));
  add_file(uverbs + "ibdev", fixed(adapter.verbs_name()));
  add_file(uverbs + "abi_version", fixed("1"));

  const std::string umad_name = fmt::format("umad{}", abi::umad_number(position));
  const std::string umad = add_to_class("infiniband_mad", parent, umad_name);
  add_node(umad, umad_name, abi::umad_node(position));
  add_file(umad + "ibdev", fixed(adapter.verbs_name()));
  add_file(umad + "port", fixed("1"));
}

/// What scripts read to match an interface with a port.
void SysfsTree::add_interface(Adapter& adapter, const std::string& folder) {
  add_file(folder + "address", fixed(adapter.device().settings().mac.to_string()));
  add_file(folder + "dev_id", fixed("0x0"));
  add_file(folder + "dev_port", fixed("0"));
  add_file(folder + "operstate",
           [&adapter] { return std::string(adapter.device().is_up() ? "up" : "down"); });
}

void SysfsTree::add_device(Adapter& adapter, const std::string& folder) {
  const std::string guid = in_groups_of_four(adapter.device().settings().mac.eui64());
  add_file(folder + "uevent", fixed("NAME=" + adapter.verbs_name()));
  add_file(folder + "node_type", fixed("1: CA"));
  add_file(folder + "node_guid", fixed(guid));
  add_file(folder + "sys_image_guid", fixed(guid));
  add_file(folder + "node_desc", fixed(adapter.name()));
  add_file(folder + "fw_ver", fixed(URNIC_VERSION));
  add_file(folder + "hw_rev", fixed("0"));
  add_file(folder + "hca_type", fixed("urnic"));
  add_file(folder + "board_id", fixed("urnic"));
  add_port(adapter, folder + "ports/1/");
}

void SysfsTree::add_port(Adapter& adapter, const std::string& folder) {
  dataplane::Device& device = adapter.device();
  const auto by_link = [&device](const char* up, const char* down) {
    return [&device, up, down] { return std::string(device.is_up() ? up : down); };
  };
  add_file(folder + "state", by_link("4: ACTIVE", "1: DOWN"));
  add_file(folder + "phys_state", by_link("5: LinkUp", "3: Disabled"));
  add_file(folder + "link_layer", fixed("Ethernet"));
  add_file(folder + "rate", fixed(adapter.link_speed().text));
  add_file(folder + "lid", fixed("0x0"));
  add_file(folder + "lid_mask_count", fixed("0"));
  add_file(folder + "sm_sl", fixed("0"));
  // Tools take a zero here to mean that there is no administrator to ask.
  add_file(folder + "sm_lid", fixed(device.settings().administrator ? "0x1" : "0x0"));
  add_file(folder + "cap_mask", [&adapter] {
    return fmt::format("{:#010x}", adapter.describe_port().attributes.port_cap_flags);
  });
  add_file(folder + "pkeys/0", fixed("0xffff"));
  add_gid_table(adapter, folder);
  for (size_t i = 0; i < kPortCounters.size(); ++i) {
    add_file(fmt::format("{}counters/{}", folder, kPortCounters[i]),
             [&adapter, i] { return std::to_string(adapter.qp1().performance().values()[i]); });
  }
  for (size_t i = 0; i < transport::kCounterNames.size(); ++i) {
    add_file(fmt::format("{}hw_counters/{}", folder, transport::kCounterNames[i]),
             [&device, i] { return std::to_string(device.counters().values[i]); });
  }
}

/// As in the kernel, an empty slot reads as zeros, and its attributes cannot be read.
void SysfsTree::add_gid_table(Adapter& adapter, const std::string& folder) {
  dataplane::Device& device = adapter.device();
  for (size_t slot = 0; slot < abi::kGidTableSize; ++slot) {
    const auto gid = [&device, slot] {
      const auto& gids = device.port().gids;
      return slot < gids.size() ? gids[slot] : wire::IpAddress{};
    };
    const auto attribute = [gid](std::string value) {
      return [gid, value = std::move(value)] {
        return gid() == wire::IpAddress{} ? std::nullopt : std::optional(value);
      };
    };
    add_file(fmt::format("{}gids/{}", folder, slot),
             [gid] { return in_groups_of_four(gid().bytes); });
    add_file(fmt::format("{}gid_attrs/types/{}", folder, slot), attribute("RoCE v2"));
    add_file(fmt::format("{}gid_attrs/ndevs/{}", folder, slot), attribute(adapter.netdev()));
  }
}

abi::LookUpFile::Reply SysfsTree::describe(const std::string& path, bool reads) {
  const Entry& entry = entries_.at(path);
  if (entry.kind == FileKind::kFile && reads) {
    const std::optional<std::string> text = control_.call(entry.content);
    return text ? file_reply(FileKind::kFile, path, *text + '\n')
                : file_reply(FileKind::kUnreadable, path);
  }
  abi::LookUpFile::Reply reply = file_reply(entry.kind, path.empty() ? "/" : path, entry.text);
  reply.node = entry.node;
  return reply;
}

abi::LookUpFile::Reply SysfsTree::look_up(const abi::LookUpFile& command) {
  std::call_once(built_, [this] { build(); });
  const bool follows_last = (command.options & abi::LookUpFile::kFollowLink) != 0;
  std::string reached;
  // No link leads through another, so this ends.
  for (std::string rest(abi::text_in(command.path)); !rest.empty();) {
    if (entries_.at(reached).kind != FileKind::kDirectory) {
      return file_reply(FileKind::kUnderFile, reached);
    }
    rest.erase(0, rest.find_first_not_of('/'));
    const std::string name = rest.substr(0, rest.find('/'));
    rest.erase(0, name.size());
    if (name == "..") reached = directory_above(reached);
    if (name.empty() || name == "." || name == "..") continue;

    const std::string next = fmt::format("{}/{}", reached, name);
    const auto found = entries_.find(next);
    if (found == entries_.end()) return file_reply(FileKind::kMissing, next + rest);
    if (found->second.kind == FileKind::kLink && (follows_last || !rest.empty())) {
      rest.insert(0, found->second.text);
    } else {
      reached = next;
    }
  }
  return describe(reached, (command.options & abi::LookUpFile::kRead) != 0);
}

}  // namespace urnic::ctrl
