// Listing devices for a program that has libibverbs' functions from dlsym.
#pragma once

#include "provider/verbs/stock_library.h"

namespace urnic::provider {

using DeviceLister = ibv_device** (*)(int* num_devices);

/// An ibv_get_device_list that uses this copy of libibverbs, whoever calls it.
DeviceLister device_lister_for(StockLibrary& library);

}  // namespace urnic::provider
