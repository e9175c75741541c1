// A stack as a process described it, and the frames that a report shows for it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/check/module.h"

namespace urnic::cli {

struct ReturnAddress {
  std::shared_ptr<Module> module;  ///< null for code that is in no file
  uint64_t address;
};

struct CallStack {
  /// Drops the C library's calls that start a program or a thread. It reads no symbols.
  void drop_startup_calls();
  /// Reads symbols. An inlined function has a frame of its own, and nothing follows `main`.
  [[nodiscard]] std::vector<Frame> frames() const;

  std::string title;
  std::vector<ReturnAddress> calls;  ///< the innermost first
};

}  // namespace urnic::cli
