#include "cli/report/plots.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <set>

#include "cli/report/line_chart.h"
#include "cli/report/ranking.h"
#include "cli/report/report_data.h"
#include "report/units.h"

namespace urnic::cli {
namespace {

constexpr size_t kPlotColumns = 200;
constexpr size_t kMostEvents = 20;
/// A line lower than this share of the highest would lie on the axis.
constexpr double kVisibleShare = 0.05;

class Plots {
 public:
  explicit Plots(const Json& data) : data_(data), axis_(data, kPlotColumns) {}

  Markup make() && {
    if (axis_.is_empty()) return Markup("<p>The fabric carried nothing to plot.</p>");
    add_note();
    add_flow_rates();
    const std::string per_column = "in each " + report::format_time(axis_.column_ns());
    add_ports({.title = "Link use", .unit = "% of the time sending"}, "No port sent.",
              [&](const Json& port) { return axis_.rates(port, "tx_busy_ns", 100); });
    add_ports({.title = "Queue depth", .unit = "KiB at its peak", .levels = ecn_levels()},
              "No frame had to wait.", [&](const Json& port) {
                std::vector<double> values = axis_.peaks(port, "peak_queue_bytes");
                for (double& value : values) value /= 1024;
                return values;
              });
    add_ports({.title = "ECN marks", .unit = "packets " + per_column}, "No packet was marked.",
              [&](const Json& port) { return axis_.sums(port, "ecn_marked"); });
    add_ports({.title = "PFC pauses", .unit = "% of the time paused"}, "No port was paused.",
              [&](const Json& port) { return axis_.rates(port, "paused_ns", 100); });
    add_ports({.title = "Drops", .unit = "frames " + per_column}, "No frame was dropped.",
              [&](const Json& port) { return axis_.sums(port, "drops"); });
    return std::move(markup_);
  }

 private:
  void add_note() {
    markup_.add(R"(<p class="note">Zero is the start of the busy period, {} into the run. )"
                "Each value covers {}.",
                report::format_time(axis_.origin_ns()), report::format_time(axis_.column_ns()));
    if (const size_t cuts = axis_.cuts().size()) {
      markup_.add(" The axis skips {}, shown by dotted lines unless there are many.",
                  report::counted(cuts, "idle gap"));
    }
    markup_.add(" Point at a plot for its values.</p>\n");
  }

  void add_flow_rates() {
    LineChart chart{.title = "Flow rate", .unit = "Gb/s of payload delivered"};
    for (const auto& [flow, role] : rank_flows(data_)) {
      chart.lines.push_back({text_at(*flow, "name") + (role == "victim" ? " (victim)" : ""),
                             axis_.rates(*flow, "bytes", 8)});
    }
    keep_first_lines(chart, "other flow");
    std::ranges::sort(chart.lines, [](const auto& one, const auto& other) {
      return ::strverscmp(one.name.c_str(), other.name.c_str()) < 0;
    });
    for (size_t style = 0; LineChart::Line & line : chart.lines) line.style = style++;
    const Json& bottleneck = data_.at("bottleneck");
    if (!bottleneck.is_null() && bottleneck.at("shares").size() > 1) {
      const Json& steps = bottleneck.at("steps");
      const double step_ns = number_at(data_, "step_ns");
      chart.highlight = {"when the shares of the bottleneck were measured",
                         axis_.position_of(steps.front().get<double>() * step_ns),
                         axis_.position_of((steps.back().get<double>() + 1) * step_ns)};
    }
    add_chart(chart, "No flow delivered data in the busy period.");
  }

  void add_ports(LineChart chart, const char* if_empty,
                 const std::function<std::vector<double>(const Json&)>& values_of) {
    std::vector<std::pair<double, LineChart::Line>> weighed;
    for (const Json& port : data_.at("ports")) {
      std::vector<double> values = values_of(port);
      const double weight =
          is_bottleneck(data_, port) ? HUGE_VAL : std::reduce(values.begin(), values.end());
      weighed.push_back({weight, {text_at(port, "name"), std::move(values)}});
    }
    std::ranges::stable_sort(weighed, std::greater(), [](const auto& one) { return one.first; });
    for (auto& [weight, line] : weighed) chart.lines.push_back(std::move(line));
    keep_first_lines(chart, "other port");
    style_ports(chart.lines);
    add_chart(chart, if_empty);
  }

  /// The lines that do not fit, or would not be seen, become the backdrop.
  static void keep_first_lines(LineChart& chart, std::string_view noun) {
    double highest = 0;
    for (const auto& line : chart.lines) highest = std::max(highest, std::ranges::max(line.values));
    std::vector<LineChart::Line> kept;
    std::vector<double> rest;
    std::vector<std::string> others;
    for (LineChart::Line& line : chart.lines) {
      const double peak = std::ranges::max(line.values);
      if (peak == 0) continue;
      if (kept.size() < LineChart::kMaxLines && peak >= kVisibleShare * highest) {
        kept.push_back(std::move(line));
        continue;
      }
      others.push_back(line.name);
      rest.resize(line.values.size());
      for (size_t i = 0; i < rest.size(); ++i) rest[i] = std::max(rest[i], line.values[i]);
    }
    chart.lines = std::move(kept);
    if (others.empty()) return;
    chart.backdrop = {
        others.size() == 1 ? others[0] : "the highest of " + report::counted(others.size(), noun),
        rest};
  }

  /// A port looks the same as in earlier plots, unless another in this plot already does.
  void style_ports(std::vector<LineChart::Line>& lines) {
    std::set<size_t> taken;
    std::vector<LineChart::Line*> unstyled;
    for (LineChart::Line& line : lines) {
      const auto known = port_styles_.find(line.name);
      if (known != port_styles_.end() && taken.insert(known->second).second) {
        line.style = known->second;
      } else {
        unstyled.push_back(&line);
      }
    }
    for (LineChart::Line* line : unstyled) {
      // The first style stays with the port that had it first, for as long as others are free.
      line->style = port_styles_.empty() ? 0 : 1;
      while (!taken.insert(line->style).second) {
        line->style = (line->style + 1) % LineChart::kMaxLines;
      }
      port_styles_.emplace(line->name, line->style);
    }
  }

  /// The thresholds of the bottleneck's switch.
  [[nodiscard]] std::vector<LineChart::Rule> ecn_levels() const {
    for (const Json& port : data_.at("ports")) {
      if (!is_bottleneck(data_, port)) continue;
      for (const Json& settings : data_.at("topology").at("switches")) {
        const Json& ecn = settings.at("ecn");
        if (settings.at("name") != port.at("node") || ecn.is_null()) continue;
        return {{"ECN max", number_at(ecn, "max_bytes") / 1024},
                {"ECN min", number_at(ecn, "min_bytes") / 1024}};
      }
    }
    return {};
  }

  void add_chart(LineChart& chart, const char* if_empty) {
    if (chart.lines.empty()) {
      return markup_.add("<p class=\"empty\"><b>{}</b> {}</p>\n", chart.title, if_empty);
    }
    for (const Json& fault : data_.at("faults")) {
      const double position = axis_.position_of(number_at(fault, "time_ns"));
      if (position <= 0 || position >= 1 || chart.events.size() == kMostEvents) continue;
      chart.events.push_back({text_at(fault, "name") + " " + text_at(fault, "text"), position});
    }
    markup_.add("{}", draw_chart(chart, axis_));
  }

  const Json& data_;
  TimeAxis axis_;
  std::map<std::string, size_t> port_styles_;
  Markup markup_;
};

}  // namespace

Markup make_plots(const Json& data) { return Plots(data).make(); }

}  // namespace urnic::cli
