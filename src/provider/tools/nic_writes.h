// The daemon writes to the program's memory from outside, where Valgrind cannot see it. So bytes
// count as initialised from the moment at which the NIC is allowed to write them.
#pragma once

#include <infiniband/verbs.h>

#include <mutex>
#include <span>
#include <unordered_map>

#include "abi/commands.h"

namespace urnic::provider::tools {

/// For the regions of one context that are in the program's own memory. Thread-safe.
class NicWrites {
 public:
  /// Marks the region's bytes if peers may write them.
  void add_region(uint32_t key, const abi::RegisterRegion& region);
  void remove_region(uint32_t key);
  /// Marks the buffers of a receive, a READ or an atomic.
  void expect(std::span<const ibv_sge> buffers);

 private:
  std::mutex mutex_;
  std::unordered_map<uint32_t, abi::RegisterRegion> regions_;
};

}  // namespace urnic::provider::tools
