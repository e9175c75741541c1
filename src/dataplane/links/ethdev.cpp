#include "dataplane/links/ethdev.h"

#include <fmt/format.h>
#include <net/if.h>
#include <rte_dev.h>
#include <rte_ethdev.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "dataplane/dpdk/interrupt_gate.h"
#include "dataplane/dpdk/machine.h"
#include "dataplane/dpdk/zero_copy.h"
#include "dataplane/links/hardware_roce.h"
#include "dataplane/links/offloads.h"
#include "dataplane/links/packet_ring.h"
#include "dataplane/links/port_monitor.h"
#include "dataplane/links/qp_steering.h"

namespace urnic::dataplane {
namespace {

constexpr uint64_t kTxChecksums =
    RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_CKSUM;

/// These report a standard frame as their limit, and carry whatever fits in a buffer.
constexpr std::string_view kDriversWithoutMtu[] = {"net_af_packet", "net_memif", "net_pcap",
                                                   "net_vhost"};

/// The kernel spreads frames over the queues of these.
constexpr std::string_view kDriversThatSpread[] = {"net_af_packet", "net_af_xdp", "net_tap"};

constexpr uint16_t kReceiveSlots = 2048;
constexpr uint16_t kTransmitSlots = 1024;

/// The kernel keeps 256 bytes of each af_xdp buffer for itself.
constexpr uint16_t kXdpBeyondMtu = 256 + RTE_ETHER_HDR_LEN + 2 * RTE_VLAN_HLEN;
/// What is left of a page after DPDK's headers and padding. The driver claims a little more.
constexpr uint16_t kXdpLargestBuffer = 3712;

bool is_af_xdp(const config::DeviceSettings& settings) {
  return settings.dpdk.starts_with("net_af_xdp");
}

/// The descriptors of this process on which the kernel delivers frames.
std::set<int> frame_descriptors() {
  std::set<int> found;
  std::error_code error;
  const std::filesystem::directory_iterator listing("/proc/self/fd", error);
  if (error) {
    throw abi::Error(error.value(),
                     "cannot list /proc/self/fd: " + error.message() + "; mount /proc");
  }
  for (const auto& entry : listing) {
    const int fd = std::stoi(entry.path().filename());
    int domain = 0;
    socklen_t size = sizeof(domain);
    ::getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size);
    std::error_code ignored;
    if (domain == AF_PACKET || domain == AF_XDP ||
        std::filesystem::read_symlink(entry.path(), ignored) == "/dev/net/tun") {
      found.insert(fd);
    }
  }
  return found;
}

std::set<uint16_t> known_ports() {
  std::set<uint16_t> ports;
  uint16_t port = 0;
  RTE_ETH_FOREACH_DEV(port) ports.insert(port);
  return ports;
}

rte_eth_dev_info info_of(uint16_t port) {
  rte_eth_dev_info info{};
  if (const int result = rte_eth_dev_info_get(port, &info); result < 0) {
    throw dpdk_error("cannot query the port", -result);
  }
  return info;
}

bool is_spread_by_kernel(const rte_eth_dev_info& info) {
  return std::ranges::count(kDriversThatSpread, std::string_view(info.driver_name)) != 0;
}

/// What to spread frames by. A RoCE connection has its own UDP source port, and so has a VXLAN
/// flow.
uint64_t rss_fields(const rte_eth_dev_info& info) {
  if (is_spread_by_kernel(info)) return 0;
  return info.flow_type_rss_offloads &
         (RTE_ETH_RSS_IPV4 | RTE_ETH_RSS_IPV6 | RTE_ETH_RSS_NONFRAG_IPV4_UDP |
          RTE_ETH_RSS_NONFRAG_IPV6_UDP | RTE_ETH_RSS_NONFRAG_IPV4_TCP |
          RTE_ETH_RSS_NONFRAG_IPV6_TCP);
}

uint16_t count_queues(const rte_eth_dev_info& info, unsigned lcores) {
  if (!is_spread_by_kernel(info) && rss_fields(info) == 0) return 1;
  return std::max(std::min<unsigned>({lcores, info.max_rx_queues, info.max_tx_queues}), 1U);
}

bool can_fill_checksums(const rte_eth_dev_info& info) {
  // The tap driver of DPDK 24.11 takes such a frame apart first. If the write then fails, as when
  // the interface is down, it loses a buffer and gives the frame back without its headers.
  constexpr bool kTapIsSound = RTE_VER_YEAR < 23;
  if (!kTapIsSound && std::string_view(info.driver_name) == "net_tap") return false;
  // No port is asked for an IPv4 header's checksum, which is cheap, and which virtio cannot do.
  constexpr uint64_t kNeeded = RTE_ETH_TX_OFFLOAD_UDP_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_CKSUM;
  return (info.tx_offload_capa & kNeeded) == kNeeded;
}

/// A driver may use only part of each buffer, and chain the rest of a frame: e1000 uses a power of
/// two. The first buffer has room for any frame up to the MTU, so only longer ones stay chained.
void join_segments(rte_mbuf* frame) {
  // In zero-copy mode, memif counts only the first segment, so any frame would seem to fit.
  frame->pkt_len = 0;
  for (const rte_mbuf* segment = frame; segment != nullptr; segment = segment->next) {
    frame->pkt_len += segment->data_len;
  }
  std::ignore = rte_pktmbuf_linearize(frame);
}

std::vector<int> descriptors_since(const std::set<int>& before) {
  std::vector<int> added;
  std::ranges::set_difference(frame_descriptors(), before, std::back_inserter(added));
  return added;
}

/// The MTU to ask the driver for, or zero to leave its own.
uint16_t choose_mtu(uint16_t port, const Mempool& pool, config::DeviceSettings& settings) {
  const rte_eth_dev_info info = info_of(port);
  uint16_t current = RTE_ETHER_MTU;
  rte_eth_dev_get_mtu(port, &current);
  if (settings.mtu == 0) settings.mtu = std::min(current, pool.largest_mtu());
  if (settings.mtu == current ||
      std::ranges::count(kDriversWithoutMtu, std::string_view(info.driver_name)) != 0) {
    return 0;
  }
  uint32_t most = std::min<uint32_t>(info.max_mtu, info.max_rx_pktlen - RTE_ETHER_HDR_LEN);
  if (is_af_xdp(settings)) most = std::min<uint32_t>(most, kXdpLargestBuffer - kXdpBeyondMtu);
  if (settings.mtu > most) {
    throw abi::Error(EINVAL, fmt::format("{} carries an MTU of at most {}; lower `mtu` from {}",
                                         info.driver_name, most, settings.mtu));
  }
  return settings.mtu;
}

/// True if the port must be promiscuous to hear the device's MAC.
bool choose_mac(uint16_t port, config::DeviceSettings& settings) {
  rte_ether_addr address{};
  rte_eth_macaddr_get(port, &address);
  const wire::MacAddress own{std::to_array(address.addr_bytes)};
  if (settings.mac == wire::MacAddress{}) settings.mac = own;
  if (settings.mac == wire::MacAddress{} || settings.mac.is_group()) {
    throw abi::Error(EINVAL, "the driver has no MAC address; set one with `mac`");
  }
  return settings.mac != own;
}

/// A port that only its driver knows the state of.
class MonitoredPort final : public Ethdev {
 public:
  MonitoredPort(const Probed& port, const Mempool& pool, const Options& options)
      : Ethdev(port, pool, options), monitor_(port.id) {}

