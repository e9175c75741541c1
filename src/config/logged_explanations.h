// The values of `log_explanations`.
#pragma once

#include <cstdint>

namespace urnic::config {

enum class LoggedExplanations : uint8_t {
  kAll,
  kUnseen,  ///< The log and the programs share a terminal, so each line goes to one of them.
  kOnce,    ///< The same for the programs of one run, among which each cause is shown once.
  kOnly,    ///< The log has every line of one run, and its programs print none.
};

}  // namespace urnic::config
