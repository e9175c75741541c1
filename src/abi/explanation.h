// What the shim and the daemon agree on when they explain a failure.
#pragma once

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace urnic::abi {

inline constexpr const char* kExplainVariable = "URNIC_EXPLAIN";
/// Set by `urnic run --netns` if its namespace has no user but root. It holds the reason.
inline constexpr const char* kOneUserVariable = "URNIC_ONE_USER";

/// Whether an errno is an answer, such as "nothing yet", and no failure.
constexpr bool is_routine(int error) {
  return error == EAGAIN || error == EINTR || error == ENODATA || error == EISCONN;
}

/// "`verb`: `reason`", unless the reason already starts with the verb.
inline std::string line_for(std::string_view verb, std::string_view reason) {
  return std::string(reason.starts_with(verb) ? "" : std::string(verb) + ": ").append(reason);
}

/// Lets a burst of lines through, and then one for each interval.
class LineLimit {
 public:
  using Clock = std::chrono::steady_clock;

  constexpr LineLimit(int burst, Clock::duration interval) : burst_(burst), interval_(interval) {}

  bool admit(Clock::time_point now = Clock::now()) {
    const Clock::time_point paid_until = std::max(paid_until_, now) + interval_;
    if (paid_until > now + burst_ * interval_) {
      ++withheld_;
      return false;
    }
    paid_until_ = paid_until;
    return true;
  }
  /// How many were refused since this was last asked.
  uint64_t take_withheld() { return std::exchange(withheld_, 0); }

 private:
  int burst_;
  Clock::duration interval_;
  Clock::time_point paid_until_{};
  uint64_t withheld_ = 0;
};

}  // namespace urnic::abi