  bool is_up() override { return monitor_.is_up(); }
  uint64_t take_missed() override { return monitor_.take_missed(); }

 private:
  PortMonitor monitor_;
};

/// When its peer goes, the memif driver unmaps the rings from the interrupt thread, whatever else
/// is using them. So the port is used only behind that thread's gate, which an lcore never waits
/// for.
class GatedPort final : public Link {
 public:
  explicit GatedPort(std::unique_ptr<Ethdev> port) : port_(std::move(port)) {
    traits_ = port_->traits();
  }
  ~GatedPort() override {
    const std::scoped_lock gate(interrupt_gate);
    port_.reset();
  }

  unsigned receive(unsigned lcore, std::span<rte_mbuf*> frames) override {
    const std::shared_lock gate(interrupt_gate, std::try_to_lock);
    return gate ? port_->receive(lcore, frames) : 0;
  }
  unsigned send(unsigned lcore, std::span<rte_mbuf*> frames) override {
    const std::shared_lock gate(interrupt_gate, std::try_to_lock);
    return gate ? port_->send(lcore, frames) : 0;
  }
  // The driver has no count of missed frames. What the monitor reads is outside the rings.
  bool is_up() override { return port_->is_up(); }

 private:
  std::unique_ptr<Ethdev> port_;
};

}  // namespace

