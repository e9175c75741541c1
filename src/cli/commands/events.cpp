// `urnic events`: why recent calls and work requests failed.
#include <fmt/chrono.h>

#include <cmath>
#include <ctime>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

#include "abi/error.h"
#include "cli/client/control_client.h"
#include "cli/commands/commands.h"

namespace urnic::cli {
namespace {

constexpr std::chrono::milliseconds kFollowInterval{100};

struct EventsOptions {
  std::optional<std::string> device;
  bool follow = false;
};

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

void show_events(const QueryOptions& query, const EventsOptions& options) {
  Json request{{"command", "events"}};
  if (options.device) request["device"] = *options.device;
  for (;; std::this_thread::sleep_for(kFollowInterval)) {
    const Json events = ask_daemon(query.socket, request);
    if (query.json && !options.follow) return fmt::print("{}\n", events.dump(2));
    for (const Json& event : events) {
      if (query.json) {
        fmt::print("{}\n", event.dump());
      } else {
        print_event(event);
      }
      request["after"] = event.at("id");
    }
    if (!options.follow) return;
    if (std::fflush(stdout) != 0) throw abi::system_error("cannot write the output");
  }
}

}  // namespace

void add_events_commands(CommandLine& line) {
  auto& options = line.make_options<EventsOptions>();
  CLI::App& events =
      line.add_query("events", "Show why recent calls and work requests failed",
                     [&options](const QueryOptions& query) { show_events(query, options); });
  events.add_option("DEVICE", options.device, "Only this device's");
  events.add_flag("-f,--follow", options.follow,
                  "Go on showing new ones; with --json, one on each line");
}

}  // namespace urnic::cli
