#include "ctrl/adapter.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <functional>

namespace urnic::ctrl {
namespace {

/// Locally administered, so the IEEE will never assign it to anybody.
constexpr uint32_t kVendorId = 0x02554e;

struct Limit {
  uint64_t most;
  std::string_view name;
};

constexpr std::array<Limit, static_cast<size_t>(Resource::kCount)> kLimits{{
    {2048, "open contexts"},
    {16384, "segments of queue memory"},
    {16384, "completion channels"},
    {abi::kMaxPds, "protection domains"},
    {4096, "XRC domains"},
    {abi::kMaxRegions, "memory regions"},
    {abi::kMaxWindows, "memory windows"},
    {abi::kMaxDeviceMemoryBytes, "bytes of device memory"},
    {abi::kMaxCqs, "completion queues"},
    {abi::kMaxSrqs, "shared receive queues"},
    {abi::kMaxQps, "queue pairs"},
    {abi::kMaxAddressHandles, "address handles"},
    {steering::FlowTable::kMaxRules, "flow rules"},
    {steering::FlowTable::kMaxRules, "sets of counters"},
    {abi::kMaxIndirectionTables, "indirection tables"},
}};

Adapter& find_adapter_by(const std::string& (Adapter::*name_of)() const, const Adapters& adapters,
                         std::string_view name) {
  std::string names;
  for (const auto& adapter : adapters) {
    if (std::invoke(name_of, adapter) == name) return *adapter;
    names += (names.empty() ? "" : ", ") + std::invoke(name_of, adapter);
  }
  throw abi::Error(ENODEV, fmt::format("there is no device '{}'; the daemon has {}", name, names));
}

}  // namespace

/// Every RoCE GID has an interface, and UCX waits for ever on one that has none. Loopback is where
/// the addresses of `urnic run` are, and is in every network namespace.
std::string Adapter::netdev() const {
  const config::DeviceSettings& settings = device_.settings();
  if (!settings.netdev.empty()) return settings.netdev;
  return settings.shared_interface().empty() ? "lo" : settings.shared_interface();
}

uint64_t Adapter::guid() const { return std::bit_cast<uint64_t>(device_.settings().mac.eui64()); }

std::optional<fabric::NodeId> Adapter::fabric_node() const {
  if (fabric_ == nullptr || !device_.settings().is_on_switch()) return std::nullopt;
  return fabric_->layout().find_node(device_.settings().name);
}

LinkSpeed Adapter::link_speed() const {
  if (const std::optional<fabric::NodeId> nic = fabric_node()) {
    return nearest_link_speed(fabric_->layout().ports()[fabric::port_of_nic(*nic)].link.rate_gbps);
  }
  // Any other link has no fixed rate, and reports that of a ConnectX-5. With less, UCX sends part
  // of its traffic by TCP, and Open MPI can then hang as it frees a window.
  constexpr double kReportedGbps = 100;
  return nearest_link_speed(kReportedGbps);
}

ibv_device_attr_ex Adapter::describe_device() const {
  constexpr uint32_t kAllOdp = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV |
                               IBV_ODP_SUPPORT_SRQ_RECV | IBV_ODP_SUPPORT_WRITE |
                               IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
  constexpr uint32_t kUcOdp = kAllOdp & ~(IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC);
  constexpr uint32_t kFlags =
      IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_CURR_QP_STATE_MOD |
      IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SRQ_RESIZE |
      IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS |
      IBV_DEVICE_XRC | IBV_DEVICE_RAW_IP_CSUM | IBV_DEVICE_MANAGED_FLOW_STEERING;
  constexpr uint64_t kHashFields =
      IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4 | IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6 |
      IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP | IBV_RX_HASH_SRC_PORT_UDP |
      IBV_RX_HASH_DST_PORT_UDP | IBV_RX_HASH_INNER;
  constexpr uint64_t kNanosecondClockKhz = 1'000'000;
  return {
      .orig_attr = {.fw_ver = URNIC_VERSION,
                    .node_guid = guid(),
                    .sys_image_guid = guid(),
                    .max_mr_size = UINT64_MAX,
                    .page_size_cap = ~uint64_t{0xfff},
                    .vendor_id = kVendorId,
                    .vendor_part_id = device_.settings().part_id,
                    .max_qp = abi::kMaxQps,
                    .max_qp_wr = abi::kMaxWorkRequests,
                    .device_cap_flags = kFlags,
                    .max_sge = abi::kMaxSge,
                    .max_sge_rd = abi::kMaxSge,
                    .max_cq = abi::kMaxCqs,
                    .max_cqe = abi::kMaxCompletions,
                    .max_mr = abi::kMaxRegions,
                    .max_pd = abi::kMaxPds,
                    .max_qp_rd_atom = abi::kMaxReadsInFlight,
                    .max_res_rd_atom = abi::kMaxReadsInFlight * abi::kMaxQps,
                    .max_qp_init_rd_atom = abi::kMaxReadsInFlight,
                    .atomic_cap = IBV_ATOMIC_HCA,
                    .max_mw = abi::kMaxWindows,
                    .max_mcast_grp = abi::kMaxGroups,
                    .max_mcast_qp_attach = abi::kMaxQpsInGroup,
                    .max_total_mcast_qp_attach = abi::kMaxGroups * abi::kMaxQpsInGroup,
                    .max_ah = abi::kMaxAddressHandles,
                    .max_srq = abi::kMaxSrqs,
                    .max_srq_wr = abi::kMaxWorkRequests,
                    .max_srq_sge = abi::kMaxSge,
                    .max_pkeys = 1,
                    .local_ca_ack_delay = transport::kShortestAckTimeoutCode,
                    .phys_port_cnt = 1},
      .odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                   {kAllOdp, kUcOdp, kUcOdp & ~IBV_ODP_SUPPORT_WRITE}},
      .completion_timestamp_mask = INT64_MAX,
      .hca_core_clock = kNanosecondClockKhz,
      .device_cap_flags_ex = kFlags,
      .rss_caps = {1U << IBV_QPT_RAW_PACKET, abi::kMaxIndirectionTables,
                   abi::kMaxIndirectionEntries, kHashFields, IBV_RX_HASH_FUNC_TOEPLITZ},
      .max_wq_type_rq = abi::kMaxQps,
      .raw_packet_caps = IBV_RAW_PACKET_CAP_CVLAN_STRIPPING | IBV_RAW_PACKET_CAP_IP_CSUM,
      .max_dm_size = abi::kMaxDeviceMemoryBytes,
      .xrc_odp_caps = kAllOdp,
      .phys_port_cnt_ex = 1,
  };
}

