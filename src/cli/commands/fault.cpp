// `urnic fault`: makes a device fail, to test a program's recovery.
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

}  // namespace

void add_fault_commands(CommandLine& line) {
  CLI::App& fault = line.add_object("fault", "Make a device fail, to test a program's recovery");
  fault.footer("Packets are dropped, delayed and corrupted by rules: see `urnic flow add --help`.");
  auto& request = line.make_options<Json>();
  const auto verb = [&](const char* name, const char* summary) -> CLI::App& {
    CLI::App& command =
        line.add_query(fault, name, summary, [&request, name](const QueryOptions& query) {
          request["command"] = std::string("fault.") + name;
          const Json result = ask_daemon(query.socket, request);
          if (query.json) fmt::print("{}\n", result.dump());
        });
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
}

}  // namespace urnic::cli
