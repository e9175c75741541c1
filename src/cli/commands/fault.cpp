// `urnic fault`: makes a device, a link or a switch fail, to test a program's recovery.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/commands/commands.h"

namespace urnic::cli {
namespace {

/// Adds an option whose value becomes a member of the request.
template <typename Value>
CLI::Option* add_member(CLI::App& app, Json& request, const char* option, const char* key,
                        const char* help) {
  return app.add_option_function<Value>(
      option, [&request, key](const Value& value) { request[key] = value; }, help);
}

void add_fabric_fault_members(CLI::App& app, Json& request) {
  const auto add = [&](const char* option, const char* key, const char* help) {
    return add_member<std::string>(app, request, option, key, help);
  };
  add("STATE", "state", "down, up, or clear to end the whole fault");
  add("--rate", "rate", "Slow it to this rate, such as 10gbit")->type_name("RATE");
  add("--delay", "delay", "Add this to its delay, such as 50us")->type_name("TIME");
  add("--loss", "loss", "Lose this share of frames in each direction")->type_name("P%");
  app.footer(
      "The parts of the fault that are not named stay as they are. `urnic fabric` shows them.");
}

}  // namespace

void add_fault_commands(CommandLine& line) {
  CLI::App& fault = line.add_object("fault", "Make a device, a link or a switch fail");
  fault.footer("Packets are dropped, delayed and corrupted by rules: see `urnic flow add --help`.");
  auto& request = line.make_options<Json>();
  const auto order = [&](const char* name, const char* summary) -> CLI::App& {
    return line.add_query(fault, name, summary, [&request, name](const QueryOptions& query) {
      request["command"] = std::string("fault.") + name;
      const Json result = ask_daemon(query.socket, request);
      if (query.json) fmt::print("{}\n", result.dump());
    });
  };
  const auto verb = [&](const char* name, const char* summary) -> CLI::App& {
    CLI::App& command = order(name, summary);
    add_member<std::string>(command, request, "DEVICE", "device", "Such as urnic0")->required();
    return command;
  };

  add_member<std::string>(verb("port", "Take the port down, or bring it up again"), request,
                          "STATE", "state", "down or up")
      ->required();
  add_member<uint32_t>(verb("qp", "Force a queue pair into the error state"), request, "QP", "qp",
                       "Its number, such as 0x11")
      ->required();
  CLI::App& completion = verb("completion", "Give the next successful completion an error status");
  add_member<std::string>(completion, request, "STATUS", "status", "Such as RETRY_EXC_ERR")
      ->required();
  add_member<uint32_t>(completion, request, "--qp", "qp", "Only a completion of this queue pair");
  CLI::App& call = verb("verb", "Have one call of a verb fail with ENOMEM");
  add_member<std::string>(call, request, "VERB", "verb", "reg_mr or create_qp")->required();
  add_member<uint32_t>(call, request, "--nth", "nth", "Which call from now (default: 1)");
  verb("fatal", "Raise a fatal device error, after which programs must open the device again");
  verb("clear", "Bring the port up, and withdraw the faults that have not yet struck");

  CLI::App& link = order("link", "Take a link of the fabric down, slow it, or make it lose frames");
  add_member<std::string>(link, request, "LINK", "link", "Its two ends, such as leaf0:spine0")
      ->required();
  add_fabric_fault_members(link, request);
  CLI::App& whole = order("switch", "Do the same to a switch, and so to all of its links");
  add_member<std::string>(whole, request, "SWITCH", "switch", "Such as spine0")->required();
  add_fabric_fault_members(whole, request);
}

}  // namespace urnic::cli
