// `urnic top`: the rates of devices and queue pairs, from the difference between two samples.
#pragma once

#include <cstdint>

#include "cli/commands.h"

namespace urnic::cli {

struct TopOptions {
  std::string device;  ///< empty for every device
  std::optional<uint32_t> qp;
  double interval_seconds = 1;
  std::optional<uint32_t> count;
  std::optional<uint32_t> limit;
};

void show_top(const QueryOptions& query, const TopOptions& options);

}  // namespace urnic::cli