Ethdev::Probed Ethdev::probe(const std::string& device_arguments) {
  // DPDK took the PCI devices as it started.
  if (const auto address = pci_address_in(device_arguments)) {
    Probed probed{};
    if (rte_eth_dev_get_port_by_name(address->c_str(), &probed.id) == 0) return probed;
  }
  // Few virtual drivers have an interrupt mode, and none tells the descriptor that it reads.
  const std::set<int> fds_before = frame_descriptors();
  const std::set<uint16_t> ports_before = known_ports();
  if (const int result = rte_dev_probe(device_arguments.c_str()); result < 0) {
    throw dpdk_error("DPDK cannot probe it", ENODEV);
  }
  for (const uint16_t port : known_ports()) {
    if (!ports_before.contains(port)) return {port, descriptors_since(fds_before)};
  }
  throw dpdk_error("DPDK has no Ethernet driver that takes it", ENODEV);
}

Ethdev::Ethdev(Probed port, const Mempool& pool, const Options& options)
    : id_(port.id), users_(options.users) {
  const auto check = [&](int result, const char* step) {
    if (result >= 0) return;
    const abi::Error error = dpdk_error(std::string("cannot ") + step, -result);
    rte_eth_dev_close(id_);
    throw abi::Error(error);
  };
  const std::set<int> fds_before = frame_descriptors();
  const rte_eth_dev_info info = info_of(id_);
  const uint16_t queues = count_queues(info, users_.lcores);
  transmit_queues_.resize(queues);
  // Steering by QP number needs each lcore to have the queue of its own index.
  if (queues == users_.lcores) users_.first = 0;
  rte_eth_conf conf{};
  conf.rxmode.mtu = options.mtu;
  conf.rxmode.offloads = info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_CHECKSUM;
  const bool fills_checksums = can_fill_checksums(info);
  conf.txmode.offloads = fills_checksums ? info.tx_offload_capa & kTxChecksums : 0;
  if (queues > 1 && rss_fields(info) != 0) {
    conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    conf.rx_adv_conf.rss_conf.rss_hf = rss_fields(info);
  }
  check(rte_eth_dev_configure(id_, queues, queues, &conf), "configure the port");

  uint16_t receive_slots = kReceiveSlots;
  uint16_t transmit_slots = kTransmitSlots;
  check(rte_eth_dev_adjust_nb_rx_tx_desc(id_, &receive_slots, &transmit_slots), "size the queues");
  const auto socket = static_cast<unsigned>(SOCKET_ID_ANY);
  for (uint16_t queue = 0; queue < queues; ++queue) {
    const std::set<int> fds = frame_descriptors();
    check(rte_eth_rx_queue_setup(id_, queue, receive_slots, socket, nullptr, pool.get()),
          "set up the port's receive queue");
    check(rte_eth_tx_queue_setup(id_, queue, transmit_slots, socket, nullptr),
          "set up the port's send queue");
    traits_.queues.push_back({(users_.first + queue) % users_.lcores, descriptors_since(fds)});
  }
  if (options.promiscuous) {
    const int result = rte_eth_promiscuous_enable(id_);
    if (result != -ENOTSUP) check(result, "make the port promiscuous");
  }
  // A driver without this has no filter to open.
  rte_eth_allmulticast_enable(id_);
  check(rte_eth_dev_start(id_), "start the port");

  if (queues > 1 && queues == users_.lcores && rss_fields(info) != 0) {
    spdlog::info("{} spreads RoCE over its queues by {}", info.driver_name,
                 steer_by_qp_number(id_, queues) ? "QP number" : "RSS");
  }

  // af_packet opens a socket for each queue as it is probed. A driver that opens its descriptors
  // neither then nor as a queue is set up has only one queue.
  const std::set<int> fds = frame_descriptors();
  std::erase_if(port.wake_fds, [&](int fd) { return !fds.contains(fd); });
  if (queues == 1) {
    traits_.queues.front().wake_fds = descriptors_since(fds_before);
    std::ranges::copy(port.wake_fds, std::back_inserter(traits_.queues.front().wake_fds));
  }
  for (uint16_t index = 0; index < queues; ++index) {
    ReceiveQueue& queue = traits_.queues[index];
    if (queue.wake_fds.empty() && index < port.wake_fds.size())
      queue.wake_fds = {port.wake_fds[index]};
    // The tap driver reads nothing until some thread has handled its signal for the frame, which
    // can be after the lcore has woken and looked.
    queue.must_be_polled =
        queue.wake_fds.empty() || std::string_view(info.driver_name) == "net_tap";
  }
  std::string_view driver = info.driver_name;
  if (driver.starts_with("net_")) driver.remove_prefix(4);
  traits_.driver = driver;
  traits_.fills_checksums = fills_checksums;
  // NICs pad to this themselves, but i40e, ice and iavf take no frame under 17 bytes.
  traits_.min_frame_bytes = RTE_ETHER_MIN_LEN - RTE_ETHER_CRC_LEN;
  std::array<char, IF_NAMESIZE> interface{};
  if (::if_indextoname(info.if_index, interface.data()) != nullptr) {
    warn_of_hardware_roce(interface.data());
  }
}

