#include "cli/command_line.h"

#include <algorithm>
#include <cstdio>

#include "abi/socket.h"
#include "cli/output/run_log.h"
#include "config/help_formatter.h"

namespace urnic::cli {
namespace {

constexpr int kUsageStatus = 2;

/// What follows the name of a subcommand that ends in another program's command line.
std::string launcher_arguments(const CLI::App& app) {
  std::string positionals;
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_positional()) positionals += " " + option->get_name();
  }
  return (positionals.empty() ? " [OPTIONS]" : positionals) + " -- COMMAND...";
}

/// Help for a command that ends in another program's command line.
class LauncherFormatter : public config::HelpFormatter {
 public:
  std::string make_usage(const CLI::App* app, std::string name) const override {
    return "Usage: " + name + launcher_arguments(*app) + "\n";
  }
};

}  // namespace

CommandLine::CommandLine() : query_{.socket = abi::socket_path_from_environment()} {
  app_.formatter(std::make_shared<config::HelpFormatter>());
  app_.set_version_flag("--version", "urnic " URNIC_VERSION);
  app_.require_subcommand(0, 1);
  app_.footer("`urnic SUBCOMMAND --help` describes each one.");
  add_query_options(app_);
}

int CommandLine::execute(Command words) {
  // CLI11 never sees what follows "--", so none of it can be taken for an option of ours.
  const auto separator = std::ranges::find(words, "--");
  if (separator != words.end()) command_.assign(separator + 1, words.end());
  try {
    app_.parse(Command(std::make_reverse_iterator(separator), words.rend()));
    if (app_.get_subcommands().empty()) throw CLI::RequiredError("A subcommand");
    if (std::fflush(stdout) != 0) throw abi::system_error("cannot write the output");
    return status_;
  } catch (const CLI::ParseError& error) {
    return app_.exit(error) == 0 ? 0 : failure_status(kUsageStatus);
  } catch (const std::exception& error) {
    complain(error.what());
    return failure_status(EXIT_FAILURE);
  }
}

CLI::App& CommandLine::add_object(const char* name, const char* summary) {
  return *app_.add_subcommand(name, summary)->require_subcommand(1);
}

CLI::App& CommandLine::add_query(CLI::App& object, const char* name, const char* summary,
                                 const QueryAction& action) {
  CLI::App* app = object.add_subcommand(name, summary);
  add_query_options(*app);
  app->callback([this, action] {
    if (!command_.empty()) throw CLI::ExtrasError(command_);
    action(query_);
  });
  return *app;
}

CLI::App& CommandLine::add_text_command(const char* name, const char* summary,
                                        const QueryAction& action) {
  CLI::App* app = app_.add_subcommand(name, summary);
  add_socket_option(*app);
  app->callback([this, name, action] {
    if (!command_.empty()) throw CLI::ExtrasError(command_);
    refuse_option("--json", name);
    action(query_);
  });
  return *app;
}

CLI::App& CommandLine::add_launcher(const char* name, const char* summary,
                                    const LaunchAction& action) {
  CLI::App* app = app_.add_subcommand(name, summary);
  app->formatter(std::make_shared<LauncherFormatter>());
  app->allow_extras();
  app->preparse_callback([this](size_t /*remaining*/) { launching_ = true; });
  app->callback([this, app, name, action] {
    const std::string usage = std::string("write: urnic ") + name + launcher_arguments(*app);
    if (const Command extras = app->remaining(); !extras.empty()) {
      throw CLI::ValidationError("'" + extras.front() + "' is not an option; " + usage);
    }
    if (command_.empty()) throw CLI::ValidationError("There is no command to run; " + usage);
    refuse_option("--json", name);
    status_ = action(command_);
  });
  return *app;
}

void CommandLine::add_query_options(CLI::App& app) {
  app.add_flag("--json", query_.json, "Print JSON");
  add_socket_option(app);
}

void CommandLine::add_socket_option(CLI::App& app) {
  app.add_option("--socket", query_.socket,
                 std::string("The daemon's socket (default: $URNIC_SOCKET, or ") +
                     abi::kDefaultSocketPath + ")")
      ->type_name("PATH");
}

void CommandLine::refuse_option(const std::string& option, const char* subcommand) const {
  if (app_.count(option) == 0) return;
  throw CLI::ValidationError(option + " does not apply to `urnic " + subcommand + "`");
}

void add_device_and_qp_filters(CLI::App& app, std::string& device, std::optional<uint32_t>& qp,
                               const char* qp_help) {
  app.add_option("DEVICE", device, "Only this device's");
  app.add_option("--qp", qp, qp_help)->type_name("N")->check(CLI::Range(0, 0xffffff));
}

}  // namespace urnic::cli
