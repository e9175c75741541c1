// DCQCN's reaction point: the rate at which one queue pair may send. It has no timers. Whoever
// asks for the rate brings it up to date.
#pragma once

#include "transport/congestion/congestion_settings.h"
#include "transport/timeouts.h"

namespace urnic::transport {

/// Rates are in Gb/s, which is bits per nanosecond.
class Dcqcn {
 public:
  struct Line {
    const CongestionSettings& settings;
    bool is_modelled;  ///< no timer and no CNP is then late, so the control loop can be tight
  };

  /// False until the first CNP, and again once the rate has recovered.
  [[nodiscard]] bool is_limiting() const { return limiting_; }
  [[nodiscard]] double rate() const { return rate_; }

  /// `measured` is the rate that is really being sent, or more if that is unknown.
  void handle_cnp(const Line& line, Time now, double measured);
  void advance(const Line& line, Time now);

 private:
  bool limiting_ = false;
  uint32_t increases_ = 0;  ///< since the last cut
  double rate_ = 0;
  double target_ = 0;
  double alpha_ = 1;
  Time cut_at_{};
};

}  // namespace urnic::transport
