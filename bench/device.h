// An open verbs device. The programs leave it to their exit to release what they make.
#pragma once

#include <infiniband/verbs.h>
#include <sys/mman.h>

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

  [[nodiscard]] ibv_mr* register_writable(void* start, size_t bytes) const {
    ibv_mr* region = ibv_reg_mr(pd, start, bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    check(region != nullptr, "register memory");
    return region;
  }

  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
};

/// Whole pages, already touched.
class Buffer {
 public:
  explicit Buffer(size_t bytes)
      : bytes_(bytes),
        start_(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    check(start_ != MAP_FAILED, "map a buffer");
    std::memset(start_, 1, bytes_);
  }

  /// Makes a region that the peer may write to.
  [[nodiscard]] ibv_mr* register_with(const Device& device) const {
    return device.register_writable(start_, bytes_);
  }

 private:
  size_t bytes_;
  void* start_;
};

}  // namespace bench
