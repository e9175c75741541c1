// Listing, opening and closing devices. The daemon's come after those of the stock library.

#include <cstdio>
#include <cstring>
#include <list>

#include "abi/device_numbers.h"
#include "abi/socket.h"
#include "provider/daemon/guards.h"
#include "provider/verbs/context.h"

namespace urnic::provider {
namespace {

struct Device : ibv_device {
  /// libmlx5 and libefa recognise their own devices by what follows the public structure.
  std::array<uint8_t, 256> zeros{};
  uint64_t guid = 0;
  uint32_t position = 0;
  std::string socket_path;
};

/// Its address, in a slot that the stock library does not use, is what marks a device as ours.
void mark(ibv_context* /*context*/) {}

/// Devices are never freed: librdmacm compares them by address from one listing to the next.
Device* device_for(const abi::ListDevices::Device& listed, uint32_t position,
                   const std::string& socket_path) {
  static std::mutex mutex;
  static auto& known = *new std::list<Device>;
  const std::scoped_lock lock(mutex);
  const char* name = listed.name.data();
  for (Device& device : known) {
    if (device.guid == listed.guid && device.position == position &&
        device.socket_path == socket_path && std::strcmp(device.name, name) == 0) {
      return &device;
    }
  }
  Device& device = known.emplace_back();
  device._ops._dummy2 = mark;
  device.node_type = IBV_NODE_CA;
  device.transport_type = IBV_TRANSPORT_IB;
  std::snprintf(device.name, sizeof(device.name), "%.63s", name);
  std::snprintf(device.dev_name, sizeof(device.dev_name), "uverbs%u", abi::uverbs_number(position));
  std::snprintf(device.dev_path, sizeof(device.dev_path), "/sys/class/infiniband_verbs/uverbs%u",
                abi::uverbs_number(position));
  std::snprintf(device.ibdev_path, sizeof(device.ibdev_path), "/sys/class/infiniband/%.63s", name);
  device.guid = listed.guid;
  device.position = position;
  device.socket_path = socket_path;
  return &device;
}

void add_daemon_devices(std::vector<ibv_device*>& devices) {
  const std::string path = abi::socket_path_from_environment();
  try {
    const abi::ListDevices::Reply list = Connection(path).call(abi::ListDevices{});
    for (uint32_t i = 0; i < list.count; ++i)
      devices.push_back(device_for(list.devices.at(i), i, path));
  } catch (const abi::Error& error) {
    static std::atomic<bool> said = false;
    if (said.exchange(true)) return;
    std::fprintf(stderr, "urnic: no devices: %s\n", error.what());
  }
}

}  // namespace

bool is_ours(const ibv_device* device) { return device->_ops._dummy2 == mark; }

}  // namespace urnic::provider

using namespace urnic::provider;

// The stock library's list is kept in the slot before ours, so that the two are freed together.
ibv_device** ibv_get_device_list(int* num_devices) {
  if (num_devices != nullptr) *num_devices = 0;
  return object_or_null("get_device_list", [&] {
    int count = 0;
    ibv_device** others = [&] {
      const KernelView kernel_view;
      return URNIC_STOCK(ibv_get_device_list)(&count);
    }();
    std::vector<ibv_device*> devices{reinterpret_cast<ibv_device*>(others)};
    if (others != nullptr) devices.insert(devices.end(), others, others + count);
    add_daemon_devices(devices);
    if (num_devices != nullptr) *num_devices = static_cast<int>(devices.size()) - 1;
    auto* list = new ibv_device* [devices.size() + 1] {};
    std::ranges::copy(devices, list);
    return list + 1;
  });
}

void ibv_free_device_list(ibv_device** list) {
  if (list == nullptr) return;
  --list;
  if (auto* others = reinterpret_cast<ibv_device**>(*list)) {
    URNIC_STOCK(ibv_free_device_list)(others);
  }
  delete[] list;
}

__be64 ibv_get_device_guid(ibv_device* device) {
  URNIC_FORWARD(device, ibv_get_device_guid, device);
  return static_cast<Device*>(device)->guid;
}

int ibv_get_device_index(ibv_device* device) {
  URNIC_FORWARD(device, ibv_get_device_index, device);
  return static_cast<int>(urnic::abi::device_index(static_cast<Device*>(device)->position));
}

ibv_context* ibv_open_device(ibv_device* device) {
  URNIC_FORWARD(device, ibv_open_device, device);
  return object_or_null("open_device", [&] {
    return &(new Context(device, static_cast<Device*>(device)->socket_path))->context;
  });
}

int ibv_close_device(ibv_context* context) {
  URNIC_FORWARD(context, ibv_close_device, context);
  delete &Context::of(context);
  return 0;
}
