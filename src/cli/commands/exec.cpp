// `urnic exec`
#include "abi/socket.h"
#include "cli/client/control_client.h"
#include "cli/commands.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/process/installation.h"
#include "cli/launch/process/process.h"

namespace urnic::cli {

void exec_with_shim(const std::string& socket, const Command& command) {
  abi::socket_address(socket);
  // Absolute, because the command may change directory.
  const std::filesystem::path path = std::filesystem::absolute(socket);
  check_daemon(path);
  load_shim(find_shim(), path);
  replace_process(command);
}

}  // namespace urnic::cli
