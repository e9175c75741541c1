#include "ctrl/netlink/nldev.h"

#include <fmt/format.h>
#include <net/if.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_mad.h>
#include <rdma/rdma_netlink.h>
#include <rdma/rdma_user_cm.h>
#include <sys/sysmacros.h>

#include <fstream>

#include "abi/capacity.h"
#include "abi/device_numbers.h"
#include "ctrl/netlink/message.h"
#include "ctrl/netlink/resources.h"

namespace urnic::ctrl::netlink {
namespace {

/// The interface's index in the daemon's network namespace, or else in that of the process, as on
/// a host of a cluster. It is 0 if neither has the interface.
unsigned find_interface(const std::string& name, pid_t process) {
  if (const unsigned index = ::if_nametoindex(name.c_str())) return index;
  // This file lists every Ethernet interface that is up, and needs no right to that namespace.
  std::ifstream groups("/proc/" + std::to_string(process) + "/net/dev_mcast");
  unsigned index = 0;
  for (std::string listed, rest; std::getline(groups >> index >> listed, rest);) {
    if (listed == name) return index;
  }
  return 0;
}

using Answerer = abi::NetlinkRequest::Answerer;

/// A dump's messages must each fit the page that readers offer.
constexpr size_t kTableBytes = 3072;

[[noreturn]] void refuse_request(int error) { throw abi::Error(error, "a netlink request failed"); }

Attributes describe_node(abi::NodeNumber node, uint64_t abi_version, const std::string& name) {
  // For these numbers, the C library's encoding is also the kernel's.
  return Attributes()
      .u64(RDMA_NLDEV_ATTR_CHARDEV, makedev(node.major_number, node.minor_number))
      .u64(RDMA_NLDEV_ATTR_CHARDEV_ABI, abi_version)
      .text(RDMA_NLDEV_ATTR_CHARDEV_NAME, name);
}

class Nldev {
 public:
  Nldev(const abi::NetlinkRequest& command, const Client& client, const Services& services)
      : exchange_(command),
        services_(services),
        viewer_{client, command.pid == client.process.pid},
        kernel_has_rdma_(command.kernel_has_rdma != 0) {}

  Answerer answer() {
    try {
      const Answerer answerer = choose_answerer();
      if (answerer != Answerer::kKernel) serve();
      return answerer;
    } catch (const abi::Error& error) {
      exchange_.acknowledge(error.code());
      return Answerer::kDaemon;
    }
  }

  [[nodiscard]] wire::Bytes messages() const { return exchange_.answer(); }

 private:
  [[nodiscard]] unsigned operation() const {
    return RDMA_NL_GET_OP(exchange_.request().nlmsg_type);
  }
  [[nodiscard]] bool is_nldev() const {
    return RDMA_NL_GET_CLIENT(exchange_.request().nlmsg_type) == RDMA_NL_NLDEV;
  }
  [[nodiscard]] bool lists_all_devices() const {
    return exchange_.is_dump() &&
           (operation() == RDMA_NLDEV_CMD_GET || operation() == RDMA_NLDEV_CMD_RES_GET);
  }
  [[nodiscard]] bool asks_for_cm_node() const {
    return operation() == RDMA_NLDEV_CMD_GET_CHARDEV &&
           exchange_.text(RDMA_NLDEV_ATTR_CHARDEV_TYPE) == "rdma_cm" &&
           !exchange_.number(RDMA_NLDEV_ATTR_DEV_INDEX);
  }

  /// The position of the device that the request names, if that is one of ours.
  [[nodiscard]] std::optional<uint32_t> named_device() const {
    const uint32_t position =
        exchange_.number(RDMA_NLDEV_ATTR_DEV_INDEX).value_or(0) - abi::device_index(0);
    return position < services_.adapters.size() ? std::optional(position) : std::nullopt;
  }

  [[nodiscard]] Answerer choose_answerer() const {
    if (!kernel_has_rdma_) return Answerer::kDaemon;
    if (!is_nldev()) return Answerer::kKernel;
    if (lists_all_devices()) return Answerer::kBoth;
    return named_device() || asks_for_cm_node() ? Answerer::kDaemon : Answerer::kKernel;
  }

