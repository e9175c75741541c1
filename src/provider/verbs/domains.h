// Protection, parent, thread and XRC domains.
#pragma once

#include <atomic>
#include <memory>

#include "provider/verbs/context.h"

namespace urnic::provider {

/// Counts the objects that depend on one which the daemon does not know about.
class Users {
 public:
  using Claim = std::unique_ptr<std::atomic<int>, void (*)(std::atomic<int>*)>;

  static Claim none() { return {nullptr, nullptr}; }
  Claim claim() {
    ++count_;
    return {&count_, [](std::atomic<int>* count) { --*count; }};
  }
  [[nodiscard]] bool any() const { return count_ != 0; }

 private:
  std::atomic<int> count_ = 0;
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
