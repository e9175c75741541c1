// The horizontal axis that all plots share. It shows the busy period, with its long idle gaps cut
// out, in columns of one or more steps. A position runs from 0 at the left to 1 at the right.
#pragma once

#include <string>
#include <vector>

#include "cli/client/control_client.h"

namespace urnic::cli {

class TimeAxis {
 public:
  struct Tick {
    double position;
    std::string label;
  };

  TimeAxis(const Json& data, size_t max_columns);

  [[nodiscard]] bool is_empty() const { return steps_.empty(); }
  [[nodiscard]] size_t columns() const {
    return (steps_.size() + steps_per_column_ - 1) / steps_per_column_;
  }
  [[nodiscard]] double column_ns() const { return steps_per_column_ * step_ns_; }
  /// The fabric time that the labels call zero.
  [[nodiscard]] double origin_ns() const { return steps_.front() * step_ns_; }
  /// Where the column begins. One past the last is at 1.
  [[nodiscard]] double column_position(size_t column) const;
  [[nodiscard]] std::string column_label(size_t column) const;
  /// A time that is cut out is at its cut.
  [[nodiscard]] double position_of(double nanoseconds) const;
  [[nodiscard]] std::vector<double> cuts() const;
  [[nodiscard]] std::vector<Tick> ticks() const;
  /// That of the labels.
  [[nodiscard]] const char* unit() const;

  // One value for each column, from a field of the samples of a port or a flow.
  [[nodiscard]] std::vector<double> sums(const Json& owner, const char* field) const;
  [[nodiscard]] std::vector<double> peaks(const Json& owner, const char* field) const;
  /// The sums for each nanosecond, times `factor`.
  [[nodiscard]] std::vector<double> rates(const Json& owner, const char* field,
                                          double factor) const;

 private:
  [[nodiscard]] std::vector<double> fold(const Json& owner, const char* field,
                                         double (*combine)(double, double)) const;
  [[nodiscard]] bool follows_cut(size_t index) const {
    return index > 0 && steps_[index] != steps_[index - 1] + 1;
  }
  [[nodiscard]] double unit_ns() const;
  [[nodiscard]] std::string label(double since_origin_ns, double precision_ns) const;

  double step_ns_;
  std::vector<uint64_t> steps_;  ///< those that are shown
  size_t steps_per_column_ = 1;
};

/// The least of 1, 2 and 5 times a power of ten that is at least `value`.
double round_number_above(double value);

}  // namespace urnic::cli
