#include "provider/bare/populate.h"

#include <cinttypes>
#include <cstdio>

#include "abi/error.h"
#include "provider/bare/bare_memory.h"
#include "provider/bare/memory_map.h"

namespace urnic::provider {
namespace {

/// Linux before 5.14 cannot populate pages, so there they fault in when first used.
bool fault_in(Range pages, bool writable) {
  static const bool can_populate = advise_pages({}, MADV_POPULATE_READ) == 0;
  if (!can_populate) return true;
  long result = -EINTR;
  while (result == -EINTR) {
    result = advise_pages(pages, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
  }
  return result == 0;
}

bool is_usable(Range pages, bool writable, bool touches_anonymous) {
  const int needed = PROT_READ | (writable ? PROT_WRITE : 0);
  AreaReader areas(pages);
  while (const Area* area = areas.next()) {
    if (area->range.start > pages.start || (area->protection & needed) != needed) return false;
    const bool is_anonymous =
        area->backing == Area::Backing::kAnonymous || area->backing == Area::Backing::kPageFile;
    if ((touches_anonymous || !is_anonymous) && !fault_in(area->range.within(pages), writable)) {
      return false;
    }
    pages.start = area->range.end;
  }
  // Without /proc, only faulting the pages in shows whether they are mapped.
  return pages.is_empty() || (areas.has_failed() && fault_in(pages, writable));
}

void require_usable(uint64_t address, uint64_t length, bool writable, bool touches_anonymous) {
  if (length > UINT64_MAX - page_size() - std::min(address, UINT64_MAX - page_size())) {
    throw abi::Error(EINVAL, "the range runs past the end of the address space");
  }
  if (is_usable(pages_touched(address, length), writable, touches_anonymous)) return;
  char reason[128];
  std::snprintf(reason, sizeof(reason),
                "the %" PRIu64 " bytes at %#" PRIx64 " are not all mapped and %s", length, address,
                writable ? "writable" : "readable");
  throw abi::Error(EFAULT, reason);
}

}  // namespace

void populate(uint64_t address, uint64_t length, bool writable) {
  require_usable(address, length, writable, true);
}

void check_pages(uint64_t address, uint64_t length, bool writable) {
  require_usable(address, length, writable, false);
}

}  // namespace urnic::provider
