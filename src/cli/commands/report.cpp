// `urnic report`: the report on a running daemon's fabric.
#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/report/fabric_report.h"

namespace urnic::cli {
namespace {

struct ReportOptions {
  std::string file;
  std::string title;
};

void write_report(const QueryOptions& query, const ReportOptions& options) {
  FabricReport::files_of(options.file, "report");
  // Opening the files removes an earlier report, which should stay if there can be no new one.
  ask_daemon(query.socket, {{"command", "fabric.time"}});
  FabricReport(options.file, "report").write(query.socket, options.title);
}

}  // namespace

void add_report_commands(CommandLine& line) {
  auto& options = line.make_options<ReportOptions>();
  CLI::App& command = line.add_text_command(
      "report", "Write a report on what the fabric has carried so far",
      [&options](const QueryOptions& query) { write_report(query, options); });
  command
      .add_option("FILE", options.file, "X.html for a page and X.json, or X.json for that alone")
      ->required();
  command.add_option("--title", options.title, "Show this under the page's heading")
      ->type_name("TEXT");
}

}  // namespace urnic::cli
