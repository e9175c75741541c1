// The running daemon: the data plane, and the control socket in front of it.
#pragma once

#include <memory>

#include "config/config.h"

namespace urnic::ctrl {

class Daemon {
 public:
  /// Returns once programs can connect. Throws abi::Error.
  explicit Daemon(const config::Config& config);
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  /// Gives every device the operator's rules that `config` has for it. Throws abi::Error and
  /// changes none if any is refused.
  void reload_rules(const config::Config& config);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace urnic::ctrl