  void serve() {
    const nlmsghdr& request = exchange_.request();
    if ((request.nlmsg_flags & NLM_F_REQUEST) == 0 || request.nlmsg_type < NLMSG_MIN_TYPE)
      return exchange_.acknowledge(0);
    if (!is_nldev()) refuse_request(EINVAL);

    if (lists_all_devices()) {
      for (uint32_t position = 0; position < services_.adapters.size(); ++position)
        serve_device(position);
    } else if (asks_for_cm_node()) {
      exchange_.reply(describe_node(abi::kCmNode, RDMA_USER_CM_ABI_VERSION, "rdma_cm"));
    } else if (operation() == RDMA_NLDEV_CMD_SYS_GET) {
      // Any network namespace can use a device, and a fork leaves the parent's regions working.
      exchange_.reply(Attributes()
                          .u8(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, 1)
                          .u8(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, 1));
    } else if (const std::optional<uint32_t> position = named_device()) {
      if (exchange_.number(RDMA_NLDEV_ATTR_PORT_INDEX).value_or(abi::kPortNumber) !=
          abi::kPortNumber) {
        refuse_request(EINVAL);
      }
      serve_device(*position);
    } else {
      const bool would_change =
          operation() == RDMA_NLDEV_CMD_NEWLINK || operation() == RDMA_NLDEV_CMD_SYS_SET;
      refuse_request(would_change ? EOPNOTSUPP : EINVAL);
    }
    exchange_.is_dump() ? exchange_.finish_dump() : exchange_.acknowledge(0);
  }

  void serve_device(uint32_t position) {
    Adapter& adapter = *services_.adapters[position];
    Attributes reply = Attributes()
                           .u32(RDMA_NLDEV_ATTR_DEV_INDEX, abi::device_index(position))
                           .text(RDMA_NLDEV_ATTR_DEV_NAME, adapter.verbs_name());
    if (const ResourceKind* kind = resource_kind_of(operation()))
      return list_resources(adapter, *kind, reply);
    switch (operation()) {
      case RDMA_NLDEV_CMD_GET: return exchange_.reply(reply.append(describe_device(adapter)));
      case RDMA_NLDEV_CMD_PORT_GET:
        // Linux gives a port's description the type of a device's.
        return exchange_.reply(reply.append(describe_port(adapter)),
                               RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET));
      case RDMA_NLDEV_CMD_RES_GET:
        return exchange_.reply(reply.nest(
            RDMA_NLDEV_ATTR_RES_SUMMARY, Resources(adapter, services_.control, viewer_).summary()));
      case RDMA_NLDEV_CMD_GET_CHARDEV: return exchange_.reply(describe_device_node(position));
      case RDMA_NLDEV_CMD_STAT_GET:
        // A dump is of counters that are bound to QPs or regions, and there are none.
        if (exchange_.is_dump()) return;
        if (exchange_.number(RDMA_NLDEV_ATTR_STAT_RES)) refuse_request(EOPNOTSUPP);
        return exchange_.reply(reply.append(describe_counters(adapter)));
      default: refuse_request(EOPNOTSUPP);
    }
  }

  Attributes describe_device(const Adapter& adapter) {
    const ibv_device_attr_ex device =
        services_.control.call([&] { return adapter.describe_device(); });
    return Attributes()
        .u32(RDMA_NLDEV_ATTR_PORT_INDEX, device.orig_attr.phys_port_cnt)
        .u64(RDMA_NLDEV_ATTR_CAP_FLAGS, device.device_cap_flags_ex)
        .text(RDMA_NLDEV_ATTR_FW_VERSION, device.orig_attr.fw_ver)
        .u64(RDMA_NLDEV_ATTR_NODE_GUID, be64toh(device.orig_attr.node_guid))
        .u64(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, be64toh(device.orig_attr.sys_image_guid))
        .u8(RDMA_NLDEV_ATTR_DEV_NODE_TYPE, IBV_NODE_CA)
        .u8(RDMA_NLDEV_ATTR_DEV_DIM, 0)
        .text(RDMA_NLDEV_ATTR_DEV_PROTOCOL, "roce");
  }

