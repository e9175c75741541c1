#include "dataplane/dpdk/zero_copy.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <string_view>

#include "abi/error.h"
#include "dataplane/dpdk/machine.h"

namespace urnic::dataplane {
namespace {

// A ring has 2 to the power of `rsize` slots. The driver refills it with no fewer than 32 buffers.
constexpr unsigned kLeastRingOrder = 5;
constexpr unsigned kDefaultRingOrder = 10;
constexpr unsigned kMostRingOrder = 14;

/// Empty if the key is not given. As for the driver, the last value counts.
std::string_view device_argument(const config::DeviceSettings& device, std::string_view key) {
  const std::string prefix = fmt::format(",{}=", key);
  const size_t start = device.dpdk.rfind(prefix);
  if (start == std::string::npos) return {};
  const std::string_view rest = std::string_view(device.dpdk).substr(start + prefix.size());
  return rest.substr(0, rest.find(','));
}

/// The driver looks for its words anywhere in a value.
bool argument_has(const config::DeviceSettings& device, std::string_view key,
                  std::string_view word) {
  return device_argument(device, key).find(word) != std::string_view::npos;
}

unsigned ring_order(const config::DeviceSettings& device) {
  const std::string_view text = device_argument(device, "rsize");
  unsigned order = kDefaultRingOrder;
  std::from_chars(text.data(), text.data() + text.size(), order);
  return order;
}

}  // namespace

bool asks_for_zero_copy(const config::DeviceSettings& device) {
  return argument_has(device, "zero-copy", "yes");
}

unsigned buffers_in_zero_copy_rings(const config::DeviceSettings& device) {
  return 2U << std::min(ring_order(device), kMostRingOrder);
}

bool uses_zero_copy(const config::Settings& settings) {
  const auto device = std::ranges::find_if(settings.devices, asks_for_zero_copy);
  if (device == settings.devices.end()) return false;
  const auto refusal = [&](const std::string& reason) {
    return abi::Error(EINVAL, fmt::format("{} cannot use zero-copy: {}", device->name, reason));
  };
  if (argument_has(*device, "role", "server") || argument_has(*device, "role", "master")) {
    throw refusal("only a memif client can; move `zero-copy=yes` to the client's end");
  }
  if (const unsigned order = ring_order(*device);
      order < kLeastRingOrder || order > kMostRingOrder) {
    throw refusal(fmt::format("its `rsize` is {}; choose one from {} to {}", order, kLeastRingOrder,
                              kMostRingOrder));
  }
  // The driver takes every buffer to be in DPDK's first memory file, and closes DPDK's descriptor
  // of that file. So DPDK can neither add huge pages afterwards, nor share the file again.
  if (settings.huge_pages == config::HugePages::kAlways) {
    throw refusal("the driver cannot share huge pages safely; set huge_pages = \"auto\"");
  }
  for (const config::DeviceSettings& other : settings.devices) {
    if (&other == &*device) continue;
    if (asks_for_zero_copy(other) || other.dpdk.find("virtio_user") != std::string::npos ||
        pci_address_in(other.dpdk)) {
      throw refusal(fmt::format(
          "{} must share DPDK's memory too; give it a daemon of its own, or remove `zero-copy=yes`",
          other.name));
    }
  }
  return true;
}

}  // namespace urnic::dataplane
