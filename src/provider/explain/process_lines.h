// Which of its explanations this process prints. The daemon of a run decides for all its processes.
// With any other daemon the process keeps its own count, and prints that as it exits.
#pragma once

#include <infiniband/verbs.h>

#include <string>

#include "abi/explanation.h"

namespace urnic::provider {

/// What URNIC_EXPLAIN says now.
abi::Verbosity verbosity();

struct Explanation {
  std::string line;
  abi::Weight weight = abi::Weight::kOrdinary;
  abi::Verbosity verbosity = provider::verbosity();
  bool is_known = false;  ///< the daemon's journal has it already
  const ibv_device* device = nullptr;
};

/// Sends the explanation to the daemon, and then follows the daemon's ruling.
void publish_explanation(const Explanation& explanation);
/// Prints the explanation, counts it, or keeps it in case the process fails.
void follow_ruling(const Explanation& explanation, abi::Ruling ruling);

}  // namespace urnic::provider
