// `urnic exec`: runs a command with the shim, against a daemon that is already up.
#include <filesystem>

#include "abi/socket.h"
#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/process/installation.h"
#include "cli/launch/process/process.h"

namespace urnic::cli {
namespace {

[[noreturn]] void exec_with_shim(const std::string& socket, const Command& command) {
  abi::socket_address(socket);
  // Absolute, because the command may change directory.
  const std::filesystem::path path = std::filesystem::absolute(socket);
  check_daemon(path);
  load_shim(find_shim(), path);
  replace_process(command);
}

}  // namespace

void add_exec_commands(CommandLine& line) {
  CLI::App& exec = line.add_launcher(
      "exec", "Run a command against a daemon that is already up",
      [&line](const Command& command) -> int { exec_with_shim(line.socket(), command); });
  line.add_socket_option(exec);
}

}  // namespace urnic::cli
