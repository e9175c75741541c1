#include "cli/report/line_chart.h"

#include <algorithm>
#include <cmath>

#include "report/units.h"

namespace urnic::cli {
namespace {

/// Paths use whole numbers from 0 to this, in both directions.
constexpr int kPathUnits = 1000;

/// A staircase with one tread for each column, which ends on the floor if it `is_area`.
std::string staircase(const std::vector<double>& values, double top, const TimeAxis& axis,
                      bool is_area) {
  const auto height = [&](size_t column) {
    return std::lround(kPathUnits * (1 - std::min(1.0, values[column] / top)));
  };
  std::string path = fmt::format("M0 {}", height(0));
  for (size_t column = 1; column < values.size(); ++column) {
    if (height(column) == height(column - 1)) continue;
    path += fmt::format("H{:.0f}V{}", kPathUnits * axis.column_position(column), height(column));
  }
  return path + fmt::format(fmt::runtime(is_area ? "H{0}V{0}H0Z" : "H{0}"), kPathUnits);
}

double highest_value(const LineChart& chart) {
  double highest = chart.backdrop ? std::ranges::max(chart.backdrop->values) : 0;
  for (const auto& line : chart.lines) highest = std::max(highest, std::ranges::max(line.values));
  return highest > 0 ? highest : 1;
}

Markup draw_scales(double top, double spacing, const TimeAxis& axis) {
  constexpr size_t kMostCutsDrawn = 40;
  Markup scales;
  for (int line = 0; line * spacing <= top * 1.001; ++line) {
    scales.add(R"(<line class="grid" x2="100%" y1="{0:.1f}%" y2="{0:.1f}%"/>)"
               R"(<text class="value" x="-7" y="{0:.1f}%" dy="4">{1}</text>)",
               100 * (1 - line * spacing / top), report::format_number(line * spacing));
  }
  for (size_t count = 0; const TimeAxis::Tick& tick : axis.ticks()) {
    scales.add(R"svg(<line class="tick" x1="{0:.2f}%" x2="{0:.2f}%" y1="100%" y2="103%"/>)svg"
               R"(<text class="time{2}" x="{0:.2f}%" y="100%" dy="18">{1}</text>)",
               100 * tick.position, tick.label, count++ % 2 == 0 ? "" : " minor");
  }
  scales.add(R"(<text class="time" x="50%" y="100%" dy="34">fabric time ({})</text>)", axis.unit());
  if (const std::vector<double> cuts = axis.cuts(); cuts.size() <= kMostCutsDrawn) {
    for (const double cut : cuts) {
      scales.add(R"(<line class="cut" x1="{0:.2f}%" x2="{0:.2f}%" y2="100%"/>)", 100 * cut);
    }
  }
  return scales;
}

Markup draw_rules(const LineChart& chart, double top) {
  Markup rules;
  double last_label = -1;
  for (const LineChart::Rule& level : chart.levels) {
    if (level.at > top) continue;
    const double y = 100 * (1 - level.at / top);
    rules.add(R"(<line class="level" x2="100%" y1="{0:.1f}%" y2="{0:.1f}%"/>)", y);
    if (last_label >= 0 && std::abs(y - last_label) < 9) continue;
    rules.add(R"(<text class="halo end" x="100%" y="{:.1f}%" dx="-4" dy="-4">{}</text>)", y,
              level.label);
    last_label = y;
  }
  last_label = -1;
  for (const LineChart::Rule& event : chart.events) {
    rules.add(R"(<line class="event" x1="{0:.2f}%" x2="{0:.2f}%" y2="100%"/>)", 100 * event.at);
    if (event.at - last_label < 0.45) continue;
    rules.add(R"(<text class="halo{}" x="{:.2f}%" y="-5">{}</text>)", event.at > 0.6 ? " end" : "",
              100 * event.at, event.label);
    last_label = event.at;
  }
  return rules;
}

/// Invisible bands whose tooltips give the values of a column.
Markup draw_readouts(const LineChart& chart, const TimeAxis& axis) {
  constexpr size_t kMostBands = 50;
  const size_t stride = (axis.columns() + kMostBands - 1) / kMostBands;
  Markup bands;
  for (size_t first = 0; first < axis.columns(); first += stride) {
    const size_t column = std::min(first + stride / 2, axis.columns() - 1);
    std::string text = fmt::format("At {}, in {}", axis.column_label(column), chart.unit);
    for (const LineChart::Line& line : chart.lines) {
      text += fmt::format("\n{}: {}", line.name, report::format_number(line.values[column]));
    }
    const double left = axis.column_position(first);
    bands.add(R"(<rect class="band" x="{:.2f}%" width="{:.2f}%" height="100%">)"
              "<title>{}</title></rect>",
              100 * left, 100 * (axis.column_position(first + stride) - left), text);
  }
  return bands;
}

Markup draw_chart_legend(const LineChart& chart) {
  Markup items;
  for (const LineChart::Line& line : chart.lines) {
    items.add(R"(<li><svg><path class="line s{}" d="M0 6H30"/></svg>{}</li>)", line.style,
              line.name);
  }
  if (chart.backdrop) {
    items.add(R"(<li><svg><path class="backdrop" d="M0 0H30V12H0Z"/></svg>{}</li>)",
              chart.backdrop->name);
  }
  if (chart.highlight) {
    items.add(R"(<li><svg><path class="highlight" d="M0 0H30V12H0Z"/></svg>{}</li>)",
              chart.highlight->label);
  }
  return Markup(R"(<ul class="legend">{}</ul>)", items);
}

}  // namespace

Markup draw_chart(const LineChart& chart, const TimeAxis& axis) {
  const double highest = highest_value(chart);
  const double spacing = round_number_above(highest / 5.2);
  const double top = std::max(highest, spacing * std::ceil(highest / spacing - 0.2));
  Markup shapes;
  if (const auto& span = chart.highlight) {
    shapes.add(R"(<path class="highlight" d="M{0:.0f} 0H{1:.0f}V{2}H{0:.0f}Z"/>)",
               kPathUnits * span->from, kPathUnits * span->to, kPathUnits);
  }
  if (chart.backdrop) {
    shapes.add(R"(<path class="backdrop" d="{}"/>)",
               staircase(chart.backdrop->values, top, axis, true));
  }
  // The first line is solid, so where lines coincide the later ones show on top of it.
  for (const LineChart::Line& line : chart.lines) {
    shapes.add(R"(<path class="line s{}" d="{}"/>)", line.style,
               staircase(line.values, top, axis, false));
  }
  return Markup(
      R"(<figure class="chart"><figcaption><b>{0}</b> ({1})</figcaption>)"
      R"(<div class="frame"><svg role="img" aria-label="{0} over time">{2})"
      R"(<svg viewBox="0 0 {3} {3}" preserveAspectRatio="none">{4}</svg>{5}{6}</svg></div>)"
      "{7}</figure>\n",
      chart.title, chart.unit, draw_scales(top, spacing, axis), kPathUnits, shapes,
      draw_rules(chart, top), draw_readouts(chart, axis), draw_chart_legend(chart));
}

Markup draw_sparkline(const std::vector<double>& values, double top, const TimeAxis& axis) {
  if (values.empty() || top <= 0) return {};
  return Markup(R"(<svg class="spark" viewBox="0 0 {0} {0}" preserveAspectRatio="none">)"
                R"(<path d="{1}"/></svg>)",
                kPathUnits, staircase(values, top, axis, true));
}

}  // namespace urnic::cli
