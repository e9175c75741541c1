// Protection, parent, thread and XRC domains.
#pragma once

#include <memory>

#include "provider/verbs/context.h"

namespace urnic::provider {

/// Counts the objects that depend on one which the daemon does not know about.
class Users {
 public:
  /// It may outlive what it is a claim on, as a domain can be unimported while it is in use.
  using Claim = std::shared_ptr<const void>;

  static Claim none() { return nullptr; }
  [[nodiscard]] Claim claim() const { return token_; }
  [[nodiscard]] bool any() const { return token_.use_count() > 1; }

 private:
  Claim token_ = std::make_shared<char>();
};

/// A parent domain is another name for its protection domain, and has the same handle.
struct Pd : ibv_pd, ForkGeneration {
  static Pd& of(ibv_pd* pd) { return *static_cast<Pd*>(pd); }

  /// With a thread domain, the program promises that one thread at a time uses its queues.
  [[nodiscard]] bool is_single_threaded() const { return thread_domain != nullptr; }

  Users users;
  Users::Claim protection_domain = Users::none();
  Users::Claim thread_domain = Users::none();
};

struct Xrcd : ibv_xrcd {
  abi::Handle handle = 0;
};

}  // namespace urnic::provider