abi::QueryPort::Reply Adapter::describe_port() const {
  constexpr uint8_t kPhysicalDisabled = 3;
  constexpr uint8_t kPhysicalLinkUp = 5;
  const transport::Port& port = device_.port();
  const transport::Counters counters = device_.counters();
  const bool up = device_.is_up();
  const LinkSpeed link = link_speed();
  abi::QueryPort::Reply reply{
      .attributes = {.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                     .max_mtu = IBV_MTU_4096,
                     .active_mtu = port.active_mtu(),
                     .gid_tbl_len = abi::kGidTableSize,
                     .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
                     .max_msg_sz = abi::kMaxMessageBytes,
                     .bad_pkey_cntr =
                         static_cast<uint32_t>(counters[transport::Counter::kDropBadPkey]),
                     .qkey_viol_cntr =
                         static_cast<uint32_t>(counters[transport::Counter::kDropBadQkey]),
                     .pkey_tbl_len = 1,
                     .max_vl_num = 1,
                     .active_width = link.width,
                     .active_speed = link.speed,
                     .phys_state = up ? kPhysicalLinkUp : kPhysicalDisabled,
                     .link_layer = IBV_LINK_LAYER_ETHERNET,
                     .flags = IBV_QPF_GRH_REQUIRED},
      .interface_index = device_.link().interface_index};
  for (size_t i = 0; i < port.gids.size(); ++i) {
    std::ranges::copy(port.gids[i].bytes, reply.gids.at(i).raw);
  }
  return reply;
}

Adapter::Lease Adapter::reserve(Resource resource, uint64_t amount) {
  const Limit& limit = kLimits[static_cast<size_t>(resource)];
  uint64_t& used = in_use_[static_cast<size_t>(resource)];
  if (amount > limit.most - used) {
    throw abi::Error(ENOMEM, fmt::format("the device has {} {}, and {} are in use", limit.most,
                                         limit.name, used));
  }
  used += amount;
  ever_used_[static_cast<size_t>(resource)] += amount;
  return {nullptr, [&used, amount](void*) { used -= amount; }};
}

std::shared_ptr<transport::XrcDomain> Adapter::open_xrc_domain(abi::Fd& file, FileId id,
                                                               int open_flags) {
  const bool create = (open_flags & O_CREAT) != 0;
  auto domain = std::make_shared<transport::XrcDomain>();
  if (!file) {
    if (!create) throw abi::Error(EINVAL, "an XRC domain without a file needs O_CREAT");
    domain->identity = std::make_shared<abi::Fd>();
    return domain;
  }

  std::erase_if(xrc_domains_, [](const auto& item) { return item.second.expired(); });
  std::weak_ptr<void>& known = xrc_domains_[id];
  domain->identity = known.lock();
  if (domain->identity && create && (open_flags & O_EXCL) != 0) {
    throw abi::Error(EINVAL, "the file already has an XRC domain, and O_EXCL was given");
  }
  if (!domain->identity) {
    if (!create) throw abi::Error(EAGAIN, "the file has no XRC domain, and O_CREAT was not given");
    // While the file is open, its inode number cannot pass to another.
    known = domain->identity = std::make_shared<abi::Fd>(std::move(file));
  }
  return domain;
}

Adapter& find_adapter(const Adapters& adapters, std::string_view name) {
  return find_adapter_by(&Adapter::name, adapters, name);
}

Adapter& find_adapter_by_verbs_name(const Adapters& adapters, std::string_view name) {
  return find_adapter_by(&Adapter::verbs_name, adapters, name);
}

}  // namespace urnic::ctrl
