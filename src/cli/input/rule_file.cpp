#include "cli/input/rule_file.h"

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "config/operator_rules.h"

namespace urnic::cli {

RuleFile::RuleFile(const std::string& path)
    : name_(path == "-" ? "(standard input)" : path),
      text_(config::read_rule_file(path == "-" ? "/dev/stdin" : path)) {}

std::vector<uint32_t> RuleFile::load(const std::string& socket, const std::string& device) const {
  const Json request{
      {"command", "flow.load"}, {"device", device}, {"name", name_}, {"text", text_}};
  return ask_daemon(socket, request, kWholeTableTimeout).at("ids");
}

}  // namespace urnic::cli
