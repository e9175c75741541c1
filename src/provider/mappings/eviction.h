// Saves pinned pages from a call that is about to unmap, replace or drop them. Their keys go on
// reaching the old pages, and the program may reuse the addresses.
#pragma once

#include "provider/memory/daemon_view.h"
#include "provider/memory/huge_pages.h"

namespace urnic::provider {

enum class Loss : uint8_t {
  kMapping,       ///< the pages will be unmapped or replaced
  kAnyMapping,    ///< the same, by a call that does not mind what is mapped there
  kPrivatePages,  ///< private pages will be dropped, unless they are locked
  kAllPrivatePages,
  kFilePages,  ///< shared pages will be removed from their file
  kAccess,     ///< shared pages may go out of reach, so they get a second mapping
};

/// Construct this before the program's call. Unless the call succeeds and `commit` follows, the
/// destructor puts the pages back.
class Eviction {
 public:
  Eviction(PageTable& table, DaemonHold& hold, Range pages, Loss loss);
  Eviction(const Eviction&) = delete;
  Eviction& operator=(const Eviction&) = delete;
  ~Eviction();

  void commit();

 private:
  struct Saved {
    Span* span;
    uint64_t address = span->pages.start;
    Range aside{};            ///< empty if the pages need no address, or could not be kept
    bool is_taken = false;    ///< they are no longer at their own address
    bool is_rescued = false;  ///< `aside` belongs to `huge_pages_`
  };

  [[nodiscard]] bool affects(const Span& span) const;
  void save(Span& span);

  PageTable& table_;
  Range pages_;
  Loss loss_;
  BareVector<Saved> saved_;
  HugePageRescue huge_pages_{pages_};
};

}  // namespace urnic::provider
