#include "cli/report/page.h"

#include <set>

#include "cli/report/plots.h"
#include "cli/report/report_data.h"
#include "cli/report/style_sheet.h"
#include "cli/report/tables.h"
#include "cli/report/topology_map.h"
#include "report/units.h"

namespace urnic::cli {
namespace {

Markup list_findings(const Json& data) {
  Markup items;
  for (const Json& finding : data.at("findings")) {
    items.add("<div data-kind=\"{}\"><dt>{}</dt><dd>{}</dd></div>\n", text_at(finding, "kind"),
              text_at(finding, "title"), text_at(finding, "text"));
  }
  return Markup("<dl id=\"findings\">\n{}</dl>", items);
}

std::string summarise_run(const Json& data) {
  std::set<std::string> hosts;
  for (const Json& nic : data.at("topology").at("nics")) hosts.insert(text_at(nic, "host"));
  const size_t switches = data.at("topology").at("switches").size();
  double bytes = 0;
  for (const Json& flow : data.at("flows")) bytes += number_at(flow, "bytes");
  return fmt::format("{} · {} switch{} · {} · {} delivered · busy for {} of {}",
                     report::counted(hosts.size(), "host"), switches, switches == 1 ? "" : "es",
                     report::counted(data.at("flows").size(), "flow"), report::format_bytes(bytes),
                     report::format_time(data.at("busy_steps").size() * number_at(data, "step_ns")),
                     report::format_time(number_at(data.at("time"), "fabric_ns")));
}

}  // namespace

std::string make_page(const Json& data) {
  const std::string& title = text_at(data, "title");
  Markup body("<header><h1>Fabric report</h1>\n");
  if (!title.empty()) body.add("<pre id=\"title\">{}</pre>\n", title);
  body.add("<p class=\"note\">{}</p></header>\n{}\n", summarise_run(data), list_findings(data));
  const auto section = [&](const char* heading, std::string_view note, const Markup& content) {
    body.add("<section><h2>{}</h2>\n", heading);
    if (!note.empty()) body.add("<p class=\"note\">{}</p>\n", note);
    body.add("{}</section>\n", content);
  };
  section(
      "Topology",
      "Each half of a link shows the load of the port at that end: the share of the busy period "
      "in which it was sending. Point at a link for its counters.",
      draw_topology(data));
  section("Over time", "", make_plots(data));
  section("Flows",
          "A flow is what one NIC sends to one QP of another. A packet that arrived twice counts "
          "twice. The small plots share one scale.",
          tabulate_flows(data));
  section("Ports", "The port A:B is that of A which sends to B. Idle ports are left out.",
          tabulate_ports(data));
  section("NICs", "Idle NICs are left out.", tabulate_nics(data));
  if (!data.at("faults").empty()) section("Faults", "", tabulate_faults(data));
  section("Switches", "", tabulate_switches(data));

  // The policy would stop a request or a script even if one got into the page.
  const Markup head(R"(<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Fabric report{}{}</title>)",
                    title.empty() ? "" : ": ", title);
  return fmt::format(
      "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n{}\n<style>{}</style>\n</head>\n<body>\n{}"
      "<footer class=\"note\">Made by urnic " URNIC_VERSION
      " from its model of a fabric. All times and rates are in fabric time.</footer>\n"
      "</body>\n</html>\n",
      head.text(), kReportStyleSheet, body.text());
}

}  // namespace urnic::cli
