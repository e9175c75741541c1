// Listing, opening and closing devices. The daemon's come after those of the stock library.

#include "provider/verbs/device/devices.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <utility>

#include "abi/device_numbers.h"
#include "abi/import_commands.h"
#include "abi/process_limits.h"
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
  /// The copy of libibverbs that gets the verbs which the shim lacks.
  const StockLibrary* library = nullptr;
};

/// This function's address, in a slot that the stock library does not use, marks a device as ours.
void mark(ibv_context* /*context*/) {}

/// Devices are never freed: librdmacm compares them by address from one listing to the next.
Device* device_for(const abi::ListDevices::Device& listed, uint32_t position,
                   const std::string& socket_path, const StockLibrary& library) {
  static std::mutex mutex;
  static auto& known = *new std::list<Device>;
  const std::scoped_lock lock(mutex);
  const char* name = listed.name.data();
  for (Device& device : known) {
    if (device.guid == listed.guid && device.position == position && device.library == &library &&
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
  device.library = &library;
  return &device;
}

void add_daemon_devices(std::vector<ibv_device*>& devices, const StockLibrary& library) {
  const std::string path = abi::socket_path_from_environment();
  try {
    const abi::ListDevices::Reply list = Connection(path).call(abi::ListDevices{});
    for (uint32_t i = 0; i < list.count; ++i)
      devices.push_back(device_for(list.devices.at(i), i, path, library));
  } catch (const abi::Error& error) {
    static std::atomic<bool> said = false;
    if (said.exchange(true)) return;
    std::fprintf(stderr, "urnic: no devices: %s\n", abi::text_with_limit(error).c_str());
  }
}

ibv_context* open_context(Device& device, int imported_fd = -1) {
  auto context = std::make_unique<Context>(&device, device.socket_path, imported_fd);
  context->priv = device.library->empty_driver();
  tools::annotate(*context);
  return &context.release()->context;
}

/// A list is a block from malloc, as the stock library's are: ibv_free_device_list also gets lists
/// that drivers have made.
struct FreeDeviceList {
  void operator()(ibv_device** list) const { ibv_free_device_list(list); }
};
using DeviceList = std::unique_ptr<ibv_device*[], FreeDeviceList>;

/// Null if the kernel has no RDMA.
DeviceList list_kernel_devices(StockLibrary& library) {
  const KernelView kernel_view;
  const auto stock = URNIC_STOCK(library, ibv_get_device_list);
  return DeviceList(stock != nullptr ? stock(nullptr) : nullptr);
}

ibv_device** list_devices(StockLibrary& library, int* num_devices) {
  if (num_devices != nullptr) *num_devices = 0;
  return object_or_null("get_device_list", [&] {
    DeviceList kernel_list = list_kernel_devices(library);
    std::vector<ibv_device*> devices;
    while (kernel_list && kernel_list[devices.size()] != nullptr) {
      library.adopt(devices.emplace_back(kernel_list[devices.size()]));
    }
    if (!KernelView::is_active()) add_daemon_devices(devices, library);

    auto* list = static_cast<ibv_device**>(std::calloc(devices.size() + 1, sizeof(void*)));
    if (list == nullptr) throw std::bad_alloc();
    std::ranges::copy(devices, list);
    // The references to the kernel's devices pass to the new list.
    std::free(kernel_list.release());
    if (num_devices != nullptr) *num_devices = static_cast<int>(devices.size());
    return list;
  });
}

/// This many copies of libibverbs can each have a lister of their own. Further copies share the
/// exported function, which guesses the copy from its caller.
constexpr size_t kDeviceListers = 16;
std::array<std::atomic<StockLibrary*>, kDeviceListers> libraries_of_listers;

template <size_t... kNumbers>
constexpr std::array<DeviceLister, kDeviceListers> make_listers(std::index_sequence<kNumbers...>) {
  return {[](int* num_devices) {
    return list_devices(*libraries_of_listers[kNumbers], num_devices);
  }...};
}

}  // namespace

bool is_ours(const ibv_device* device) { return device->_ops._dummy2 == mark; }

ibv_context* import_context(const StockLibrary& library, int cmd_fd) {
  const std::string path = abi::socket_path_from_environment();
  Connection connection(path);
  const abi::DeviceName name = connection.call(abi::FindContext{}, std::array{cmd_fd}).device;
  const abi::ListDevices::Reply list = connection.call(abi::ListDevices{});
  for (uint32_t i = 0; i < list.count; ++i) {
    if (abi::text_in(list.devices.at(i).name) == abi::text_in(name)) {
      return open_context(*device_for(list.devices.at(i), i, path, library), cmd_fd);
    }
  }
  throw abi::Error(ENODEV, "the daemon no longer lists the context's device");
}

DeviceLister device_lister_for(StockLibrary& library) {
  if (library.number() >= kDeviceListers) return ibv_get_device_list;
  libraries_of_listers[library.number()] = &library;
  return make_listers(std::make_index_sequence<kDeviceListers>())[library.number()];
}

}  // namespace urnic::provider

using namespace urnic::provider;

ibv_device** ibv_get_device_list(int* num_devices) {
  return list_devices(StockLibrary::of_caller(__builtin_return_address(0)), num_devices);
}

void ibv_free_device_list(ibv_device** list) {
  if (list == nullptr) return;
  ibv_device** end = list;
  while (*end != nullptr) ++end;
  *std::remove_if(list, end, [](const ibv_device* device) { return is_ours(device); }) = nullptr;
  if (list[0] == nullptr) return std::free(list);
  URNIC_FORWARD(list[0], ibv_free_device_list, list);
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
  return object_or_null("open_device", [&] { return open_context(*static_cast<Device*>(device)); });
}

int ibv_close_device(ibv_context* context) {
  URNIC_FORWARD(context, ibv_close_device, context);
  delete &Context::of(context);
  if (observer != nullptr) observer->closed();
  return 0;
}
