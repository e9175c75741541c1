// Keeps one user from taking all of a socket's connections, and leaves some for operators.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "ctrl/socket/access.h"

namespace urnic::ctrl {

/// Thread-safe.
class Admissions {
 public:
  static constexpr unsigned kMostInAll = 4096;
  static constexpr unsigned kMostForUsers = 3072;
  static constexpr unsigned kMostForOneUser = 1024;

  /// A place that is held until the result goes. Throws EUSERS.
  std::shared_ptr<void> admit(const Client& client);

 private:
  std::mutex mutex_;
  unsigned all_ = 0;
  std::map<uid_t, unsigned> by_user_;
};

}  // namespace urnic::ctrl
