#include "provider/memory/populate.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>

#include "abi/error.h"
#include "provider/memory/memory_map.h"

namespace urnic::provider {
namespace {

/// For kernels before 5.14, which cannot populate a range. Their pages fault in when first used.
bool is_listed_in_maps(uint64_t start, uint64_t end, bool writable) {
  const std::optional<std::vector<Area>> areas = areas_in({start, end});
  if (!areas) return true;
  const int needed = PROT_READ | (writable ? PROT_WRITE : 0);
  for (const Area& area : *areas) {
    if (area.range.start > start || (area.protection & needed) != needed) return false;
    start = area.range.end;
  }
  return start >= end;
}

}  // namespace

void populate(uint64_t address, uint64_t length, bool writable) {
  if (length > UINT64_MAX - address) {
    throw abi::Error(EINVAL, "the range runs past the end of the address space");
  }
  static const bool can_populate = ::madvise(nullptr, 0, MADV_POPULATE_READ) == 0;
  const uint64_t start = address - address % ::getpagesize();
  const uint64_t end = address + length;
  const int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  if (can_populate
          ? TEMP_FAILURE_RETRY(::madvise(reinterpret_cast<void*>(start), end - start, advice)) == 0
          : is_listed_in_maps(start, end, writable)) {
    return;
  }
  char reason[128];
  std::snprintf(reason, sizeof(reason),
                "the %" PRIu64 " bytes at %#" PRIx64 " are not all mapped and %s", length, address,
                writable ? "writable" : "readable");
  throw abi::Error(EFAULT, reason);
}

}  // namespace urnic::provider
