#include "cli/report/fabric_report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/report/page.h"
#include "report/findings.h"

namespace urnic::cli {

FabricReport::FabricReport(const std::string& file, const std::string& option) {
  const std::vector<std::string> files = files_of(file, option);
  if (files.size() > 1) page_.emplace(option, files.front());
  data_.emplace(option, files.back());
}

std::vector<std::string> FabricReport::files_of(const std::string& file,
                                                const std::string& option) {
  constexpr std::string_view kPageEnding = ".html";
  if (file.ends_with(".json")) return {file};
  if (file.ends_with(kPageEnding)) {
    return {file, file.substr(0, file.size() - kPageEnding.size()) + ".json"};
  }
  throw abi::Error(EINVAL, fmt::format("{}: cannot tell what to write to '{}'; end the name in "
                                       ".html for a page and its data, or .json for the data alone",
                                       option, file));
}

void FabricReport::write(const std::string& socket, const std::string& title) const {
  // A command line need not be UTF-8, which both files must be.
  const Json clean_title =
      Json::parse(Json(title).dump(-1, ' ', false, Json::error_handler_t::replace));
  Json data = ask_daemon(socket, {{"command", "fabric.report"}}, kWholeTableTimeout);
  data["title"] = clean_title;
  data_->write(data.dump() + '\n');
  if (page_) page_->write(make_page(data));
}

std::optional<std::string> describe_slowdown(const std::string& socket) {
  const Json time = ask_daemon(socket, {{"command", "fabric.time"}});
  const report::Pace pace{report::Time(time.at("busy_fabric_ns").get<int64_t>()),
                          report::Time(time.at("busy_wall_ns").get<int64_t>())};
  if (!pace.is_slowed()) return std::nullopt;
  return report::explain_slowdown(pace.slowdown());
}

}  // namespace urnic::cli
