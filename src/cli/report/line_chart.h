// Draws values over time as SVG. A chart stretches to any width while its text keeps its size.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/report/markup.h"
#include "cli/report/time_axis.h"

namespace urnic::cli {

struct LineChart {
  /// The style sheet has this many pairs of a colour and a dash pattern.
  static constexpr size_t kMaxLines = 6;

  struct Line {
    std::string name;
    std::vector<double> values;  ///< one for each column of the axis
    size_t style = 0;
  };
  /// A labelled rule at a value, or at a position on the axis.
  struct Rule {
    std::string label;
    double at;
  };
  struct Span {
    std::string label;
    double from;
    double to;
  };

  std::string title;
  std::string unit;
  std::vector<Line> lines;
  std::optional<Line> backdrop;  ///< a grey area behind the lines
  std::vector<Rule> levels;
  std::vector<Rule> events;
  std::optional<Span> highlight;
};

Markup draw_chart(const LineChart& chart, const TimeAxis& axis);

/// A chart without labels, for a cell of a table.
Markup draw_sparkline(const std::vector<double>& values, double top, const TimeAxis& axis);

}  // namespace urnic::cli
