// Protection, parent, thread and XRC domains.
#pragma once

#include <memory>

#include "provider/verbs/context.h"

namespace urnic::provider {

/// Counts the objects that depend on its owner, for dependencies that the daemon cannot check.
class UseCount {
 public:
  /// A reference may outlive the owner, as a domain can be unimported while it is in use.
  using Reference = std::shared_ptr<const void>;

  [[nodiscard]] Reference acquire() const { return token_; }
  [[nodiscard]] bool any() const { return token_.use_count() > 1; }

 private:
  Reference token_ = std::make_shared<char>();
};

/// A parent domain is another name for its protection domain, and has the same handle.
struct Pd : ibv_pd, ForkGeneration {
  static Pd& of(ibv_pd* pd) { return *static_cast<Pd*>(pd); }

  /// With a thread domain, the program promises that one thread at a time uses its queues.
  [[nodiscard]] bool is_single_threaded() const { return thread_domain != nullptr; }

  UseCount uses;
  UseCount::Reference protection_domain;
  UseCount::Reference thread_domain;
  LiveObject live{"protection domain"};
};

struct Xrcd : ibv_xrcd {
  abi::Handle handle = 0;
  LiveObject live{"XRC domain"};
};

}  // namespace urnic::provider
