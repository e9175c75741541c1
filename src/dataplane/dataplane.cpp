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
  const unsigned reserved = settings.lcores * 2 * Mempool::kCacheSize + Mempool::kHoldable;
  const unsigned for_device =
      Device::kBuffers + 7 * kBurst + (settings.lcores - 1) * Lane::kBuffers;
  std::vector<Mempool::Size> sizes{{reserved, kStandardMtu}};
  for (const config::DeviceSettings& device : settings.devices) {
    if (has_own_pool(device)) {
      sizes.push_back(pool_size_for_driver(device, reserved + for_device + kDriverBuffers));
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
  size_t bytes = settings.devices.size() * settings.lcores * (size_t{32} << 10);
  for (const Mempool::Size& size : pool_sizes(settings)) bytes += size.total_bytes();
  return bytes;
}

}  // namespace

Dataplane::Dataplane(const config::Settings& settings)
    : eal_(settings, memory_needed(settings)), lcores_(settings) {
  for (const Mempool::Size& size : pool_sizes(settings)) pools_.emplace_back(size);
  auto own_pool = pools_.begin();
  unsigned packet_rings_left = std::ranges::count_if(settings.devices, needs_packet_ring);
  for (config::DeviceSettings device : settings.devices) {
    Mempool& pool = has_own_pool(device) ? *++own_pool : pools_.front();
    std::unique_ptr<Link> link = open_link(device, pool, packet_rings_left);
    if (needs_packet_ring(device)) --packet_rings_left;
    devices_.list.push_back(
        std::make_unique<Device>(std::move(device), std::move(link), pool, lcores_));
  }
  loop_.emplace(lcores_, devices_.list, switch_);
  if (!settings.telemetry.empty()) telemetry_.emplace(devices_.list, *loop_);
}

std::unique_ptr<Link> Dataplane::open_link(config::DeviceSettings& settings, const Mempool& pool,
                                           unsigned packet_rings_left) {
  if (!settings.interface.empty()) return open_kernel_port(settings, pool, packet_rings_left);
  if (!settings.dpdk.empty()) return open_dpdk_port(settings, pool, packet_rings_left);
  if (!settings.overlay) return switch_.add_port(settings.mac);
  const auto underlay = std::ranges::find_if(devices_.list, [&](const auto& device) {
    return device->settings().name == settings.overlay->underlay;
  });
  return std::make_unique<OverlayLink>(*settings.overlay, **underlay, pool);
}

}  // namespace urnic::dataplane
