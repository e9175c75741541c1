// An open verbs device. The programs leave it to their exit to release what they make.
#pragma once

#include <infiniband/verbs.h>

#include <string_view>

#include "program.h"

namespace bench {

inline constexpr uint8_t kPort = 1;

struct Device {
  explicit Device(const char* name) {
    ibv_device** list = ibv_get_device_list(nullptr);
    for (ibv_device** each = list; each != nullptr && *each != nullptr; ++each) {
      if (std::string_view(ibv_get_device_name(*each)) != name) continue;
      context = ibv_open_device(*each);
      check(context != nullptr, "open a device");
    }
    if (context == nullptr) fail("find urnic0 and urnic1", "run this under `urnic run`");
    ibv_free_device_list(list);
    pd = ibv_alloc_pd(context);
    check(pd != nullptr, "allocate a protection domain");
  }

  [[nodiscard]] ibv_gid gid(int index) const {
    ibv_gid gid{};
    check(ibv_query_gid(context, kPort, index, &gid) == 0, "read a GID");
    return gid;
  }

  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
};

}  // namespace bench
