// The parser of `urnic`'s command line, to which each file in commands/ adds its subcommands.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/launch/process/command.h"

namespace urnic::cli {

/// The options of every command that queries a daemon.
struct QueryOptions {
  std::string socket;
  bool json = false;
};

/// A subcommand's action runs after parsing, and throws abi::Error if it fails.
class CommandLine {
 public:
  using QueryAction = std::function<void(const QueryOptions&)>;
  /// Returns the exit status.
  using LaunchAction = std::function<int(const Command&)>;

  CommandLine();
  CommandLine(const CommandLine&) = delete;
  CommandLine& operator=(const CommandLine&) = delete;

  /// Parses the arguments, runs the chosen action and returns the exit status.
  int execute(Command words);

  /// Storage for a subcommand's options, which lasts as long as the parser.
  template <typename Options>
  Options& make_options() {
    return *static_cast<Options*>(options_.emplace_back(std::make_shared<Options>()).get());
  }

  /// Adds an object, such as `flow`, that needs one of its own subcommands after it.
  CLI::App& add_object(const char* name, const char* summary);
  /// Adds a subcommand that takes --json and --socket, at the top level or below `object`.
  CLI::App& add_query(const char* name, const char* summary, const QueryAction& action) {
    return add_query(app_, name, summary, action);
  }
  CLI::App& add_query(CLI::App& object, const char* name, const char* summary,
                      const QueryAction& action);
  /// Adds a subcommand that takes --socket and has no JSON output.
  CLI::App& add_text_command(const char* name, const char* summary, const QueryAction& action);
  /// Adds a subcommand that ends in `-- COMMAND...`.
  CLI::App& add_launcher(const char* name, const char* summary, const LaunchAction& action);

  /// Adds --json and --socket.
  void add_query_options(CLI::App& app);
  void add_socket_option(CLI::App& app);
  /// Throws a usage error if `option` was given before a subcommand that does not take it.
  void refuse_option(const std::string& option, const char* subcommand) const;

  [[nodiscard]] const std::string& socket() const { return query_.socket; }

 private:
  [[nodiscard]] int failure_status(int usual) const {
    return launching_ ? kLauncherFailedStatus : usual;
  }

  std::vector<std::shared_ptr<void>> options_;
  CLI::App app_{"Runs programs on urnic, a RoCEv2 NIC in user space, and inspects it.", "urnic"};
  QueryOptions query_;
  Command command_;  ///< what follows "--"
  bool launching_ = false;
  int status_ = 0;
};

/// Adds the optional DEVICE and --qp, which narrow a listing.
void add_device_and_qp_filters(CLI::App& app, std::string& device, std::optional<uint32_t>& qp,
                               const char* qp_help);

}  // namespace urnic::cli
