// What other verbs need of the list of devices.
#pragma once

#include "provider/verbs/dispatch/stock_library.h"

namespace urnic::provider {

using DeviceLister = ibv_device** (*)(int* num_devices);

/// An ibv_get_device_list that uses this copy of libibverbs, whoever calls it. It is for a program
/// that has the library's functions from dlsym.
DeviceLister device_lister_for(StockLibrary& library);

/// As ibv_import_device, for a descriptor that can only be the daemon's. Throws abi::Error.
ibv_context* import_context(const StockLibrary& library, int cmd_fd);

}  // namespace urnic::provider