Ethdev::~Ethdev() {
  rte_eth_dev_stop(id_);
  rte_eth_dev_close(id_);
}

uint16_t Ethdev::queue_of(unsigned lcore) const {
  if (traits_.queues.size() == users_.lcores) return lcore;
  return (lcore + users_.lcores - users_.first) % users_.lcores % traits_.queues.size();
}

unsigned Ethdev::receive(unsigned lcore, std::span<rte_mbuf*> frames) {
  const unsigned count = rte_eth_rx_burst(id_, queue_of(lcore), frames.data(), frames.size());
  for (rte_mbuf* frame : frames.first(count)) {
    if (frame->nb_segs != 1) join_segments(frame);
    complete_peers_checksum(frame);
  }
  return count;
}

unsigned Ethdev::send(unsigned lcore, std::span<rte_mbuf*> frames) {
  const uint16_t queue = queue_of(lcore);
  const bool is_shared = traits_.queues.size() != users_.lcores;
  // A queue that another lcore is using counts as full.
  std::atomic_flag& is_in_use = transmit_queues_[queue].is_in_use;
  if (is_shared && is_in_use.test_and_set(std::memory_order_acquire)) return 0;
  const unsigned sent = rte_eth_tx_burst(id_, queue, frames.data(), frames.size());
  if (is_shared) is_in_use.clear(std::memory_order_release);
  return sent;
}

Mempool::Size pool_size_for_driver(const config::DeviceSettings& settings, unsigned count,
                                   unsigned lcores) {
  // af_xdp has a fill ring and a completion ring beside the other two.
  constexpr unsigned kMostForOneQueue = 2 * (kReceiveSlots + kTransmitSlots);
  const bool has_xdp_queues = settings.dpdk.find(",queue_count=") != std::string::npos;
  const unsigned for_later_queue = has_xdp_queues                  ? kMostForOneQueue
                                   : pci_address_in(settings.dpdk) ? kReceiveSlots + kTransmitSlots
                                                                   : 0;
  Mempool::Size size{count + kMostForOneQueue + (lcores - 1) * for_later_queue,
                     std::max<uint16_t>(settings.mtu, RTE_ETHER_MTU)};
  if (asks_for_zero_copy(settings)) size.count = count + buffers_in_zero_copy_rings(settings);
  // igb, igc and ixgbe use whole KiB of a buffer, and i40e, ice and iavf multiples of 128 bytes.
  if (pci_address_in(settings.dpdk)) size.granule = 1024;
  if (is_af_xdp(settings)) {
    size.beyond_mtu = kXdpBeyondMtu;
    size.granule = 128;
  }
  return size;
}

std::unique_ptr<Link> open_dpdk_port(config::DeviceSettings& settings, const Mempool& pool,
                                     LinkUsers users, unsigned packet_rings_left) {
  try {
    std::string arguments = settings.dpdk;
    if (needs_packet_ring(settings)) {
      arguments.append(",").append(
          packet_ring_arguments(settings, pool.frame_bytes(), packet_rings_left));
    }
    const Ethdev::Probed port = Ethdev::probe(arguments);
    const Ethdev::Options options{choose_mtu(port.id, pool, settings),
                                  choose_mac(port.id, settings), users};
    auto link = std::make_unique<MonitoredPort>(port, pool, options);
    if (link->traits().driver == "memif") return std::make_unique<GatedPort>(std::move(link));
    return link;
  } catch (const abi::Error& error) {
    std::string advice = advice_for_device(settings.dpdk, error.code());
    // The kernel locks all of an af_xdp port's buffers.
    if (is_af_xdp(settings) && !can_lock_memory(pool.total_bytes())) {
      advice += advice_for_locking(pool.total_bytes());
    }
    throw abi::Error(error.code(), fmt::format("cannot open '{}' for {}: {}{}", settings.dpdk,
                                               settings.name, error.what(), advice));
  }
}

}  // namespace urnic::dataplane
