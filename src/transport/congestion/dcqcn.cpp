#include "transport/congestion/dcqcn.h"

#include <cmath>

namespace urnic::transport {
namespace {

using namespace std::chrono_literals;

/// Alpha has this period too.
constexpr Time kDecreasePeriod = 50us;
constexpr double kAlphaGain = 1.0 / 32;
/// It must outlast the gaps between the CNPs for one queue, which a software peer makes long.
constexpr Time kIncreasePeriod = 500us;
/// That of the paper which introduced DCQCN (Zhu et al., SIGCOMM 2015).
constexpr Time kModelledIncreasePeriod = 55us;
constexpr uint32_t kFastRecoverySteps = 3;
/// Times the root of the target, this is its first step. Each further step is larger by as much.
/// The root suits any link's rate, and still lets a slow QP gain on a fast one.
constexpr double kStepFactor = 0.004;
/// On slower lines the periods stretch, because queues drain and marks arrive that much slower.
/// They do not follow a QP's own rate, since rivals get equal shares only with equal periods.
constexpr double kFullSpeedGbps = 10;
/// A sender this far below its limit is held back by something else, so a cut would miss it.
constexpr double kSlack = 0.75;

Time stretched(Time period, const CongestionSettings& settings) {
  return std::chrono::round<Time>(period * std::max(kFullSpeedGbps / settings.line_rate_gbps, 1.0));
}

}  // namespace

void Dcqcn::handle_cnp(const Line& line, Time now, double measured) {
  const CongestionSettings& settings = line.settings;
  advance(line, now);
  if (!limiting_) {
    limiting_ = true;
    alpha_ = 1;
    target_ = rate_ = std::min(measured, settings.line_rate_gbps);
  } else {
    const int64_t periods = (now - cut_at_) / stretched(kDecreasePeriod, settings);
    if (periods == 0) return;
    alpha_ = alpha_ * std::pow(1 - kAlphaGain, periods) + kAlphaGain;
    // A run of cuts answers one queue, so the target stays where the run began.
    if (increases_ != 0) target_ = rate_ = measured < kSlack * rate_ ? measured : rate_;
  }
  rate_ = std::max(rate_ * (1 - alpha_ / 2), settings.min_rate_gbps);
  target_ = std::max(target_, rate_);
  increases_ = 0;
  cut_at_ = now;
}

void Dcqcn::advance(const Line& line, Time now) {
  const Time period =
      stretched(line.is_modelled ? kModelledIncreasePeriod : kIncreasePeriod, line.settings);
  while (limiting_ && now - cut_at_ >= (increases_ + 1) * period) {
    if (++increases_ > kFastRecoverySteps) {
      target_ += (increases_ - kFastRecoverySteps) * kStepFactor * std::sqrt(target_);
    }
    rate_ = (rate_ + target_) / 2;
    limiting_ = rate_ < line.settings.line_rate_gbps;
  }
}

}  // namespace urnic::transport
