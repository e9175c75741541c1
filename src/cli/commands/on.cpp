// `urnic on`: runs a command on another host of the cluster.
#include "cli/commands/commands.h"
#include "cli/launch/cluster/roster.h"
#include "cli/launch/process/process.h"

namespace urnic::cli {

void add_on_commands(CommandLine& line) {
  auto& host = line.make_options<std::string>();
  CLI::App& on =
      line.add_launcher("on", "Run a command on a host of the cluster, within `urnic run --hosts`",
                        [&](const Command& command) -> int {
                          line.refuse_option("--socket", "on");
                          enter_host(find_host(read_roster(), host));
                          // The command takes this process's place, and so has its descriptors and
                          // gets its signals.
                          replace_process(command);
                        });
  on.add_option("HOST", host, "One of the names in $URNIC_HOSTS")->required();
  on.footer(
      "COMMAND keeps the input, output, working directory and environment. The exit status is\n"
      "COMMAND's, or 125 if urnic fails.");
}

}  // namespace urnic::cli