  Attributes describe_port(const Adapter& adapter) {
    const abi::QueryPort::Reply port =
        services_.control.call([&] { return adapter.describe_port(); });
    Attributes description = Attributes()
                                 .u32(RDMA_NLDEV_ATTR_PORT_INDEX, abi::kPortNumber)
                                 .u8(RDMA_NLDEV_ATTR_PORT_STATE, port.attributes.state)
                                 .u8(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, port.attributes.phys_state);
    const std::string name = adapter.netdev();
    if (const unsigned index = find_interface(name, viewer_.client.process.pid))
      description.u32(RDMA_NLDEV_ATTR_NDEV_INDEX, index).text(RDMA_NLDEV_ATTR_NDEV_NAME, name);
    return description;
  }

  Attributes describe_counters(const Adapter& adapter) {
    const transport::Counters counters =
        services_.control.call([&] { return adapter.device().counters(); });
    Attributes table;
    for (size_t i = 0; i < transport::kCounterNames.size(); ++i) {
      table.nest(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY,
                 Attributes()
                     .text(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME,
                           std::string(transport::kCounterNames[i]))
                     .u64(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, counters.values[i]));
    }
    return Attributes()
        .u32(RDMA_NLDEV_ATTR_PORT_INDEX, abi::kPortNumber)
        .nest(RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, table);
  }

  Attributes describe_device_node(uint32_t position) {
    const std::optional<std::string_view> type = exchange_.text(RDMA_NLDEV_ATTR_CHARDEV_TYPE);
    if (type == "umad" && exchange_.number(RDMA_NLDEV_ATTR_PORT_INDEX)) {
      return describe_node(abi::umad_node(position), IB_USER_MAD_ABI_VERSION,
                           fmt::format("umad{}", abi::umad_number(position)));
    }
    if (type != "uverbs") refuse_request(type && type != "umad" ? ENOENT : EINVAL);
    constexpr uint64_t kDriverAbiVersion = 1;
    return describe_node(abi::uverbs_node(position), kDriverAbiVersion,
                         fmt::format("uverbs{}", abi::uverbs_number(position)))
        .u32(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, RDMA_DRIVER_UNKNOWN);
  }

  void list_resources(Adapter& adapter, const ResourceKind& kind, const Attributes& device) {
    const std::optional<uint32_t> wanted =
        exchange_.is_dump() ? std::nullopt : exchange_.number(kind.id_attribute);
    if (!exchange_.is_dump() && !wanted) refuse_request(EINVAL);
    const Resources::Entries entries =
        (Resources(adapter, services_.control, viewer_, wanted).*kind.describe)();
    if (!exchange_.is_dump()) {
      if (!entries.contains(*wanted)) refuse_request(ENOENT);
      return exchange_.reply(Attributes(device).append(entries.at(*wanted)));
    }
    Attributes table;
    const auto send_table = [&] {
      if (!table.encoded().empty())
        exchange_.reply(Attributes(device).nest(kind.table_attribute, std::exchange(table, {})));
    };
    for (const auto& [id, entry] : entries) {
      if (table.encoded().size() + entry.encoded().size() > kTableBytes) send_table();
      table.nest(kind.entry_attribute, entry);
    }
    send_table();
  }

  Exchange exchange_;
  const Services& services_;
  Viewer viewer_;
  bool kernel_has_rdma_;
};

}  // namespace

Answer answer_request(const abi::NetlinkRequest& command, const Client& client,
                      const Services& services) {
  Nldev nldev(command, client, services);
  const Answerer answerer = nldev.answer();
  abi::Fd file(abi::checked(::memfd_create("urnic-netlink", MFD_CLOEXEC), "cannot make a memfd"));
  const wire::Bytes messages = nldev.messages();
  if (!abi::write_text(file.get(),
                       {reinterpret_cast<const char*>(messages.data()), messages.size()}))
    throw abi::system_error("cannot write a netlink answer");
  return {answerer, std::move(file)};
}

}  // namespace urnic::ctrl::netlink
