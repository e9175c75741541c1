#include "dataplane/dataplane.h"

#include <algorithm>

#include "dataplane/links/ethdev.h"
#include "dataplane/links/kernel_port.h"
#include "dataplane/links/packet_ring.h"

namespace urnic::dataplane {
namespace {

/// A DPDK device has a pool of its own, as its driver may be particular. The others share the
/// first.
bool has_own_pool(const config::DeviceSettings& device) { return !device.dpdk.empty(); }

/// Each is enough for every queue that draws on it to be full at once. Many devices are never all
/// that busy, and a sender that finds no buffer only waits.
std::vector<Mempool::Size> pool_sizes(const config::Settings& settings) {
  constexpr uint16_t kStandardMtu = 1500;
  constexpr unsigned kInLinkQueues = 7 * kBurst;
  const unsigned in_caches = settings.lcores * 2 * Mempool::kCacheSize;
  const unsigned between_lcores = (settings.lcores - 1) * Threads::kHandoverRingSize;
  const unsigned reserved = in_caches + between_lcores + Mempool::kHoldable;
  const unsigned for_device = settings.lcores * Device::kLaneBuffers + kInLinkQueues;
  std::vector<Mempool::Size> sizes{{reserved, kStandardMtu}};
  for (const config::DeviceSettings& device : settings.devices) {
    if (has_own_pool(device)) {
      sizes.push_back(pool_size_for_driver(device, reserved + for_device, settings.lcores));
    } else {
      sizes.front() = {sizes.front().count + for_device, std::max(sizes.front().mtu, device.mtu)};
    }
  }
  constexpr unsigned kMostInFlight = 8192;
  const unsigned kept_by_lanes = settings.devices.size() * settings.lcores * kBurst;
  sizes.front().count = std::min(sizes.front().count, reserved + kept_by_lanes + kMostInFlight);
  return sizes;
}

size_t memory_needed(const config::Settings& settings) {
  size_t bytes = Switch::bytes_for(settings.lcores) +
                 Mesh<Handover>::bytes_for(settings.lcores, Threads::kHandoverRingSize);
  for (const Mempool::Size& size : pool_sizes(settings)) bytes += size.total_bytes();
  return bytes;
}

}  // namespace

Dataplane::Dataplane(const config::Settings& settings)
    : eal_(settings, memory_needed(settings)), threads_(settings), switch_(threads_.lcores) {
  for (const Mempool::Size& size : pool_sizes(settings)) pools_.emplace_back(size);
  if (settings.fabric) fabric_ = std::make_unique<FabricTask>(settings, lcores()[0]);
  auto own_pool = pools_.begin();
  unsigned packet_rings_left = std::ranges::count_if(settings.devices, needs_packet_ring);
  for (config::DeviceSettings device : settings.devices) {
    Mempool& pool = has_own_pool(device) ? *++own_pool : pools_.front();
    std::unique_ptr<Link> link = open_link(device, pool, packet_rings_left);
    if (needs_packet_ring(device)) --packet_rings_left;
    devices_.list.push_back(std::make_unique<Device>(std::move(device), devices_.list.size(),
                                                     std::move(link), pool, threads_));
  }
  for (unsigned index = 0; index < lcores().size(); ++index) start_lcore(index);
  control().start([this](Time now, std::vector<pollfd>& watched) {
    return run_control_round(threads_, devices_.list, now, watched);
  });
  if (!settings.telemetry.empty()) telemetry_.emplace(devices_.list, control());
}

Dataplane::Devices::~Devices() {
  threads.control.stop();
  for (unsigned index = 0; index < threads.lcores.size(); ++index) threads.lcores[index].stop();
  while (!list.empty()) list.pop_back();
}

std::unique_ptr<Link> Dataplane::open_link(config::DeviceSettings& settings, const Mempool& pool,
                                           unsigned packet_rings_left) {
  const LinkUsers users = Device::link_users(devices_.list.size(), lcores().size());
  if (!settings.interface.empty())
    return open_kernel_port(settings, pool, users, packet_rings_left);
  if (!settings.dpdk.empty()) return open_dpdk_port(settings, pool, users, packet_rings_left);
  if (!settings.overlay && fabric_) return fabric_->open_link(settings.name, pool);
  if (!settings.overlay) return switch_.add_port(settings.mac);
  const auto underlay = std::ranges::find_if(devices_.list, [&](const auto& device) {
    return device->settings().name == settings.overlay->underlay;
  });
  return (*underlay)->add_overlay(*settings.overlay, pool);
}

void Dataplane::start_lcore(unsigned index) {
  Lcore& lcore = lcores()[index];
  std::vector<Lane*> lanes;
  for (const auto& device : devices_.list) {
    if (device->link().modelled_trust) {
      fabric_->connect(*device);
      continue;
    }
    lanes.push_back(&device->lane(index));
    if (const Link::ReceiveQueue* queue = device->link().queue_of(index)) {
      for (const int fd : queue->wake_fds) lcore.wake_on(fd);
    }
  }
  // A lone lcore has nothing to exchange with others.
  const bool has_others = lcores().size() > 1;
  if (has_others) {
    lcore.add(devices_.receivers.emplace_back(threads_.handovers.end(index), lanes));
    lcore.add(switch_.receiving_task(index));
  }
  if (fabric_) lcore.add(*fabric_);
  for (Lane* lane : lanes) lcore.add(*lane);
  if (has_others) {
    lcore.add(switch_.sending_task(index));
    lcore.add(threads_.handovers.end(index));
  }
  lcore.start();
}

}  // namespace urnic::dataplane
