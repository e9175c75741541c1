#include "cli/report/time_axis.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cli/report/report_data.h"

namespace urnic::cli {

double round_number_above(double value) {
  const double power = std::pow(10, std::floor(std::log10(value)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= value) return factor * power;
  }
  return 10 * power;
}

TimeAxis::TimeAxis(const Json& data, size_t max_columns) : step_ns_(number_at(data, "step_ns")) {
  const auto busy = data.at("busy_steps").get<std::vector<uint64_t>>();
  // The shortest gaps stay, for as long as they do not outweigh the traffic.
  std::vector<uint64_t> gaps;
  for (size_t i = 1; i < busy.size(); ++i) gaps.push_back(busy[i] - busy[i - 1] - 1);
  std::ranges::sort(gaps);
  uint64_t longest_kept = busy.size() / 4 + 2;
  for (uint64_t idle = 0; const uint64_t gap : gaps) {
    idle += gap;
    if (idle > 2 * busy.size()) longest_kept = std::min(longest_kept, gap - 1);
  }
  for (const uint64_t step : busy) {
    if (!steps_.empty() && step - steps_.back() - 1 <= longest_kept) {
      while (steps_.back() + 1 < step) steps_.push_back(steps_.back() + 1);
    }
    steps_.push_back(step);
  }
  steps_per_column_ = std::max<size_t>(1, (steps_.size() + max_columns - 1) / max_columns);
}

double TimeAxis::column_position(size_t column) const {
  return std::min(1.0, 1.0 * column * steps_per_column_ / steps_.size());
}

std::string TimeAxis::column_label(size_t column) const {
  const double time = steps_[column * steps_per_column_] * step_ns_ - origin_ns();
  return fmt::format("{} {}", label(time, step_ns_), unit());
}

double TimeAxis::position_of(double nanoseconds) const {
  const double step = nanoseconds / step_ns_;
  const auto found = std::ranges::lower_bound(steps_, static_cast<uint64_t>(step));
  const double within = found == steps_.end() ? 0 : std::max(0.0, step - *found);
  return (found - steps_.begin() + within) / steps_.size();
}

std::vector<double> TimeAxis::cuts() const {
  std::vector<double> positions;
  for (size_t index = 0; index < steps_.size(); ++index) {
    if (follows_cut(index)) positions.push_back(1.0 * index / steps_.size());
  }
  return positions;
}

std::vector<TimeAxis::Tick> TimeAxis::ticks() const {
  constexpr double kMostTicks = 9;
  const double spacing = round_number_above(steps_.size() * step_ns_ / kMostTicks);
  std::vector<Tick> ticks;
  const auto offer = [&](double time, double precision) {
    const double position = position_of(origin_ns() + time);
    if (ticks.empty() || position - ticks.back().position > 0.95 / kMostTicks) {
      ticks.push_back({position, label(time, precision)});
    }
  };
  for (size_t index = 0; index < steps_.size(); ++index) {
    const double start = steps_[index] * step_ns_ - origin_ns();
    if (follows_cut(index)) offer(start, spacing / 10);
    for (auto multiple = static_cast<uint64_t>(std::ceil(start / spacing));
         multiple * spacing < start + step_ns_; ++multiple) {
      offer(multiple * spacing, spacing);
    }
  }
  return ticks;
}

double TimeAxis::unit_ns() const {
  const double span = (steps_.back() + 1) * step_ns_ - origin_ns();
  return span >= 2e9 ? 1e9 : span >= 2e6 ? 1e6 : 1e3;
}

const char* TimeAxis::unit() const {
  return unit_ns() == 1e9 ? "s" : unit_ns() == 1e6 ? "ms" : "µs";
}

std::string TimeAxis::label(double since_origin_ns, double precision_ns) const {
  const int decimals = std::max(0.0, std::ceil(std::log10(unit_ns() / precision_ns) - 1e-9));
  return fmt::format("{:.{}f}", since_origin_ns / unit_ns(), since_origin_ns == 0 ? 0 : decimals);
}

std::vector<double> TimeAxis::fold(const Json& owner, const char* field,
                                   double (*combine)(double, double)) const {
  const Json& steps = owner.at("samples").at("step");
  const Json& values = owner.at("samples").at(field);
  std::vector<double> result(columns());
  for (size_t i = 0; i < steps.size(); ++i) {
    const auto [found, end] =
        std::equal_range(steps_.begin(), steps_.end(), steps[i].get<uint64_t>());
    if (found == end) continue;
    double& column = result[(found - steps_.begin()) / steps_per_column_];
    column = combine(column, values.at(i).get<double>());
  }
  return result;
}

std::vector<double> TimeAxis::sums(const Json& owner, const char* field) const {
  return fold(owner, field, [](double one, double other) { return one + other; });
}

std::vector<double> TimeAxis::peaks(const Json& owner, const char* field) const {
  return fold(owner, field, [](double one, double other) { return std::max(one, other); });
}

std::vector<double> TimeAxis::rates(const Json& owner, const char* field, double factor) const {
  std::vector<double> values = sums(owner, field);
  for (size_t column = 0; column < values.size(); ++column) {
    const size_t steps = std::min(steps_per_column_, steps_.size() - column * steps_per_column_);
    values[column] *= factor / (steps * step_ns_);
  }
  return values;
}

}  // namespace urnic::cli
