#include "cli/report/tables.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "cli/report/line_chart.h"
#include "cli/report/ranking.h"
#include "cli/report/report_data.h"
#include "report/units.h"

namespace urnic::cli {
namespace {

using report::format_bytes;
using report::format_count;
using report::format_share;
using report::format_time;

constexpr size_t kMostTableRows = 128;
constexpr size_t kSparklineColumns = 50;

enum class Align : uint8_t { kLeft, kRight };

struct Heading {
  const char* text;
  Align align = Align::kRight;
};

/// `make_cells(item)` gives a row's cells in the order of the headings.
template <typename Items>
Markup tabulate(const std::vector<Heading>& headings, const Items& items, std::string_view noun,
                const auto& make_cells) {
  if (items.empty()) return Markup("<p>None.</p>\n");
  const auto style = [&](size_t column) {
    return headings[column].align == Align::kLeft ? Markup(R"( class="left")") : Markup();
  };
  Markup head;
  for (size_t i = 0; i < headings.size(); ++i)
    head.add("<th{}>{}</th>", style(i), headings[i].text);
  Markup body;
  for (size_t row = 0; row < std::min(items.size(), kMostTableRows); ++row) {
    body.add("<tr>");
    for (size_t i = 0; const Markup& cell : make_cells(items[row])) {
      body.add("<td{}>{}</td>", style(i++), cell);
    }
    body.add("</tr>\n");
  }
  Markup table(R"(<div class="scroll rows" tabindex="0"><table><thead><tr>{}</tr></thead>)"
               "<tbody>\n{}</tbody></table></div>\n",
               head, body);
  if (items.size() > kMostTableRows) {
    table.add(R"(<p class="note">The table leaves out {}. The JSON file has them all.</p>)",
              report::counted(items.size() - kMostTableRows, noun));
  }
  return table;
}

Markup cell(std::string_view text) { return Markup("{}", text); }

/// Zeros are faint, so that the rest stands out.
Markup cell_unless_zero(double value, std::string_view text) {
  return value != 0 ? cell(text) : Markup(R"(<span class="zero">0</span>)");
}

Markup count_cell(uint64_t count) { return cell_unless_zero(count, format_count(count)); }

Markup name_cell(std::string_view name, std::string_view tag) {
  return tag.empty() ? cell(name) : Markup(R"({} <span class="tag">{}</span>)", name, tag);
}

/// The switches on the flow's latest path.
std::string route_of(const Json& flow) {
  const Json& paths = flow.at("paths");
  if (paths.empty()) return "";
  std::vector<std::string> switches;
  for (size_t hop = 1; hop < paths.back().size(); ++hop) {
    const auto port = paths.back()[hop].get<std::string>();
    switches.push_back(port.substr(0, port.find(':')));
  }
  return fmt::format("{}{}", fmt::join(switches, " "), paths.size() > 1 ? " (moved)" : "");
}

std::string_view role_of_port(const Json& data, const Json& port) {
  if (is_bottleneck(data, port)) return "bottleneck";
  if (!port.at("up").get<bool>()) return "down";
  return port.at("congested").get<bool>() ? "congested" : "";
}

}  // namespace

Markup tabulate_flows(const Json& data) {
  const TimeAxis axis(data, kSparklineColumns);
  const std::vector<RankedFlow> flows = rank_flows(data);
  double top = 0;
  for (size_t row = 0; row < std::min(flows.size(), kMostTableRows); ++row) {
    for (const double rate : axis.rates(*flows[row].flow, "bytes", 8)) top = std::max(top, rate);
  }
  return tabulate({{"Flow", Align::kLeft},
                   {"Rate over time", Align::kLeft},
                   {"Mean rate"},
                   {"Payload"},
                   {"Mean latency"},
                   {"Max latency"},
                   {"Marked"},
                   {"Dropped"},
                   {"Priority"},
                   {"Path", Align::kLeft}},
                  flows, "more flow", [&](const RankedFlow& ranked) {
                    const Json& flow = *ranked.flow;
                    const auto latency = [&](const char* which) {
                      const Json& all = flow.at("latency_ns");
                      return cell(all.is_null() ? "" : format_time(number_at(all, which)));
                    };
                    return std::array{name_cell(text_at(flow, "name"), ranked.role),
                                      draw_sparkline(axis.rates(flow, "bytes", 8), top, axis),
                                      cell(report::format_rate(number_at(flow, "gbps"))),
                                      cell(format_bytes(number_at(flow, "bytes"))),
                                      latency("mean"),
                                      latency("max"),
                                      count_cell(number_at(flow, "ecn_marked")),
                                      count_cell(number_at(flow, "dropped")),
                                      cell(format_count(number_at(flow, "priority"))),
                                      cell(route_of(flow))};
                  });
}

Markup tabulate_ports(const Json& data) {
  const TimeAxis axis(data, kSparklineColumns);
  return tabulate({{"Port", Align::kLeft},
                   {"Use over time", Align::kLeft},
                   {"Load"},
                   {"Link"},
                   {"Flows"},
                   {"Sent"},
                   {"Peak queue"},
                   {"Marked"},
                   {"Paused"},
                   {"Pauses sent"},
                   {"Dropped"}},
                  rank_ports(data), "more port", [&](const Json* ranked) {
                    const Json& port = *ranked;
                    const double queue = number_at(port, "peak_queue_bytes");
                    const double paused = number_at(port, "paused");
                    return std::array{name_cell(text_at(port, "name"), role_of_port(data, port)),
                                      draw_sparkline(axis.rates(port, "tx_busy_ns", 1), 1, axis),
                                      cell(format_share(number_at(port, "load"))),
                                      cell(report::format_rate(number_at(port, "rate_gbps"))),
                                      count_cell(number_at(port, "flows")),
                                      cell(format_bytes(counter_at(port, "tx_bytes"))),
                                      cell_unless_zero(queue, format_bytes(queue)),
                                      count_cell(counter_at(port, "ecn_marked")),
                                      cell_unless_zero(paused, format_share(paused)),
                                      count_cell(counter_at(port, "tx_pause_frames")),
                                      count_cell(drops_at(port))};
                  });
}

Markup tabulate_nics(const Json& data) {
  std::vector<const Json*> nics;
  for (const Json& nic : data.at("nics")) {
    if (counter_at(nic, "tx_qp_packets") + counter_at(nic, "rx_qp_packets") != 0) {
      nics.push_back(&nic);
    }
  }
  return tabulate(
      {{"NIC", Align::kLeft},
       {"Packets sent"},
       {"Received"},
       {"Sequence NAKs"},
       {"RNR NAKs"},
       {"Timeouts"},
       {"Probes"},
       {"Resent"},
       {"Out of order"},
       {"Duplicates"},
       {"CNPs sent"},
       {"CNPs acted on"}},
      nics, "more NIC", [](const Json* nic) {
        std::vector<Markup> cells{cell(text_at(*nic, "name"))};
        for (const char* counter :
             {"tx_qp_packets", "rx_qp_packets", "packet_seq_err", "rnr_nak_retry_err",
              "local_ack_timeout_err", "loss_probes", "resent_packets", "out_of_sequence",
              "duplicate_request", "np_cnp_sent", "rp_cnp_handled"}) {
          cells.push_back(count_cell(counter_at(*nic, counter)));
        }
        return cells;
      });
}

Markup tabulate_switches(const Json& data) {
  return tabulate(
      {{"Switch", Align::kLeft},
       {"Buffer"},
       {"PFC priorities", Align::kLeft},
       {"ECN", Align::kLeft},
       {"Priority by", Align::kLeft}},
      data.at("topology").at("switches"), "more row", [](const Json& settings) {
        const auto lossless = settings.at("pfc").get<std::vector<int>>();
        const Json& ecn = settings.at("ecn");
        return std::array{
            cell(text_at(settings, "name")),
            cell(format_bytes(number_at(settings, "buffer_bytes"))),
            cell(lossless.empty() ? "off" : fmt::format("{}", fmt::join(lossless, " "))),
            cell(ecn.is_null() ? "off"
                               : fmt::format("from {}, rising to {}% at {}",
                                             format_bytes(number_at(ecn, "min_bytes")),
                                             report::format_number(100 * number_at(ecn, "chance")),
                                             format_bytes(number_at(ecn, "max_bytes")))),
            cell(text_at(settings, "trust") == "dscp" ? "DSCP" : "PCP")};
      });
}

Markup tabulate_faults(const Json& data) {
  return tabulate({{"Link or switch", Align::kLeft}, {"Change", Align::kLeft}, {"Into the run"}},
                  data.at("faults"), "later change", [](const Json& fault) {
                    return std::array{
                        cell(text_at(fault, "name")), cell(text_at(fault, "text")),
                        cell(fmt::format("{:.3f} ms", number_at(fault, "time_ns") / 1e6))};
                  });
}

}  // namespace urnic::cli
