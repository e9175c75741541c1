// `urnic exec`: runs a command with the shim, against a daemon that is already up.
#include <filesystem>

#include "abi/socket.h"
#include "cli/check/check.h"
#include "cli/client/control_client.h"
#include "cli/commands/check_arguments.h"
#include "cli/commands/commands.h"
#include "cli/launch/namespaces/user_namespace.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/process/installation.h"
#include "cli/launch/process/process.h"

namespace urnic::cli {
namespace {

struct ExecOptions {
  CheckOptions check;
  std::optional<uint32_t> seed;
};

void load_shim_for(const std::string& socket) {
  abi::socket_address(socket);
  // Absolute, because the command may change directory.
  const std::filesystem::path path = std::filesystem::absolute(socket);
  check_daemon(path);
  load_shim(find_shim(), path);
}

[[noreturn]] void exec_with_shim(const std::string& socket, const Command& command) {
  load_shim_for(socket);
  // Within a checked run the command stays checked, even if LD_PRELOAD was lost on the way here.
  if (std::getenv(abi::kCheckVariable) != nullptr) load_heap_hooks(find_heap_hooks());
  replace_process(command);
}

/// Stays as the command's parent, to take its findings.
int exec_with_check(const ExecOptions& options, const std::string& socket, const Command& command) {
  NamedFiles files;
  options.check.add_files_to(files);
  Check check(options.check, options.seed.value_or(0));
  load_shim_for(socket);
  const SignalQueue signals;
  const PrivateDirectory directory(can_change_user());
  check.listen(directory);
  load_heap_hooks(directory.preloadable(find_heap_hooks()));
  // The command would never get a Ctrl-C that came before it.
  if (const int signal = signals.take_waiting()) return 128 + signal;
  Child child(command, signals);
  check.start();
  while (!child.status()) child.forward(signals.take());
  const int status = shell_status(child.wait());
  const int verdict = check.finish(status);
  return status != 0 ? status : verdict;
}

}  // namespace

void add_exec_commands(CommandLine& line) {
  auto& options = line.make_options<ExecOptions>();
  CLI::App& exec = line.add_launcher(
      "exec", "Run a command against a daemon that is already up", [&](const Command& command) {
        if (options.seed && !options.check.timing) {
          throw CLI::ValidationError("--seed requires --check=timing");
        }
        if (!options.check.enabled) exec_with_shim(line.socket(), command);
        return exec_with_check(options, line.socket(), command);
      });
  line.add_socket_option(exec);
  add_check_options(exec, options.check);
  exec.add_option("--seed", options.seed, "Which timing --check=timing picks (default: 0)")
      ->type_name("N");
}

}  // namespace urnic::cli
