// The reasons for failures, on the program's standard error if URNIC_EXPLAIN asks for them.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <exception>

#include "abi/error.h"

namespace urnic::provider {

class Connection;

/// From now on, the daemon's exit is not reported as a failure, since the daemon ends with its run.
void expect_daemon_to_stop();

/// Explains the exception, sets errno for it and returns that.
int report(const char* verb, const std::exception& error) noexcept;

/// Fetches and prints the daemon's explanations for the connection's context. It keeps errno.
[[gnu::cold]] void fetch_explanations(Connection& connection) noexcept;

/// Refuses the posts to one queue, where an exception would cost too much.
class PostRefuser {
 public:
  /// `number` is that of the QP, if the queue has one.
  void name(const ibv_context* context, const char* verb, uint32_t number = 0) {
    device_ = context->device;
    verb_ = verb;
    number_ = number;
  }

  /// Explains the error and returns it. A program may try again until there is room, so the same
  /// reason is not given twice running.
  [[gnu::cold, gnu::format(printf, 3, 4)]] int operator()(int error, const char* format,
                                                          ...) noexcept;

 private:
  const ibv_device* device_ = nullptr;
  const char* verb_ = "post";
  uint32_t number_ = 0;
  std::atomic<const char*> last_format_ = nullptr;
};

}  // namespace urnic::provider
