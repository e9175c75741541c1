#include "dataplane/links/packet_ring.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "abi/error.h"
#include "dataplane/dpdk/machine.h"
#include "dataplane/links/link.h"

namespace urnic::dataplane {
namespace {

constexpr unsigned kMostSlots = 1024;

}  // namespace

bool can_lock_whole_packet_rings(unsigned frame_bytes, unsigned queues) {
  return can_lock_memory(size_t{2} * kMostSlots * frame_bytes * queues);
}

bool needs_packet_ring(const config::DeviceSettings& device) {
  const auto is_given = [&](const char* key) { return device.dpdk.find(key) != std::string::npos; };
  return !device.interface.empty() ||
         (device.dpdk.starts_with("net_af_packet") &&
          std::ranges::none_of(std::array{",framesz=", ",blocksz=", ",framecnt="}, is_given));
}

std::string packet_ring_arguments(const config::DeviceSettings& device, unsigned frame_bytes,
                                  unsigned ports_left) {
  // The driver wants blocks that are whole slots, and the kernel blocks that are whole pages.
  constexpr unsigned kSlotAlignment = 512;
  const auto slots_per_block = static_cast<unsigned>(::sysconf(_SC_PAGESIZE) / kSlotAlignment);
  // Each port has a ring for each direction.
  const auto locked_bytes = [&](unsigned slots) {
    return size_t{2} * slots * frame_bytes * ports_left;
  };

  unsigned slots = kMostSlots;
  while (!can_lock_memory(locked_bytes(slots))) {
    if (slots <= std::max<unsigned>(kBurst, slots_per_block)) {
      throw abi::Error(ENOMEM, "its rings do not fit" + advice_for_locking(locked_bytes(slots)));
    }
    slots -= slots_per_block;
  }
  if (slots != kMostSlots) {
    spdlog::info("{}: the rings hold {} frames instead of {}, to fit `ulimit -l`", device.name,
                 slots, kMostSlots);
  }
  return fmt::format("framesz={},blocksz={},framecnt={}", frame_bytes,
                     frame_bytes * slots_per_block, slots);
}

}  // namespace urnic::dataplane
