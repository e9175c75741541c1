// To add a key, add a row: its name, its type with the variable that stores it, its meaning, and
// its default in words if the variable's first value does not say it. The `config` test then says
// how to refresh the manual.
#include "config/keys/keys.h"

#include "config/keys/device.h"
#include "config/keys/fabric_nics.h"
#include "config/types/host_types.h"
#include "config/types/network_types.h"

namespace urnic::config {
namespace {

constexpr size_t kMaxDeviceNameLength = 63;  // ibv_device::name, less its terminator
/// Bytes, and ibv_mtu.
constexpr Coded kPathMtus[] = {{256, 1}, {512, 2}, {1024, 3}, {2048, 4}, {4096, 5}};

}  // namespace

Keys keys_of(Draft& draft) {
  Config& config = draft.config;
  Settings& plane = config.dataplane;
  AccessSettings& access = config.access;
  DeviceSettings& device = draft.device;
  WrittenDevice& written = draft.written;
  transport::CongestionSettings& congestion = device.congestion;
  mad::BroadcastGroup& broadcast = device.broadcast;
  const auto in_segment = [&] { return device.overlay.has_value(); };

  // clang-format off
  return {
    {"version", integer(draft.version, kFormatVersion, kFormatVersion),
     "The file's format"},
    {"socket", socket_path(config.socket),
     "The control socket. A relative path starts at the daemon's working directory"},
    {"log_level", choice(config.log_level, {kLogLevels.begin(), kLogLevels.end()}),
     "How much the daemon logs"},
    {"log_explanations", choice(config.logged_explanations, {"all", "unseen", "once", "only"}),
     "`unseen` leaves out the [explanations](explanations.md) that programs print themselves or "
     "have turned off. The other two are for the daemon of `urnic run`: `once` also shows each "
     "cause once among all programs, and with `only` the log has every line and programs print none"},
    {"fabric", fabric_path(config),
     "A [fabric file](fabric.md#in-a-daemon), whose fabric replaces the built-in switch. A relative "
     "path starts at this file's folder, or with `--set` at the working directory", "none"},

    {"dataplane", table_type()},
    {"dataplane.poll", choice(plane.poll, {"auto", "always", "never"}),
     "When an lcore runs out of work, `auto` polls briefly unless that would "
     "[lose time slices](../internals/architecture.md#sleeping) to other threads, `always` never "
     "sleeps, and `never` sleeps at once. With `always`, programs' polls never give up their cores "
     "either"},
    {"dataplane.dma", choice(plane.dma, {"copy", "mapped"}),
     "How [registered memory](memory.md#shared-and-copied-pages) is reached. `mapped` shares pages "
     "with the daemon where that is safe, and `copy` never does"},
    {"dataplane.lcores", integer(plane.lcores, 1, kMaxLcores),
     "How many [polling threads](networks.md#several-lcores) there are"},
    {"dataplane.cpu", cpu_list(plane),
     "Where the lcores are pinned", "unpinned"},
    {"dataplane.huge_pages", choice(plane.huge_pages, {"auto", "always", "never"}),
     "`auto` uses huge pages if there is a `dpdk` device and enough are free, but not with "
     "[memif's zero-copy mode](networks.md#memifs-zero-copy-mode)"},
    {"dataplane.telemetry", plain_name(plane.telemetry, 32),
     "A file prefix under which to open [DPDK's telemetry socket](inspection.md#dpdk-telemetry)",
     "off"},

    {"access", table_type()},
    {"access.user", daemon_user(access),
     "Whom the daemon becomes once its ports and sockets are open", "none"},
    {"access.owner", user_id(access.owner),
     "The owner of the sockets", "the daemon's user"},
    {"access.group", group_id(access.group).then([&](const Value&) { access.mode = 0660; }),
     "The group of the sockets", "the daemon's"},
    {"access.mode", file_mode(access.mode),
     "The mode of the sockets. In a file it needs quotes",
     R"(`"0600"`, or `"0660"` with a `group`)"},
    {"access.operators", group_id(access.operators),
     "A group whose members may do all that root and the daemon's user may", "none"},
    {"access.operators_see_all", boolean(access.operators_see_all),
     "Whether operators on a device's own `socket` see every device, as those on the daemon's do"},

    {"device", table_type(Shape::kTableList)},
    {"device.name", plain_name(device.name, kMaxDeviceNameLength),
     "The device's name", "`urnicN`, by position"},
    {"device.verbs_name", plain_name(device.verbs_name, kMaxDeviceNameLength),
     "The name that programs see in verbs, sysfs and netlink. Devices on different sockets can "
     "share one", "the `name`"},
    {"device.addresses", own_addresses(written.addresses, device),
     "The device's addresses", "none, or the interface's"},
    {"device.vlan", integer(device.vlan, 1, 4094),
     "An 802.1Q id. On an interface it needs `addresses`", "untagged"},
    {"device.interface", kernel_link(draft),
     "A kernel Ethernet interface. Each takes one device", "none"},
    {"device.dpdk", dpdk_link(device),
     "A port that a DPDK driver provides", "none"},

    {"device.vxlan", overlay_link(draft)},
    {"device.vxlan.underlay", underlay_name(draft).shown_if(in_segment),
     "The device that carries the segment", kRequired},
    {"device.vxlan.vni", integer(draft.overlay.vni, 0, 0xffffff).shown_if(in_segment),
     "The segment's number", kRequired},
    {"device.vxlan.remotes", remote_endpoints(draft),
     "The other endpoints, of which there must be at least one", kRequired},

    {"device.mac", mac_address(device.mac).shown_if([&] { return device.interface.empty(); }),
     "On the switch and in a VXLAN segment, the default is `02:75:` and the first IPv4 address, or "
     "else `02:76:` and the position. It cannot be set on an interface",
     "the interface's, the driver's, or a derived one"},
    {"device.mtu", ethernet_mtu(draft),
     "The Ethernet MTU. 1500 gives a RoCE MTU of 1024, and 4200 gives 4096. On an interface or in "
     "a VXLAN segment it can only be lowered",
     "`4200` on the switch, or else the link's"},
    {"device.tap",
     interface_name(device.tap).then([&](const Value&) { device.follows_addresses = true; }),
     "A kernel interface to make, for the traffic that is not RoCE. It cannot be set on an "
     "interface", "none"},
    {"device.netdev", interface_name(device.netdev),
     "The kernel interface that has the same addresses, which programs "
     "[find in sysfs](discovery.md#the-files). It cannot be set with `interface` or `tap`",
     "the interface, the tap, or else `lo`"},
    {"device.socket", socket_path(written.socket),
     "A socket through which alone programs reach this device", "the daemon's"},
    {"device.gateways", gateway_list(written.gateways, device),
     "The default gateway for IPv4, IPv6 or each. On an interface, the kernel's count too", "none"},
    {"device.routes", route_list(written.routes, device),
     "Without `via`, the network is on the link. On an interface, the kernel's routes count too",
     "none"},
    {"device.neighbours", neighbour_list(device),
     "Permanent neighbours. On an interface, the kernel's permanent ones count too", "none"},
    {"device.dscp", integer(device.dscp, 0, 63),
     "For packets whose program sets no traffic class"},
    {"device.priority",
     integer(device.priority, 0, 7).shown_if([&] { return device.vlan.has_value(); }),
     "For packets whose program sets no service level. It needs `vlan`", "`0`"},
    {"device.offloads", boolean(device.offloads),
     "Whether packets that stay in the daemon [skip the ICRC and one copy](networks.md#offloads)"},
    {"device.part_id", integer(device.part_id, 0, UINT32_MAX),
     "The reported `vendor_part_id`, from which [perftest](applications.md#perftest) chooses its "
     "features"},
    {"device.flow_file", rule_file(draft),
     "A file of [flow rules](flow-rules.md). A relative path starts at this file's folder, or with "
     "`--set` at the working directory", "none"},
    {"device.flows", rule_list(draft),
     "More rules, after that file's", "none"},
    {"device.administrator", peer_address(device.administrator, device),
     "The [subnet administrator](management.md#the-subnet-administrator). The device that has the "
     "address serves as one, and each other needs an address of that family", "none"},

    {"device.congestion", table_type()},
    {"device.congestion.algorithm", choice(congestion.algorithm, {"off", "dcqcn"}),
     "How QPs react to congestion"},
    {"device.congestion.line_rate", line_rate(congestion),
     "Gb/s. A QP that recovers to this rate is no longer paced",
     "`25`, or on a fabric the link's rate"},
    {"device.congestion.min_rate", minimum_rate(congestion),
     "Gb/s. No QP is slowed below this rate"},
    {"device.congestion.cnp_interval", integer(congestion.cnp_interval_us, 1, 100'000),
     "The least time between two CNPs for one QP, in µs"},
    {"device.congestion.cnp_dscp", integer(congestion.cnp_dscp, 0, 63),
     "The DSCP of CNPs"},

    {"device.broadcast", table_type()},
    {"device.broadcast.service_level", integer(broadcast.service_level, 0, 15),
     "The service level of paths and groups"},
    {"device.broadcast.flow_label", integer(broadcast.flow_label, 0, 0xfffff),
     "The flow label of paths and groups"},
    {"device.broadcast.hop_limit", integer(broadcast.hop_limit, 1, 255),
     "Records and connection requests carry it, and multicast packets use it. "
     "[Unicast packets](networks.md#routing) do not"},
    {"device.broadcast.traffic_class", integer(broadcast.traffic_class, 0, 255),
     "The DSCP times 4, plus the ECN bits"},
    {"device.broadcast.mtu", coded(broadcast.mtu, kPathMtus, "bytes"),
     "The port lowers it to what it can carry"},
    {"device.broadcast.rate", coded(broadcast.rate, mad::kRates, "Gb/s"),
     "Records report it; it limits nothing"},
    {"device.broadcast.packet_lifetime", integer(broadcast.packet_lifetime, 0, 31),
     "A code N, for 4.096 µs × 2^N"},
  };
  // clang-format on
}

}  // namespace urnic::config
