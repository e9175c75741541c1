#include "cli/commands/fault.h"

#include <fmt/chrono.h>

#include <cmath>
#include <ctime>
#include <nlohmann/json.hpp>
#include <thread>

#include "abi/error.h"
#include "cli/client/control_client.h"

namespace urnic::cli {
namespace {

constexpr std::chrono::milliseconds kFollowInterval{100};

void print_event(const Json& event) {
  const auto time = event.at("time").get<double>();
  const Json& device = event.at("device");
  const Json& pid = event.at("pid");
  const auto seconds = static_cast<std::time_t>(time);
  std::tm local{};
  localtime_r(&seconds, &local);
  fmt::print("{:%T}.{:03} {}{}{}\n", local, static_cast<int>(std::fmod(time, 1) * 1000),
             device.is_null() ? "" : device.get<std::string>() + ": ",
             pid.is_null() ? "" : "process " + pid.dump() + ": ",
             event.at("text").get<std::string>());
}

void show_events(const QueryOptions& query, Json request, bool follow) {
  for (;; std::this_thread::sleep_for(kFollowInterval)) {
    const Json events = ask_daemon(query.socket, request);
    if (query.json && !follow) return fmt::print("{}\n", events.dump(2));
    for (const Json& event : events) {
      if (query.json) {
        fmt::print("{}\n", event.dump());
      } else {
        print_event(event);
      }
      request["after"] = event.at("id");
    }
    if (!follow) return;
    if (std::fflush(stdout) != 0) throw abi::system_error("cannot write the output");
  }
}

/// Adds an option whose value becomes a member of the request.
template <typename Value>
CLI::Option* add_member(CLI::App& app, const std::shared_ptr<Json>& request, const char* option,
                        const char* key, const char* help) {
  return app.add_option_function<Value>(
      option, [request, key](const Value& value) { (*request)[key] = value; }, help);
}

void add_events(CLI::App& app, const SubqueryMaker& add_query, const QueryOptions& query) {
  const auto request = std::make_shared<Json>(Json{{"command", "events"}});
  const auto follow = std::make_shared<bool>(false);
  CLI::App& events =
      add_query(app, "events", "Show why recent calls and work requests failed",
                [&query, request, follow] { show_events(query, *request, *follow); });
  add_member<std::string>(events, request, "DEVICE", "device", "Only this device's");
  events.add_flag("-f,--follow", *follow, "Go on showing new ones; with --json, one on each line");
}

}  // namespace

void add_fault_commands(CLI::App& app, const SubqueryMaker& add_query, const QueryOptions& query) {
  add_events(app, add_query, query);

  CLI::App& fault =
      *app.add_subcommand("fault", "Make a device fail, to test a program's recovery");
  fault.require_subcommand(1);
  fault.footer("Packets are dropped, delayed and corrupted by rules: see `urnic flow add --help`.");
  const auto request = std::make_shared<Json>(Json::object());
  const auto verb = [&](const char* name, const char* summary) -> CLI::App& {
    CLI::App& command = add_query(fault, name, summary, [&query, request, name] {
      (*request)["command"] = std::string("fault.") + name;
      const Json result = ask_daemon(query.socket, *request);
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
