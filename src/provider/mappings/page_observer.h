// What the program's changes to registered pages tell the checker, which is a layer above.
#pragma once

#include "provider/bare/range.h"

namespace urnic::provider {

/// The calls are made under the MemoryLock, and perhaps within the allocator.
class PageObserver {
 public:
  /// The pages may be about to go, or to become unreadable or read-only.
  virtual void will_change(Range pages) = 0;
  /// The keys of the pages no longer reach what the program has at these addresses.
  virtual void lost(Range pages) = 0;

 protected:
  ~PageObserver() = default;
};

/// Null unless the checker is on. It is set as the shim is loaded.
inline constinit PageObserver* page_observer = nullptr;

}  // namespace urnic::provider
