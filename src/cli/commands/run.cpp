// `urnic run`: its options. cli/launch/run does the work.
#include "cli/launch/run/run.h"
#include "cli/commands/check_arguments.h"
#include "cli/commands/commands.h"
#include "config/settings.h"

namespace urnic::cli {

void add_run_commands(CommandLine& line) {
  auto& options = line.make_options<RunOptions>();
  CLI::App& run = line.add_launcher(
      "run", "Run a command with RDMA devices of its own", [&](const Command& command) {
        line.refuse_option("--socket", "run");
        if (options.seed && !options.loss && !options.check.timing) {
          throw CLI::ValidationError("--seed requires --loss or --check=timing");
        }
        return run_with_private_daemon(options, command);
      });
  auto* nodes = run.add_option("--nodes", options.nodes, "How many devices to make (default: 2)")
                    ->check(CLI::Range(size_t{1}, config::kMaxDevices));
  run.add_option("--hosts", options.hosts,
                 "Make a cluster of this many hosts, each with a name, an address and a urnic0")
      ->check(CLI::Range(size_t{1}, config::kMaxDevices))
      ->excludes(nodes);
  run.add_option("--fabric", options.fabric,
                 "Make a cluster whose hosts are on the modelled switches and links of this file")
      ->type_name("FILE")
      ->excludes(nodes);
  run.add_option("--set", options.assignments,
                 "Set a configuration key, such as device.mtu=1500 or device.urnic1.mtu=1500")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  run.add_option("--lcores", options.lcores, "How many polling threads to use (default: 1)")
      ->check(CLI::Range(1U, config::kMaxLcores));
  run.add_option("--dma", options.dma, "How to reach registered memory (default: mapped)")
      ->check(CLI::IsMember({"copy", "mapped"}));
  run.add_option("--flows", options.flows, "Load this rule file on every device")
      ->type_name("FILE");
  run.add_option("--loss", options.loss, "Lose this share of RoCE packets, such as 1%")
      ->type_name("PERCENT");
  run.add_option("--seed", options.seed,
                 "Which packets --loss picks, and which timing --check=timing does (default: 0)")
      ->type_name("N");
  run.add_option("--capture", options.capture, "Record the whole run in this pcapng file")
      ->type_name("FILE");
  run.add_option("--stats", options.stats, "At the end, write every device's counters here as JSON")
      ->type_name("FILE");
  run.add_option("--report", options.report,
                 "At the end, write a page about the cluster's fabric to this .html file, and its "
                 "data beside it")
      ->type_name("FILE");
  run.add_flag("--require-traffic", options.require_traffic,
               "Give status 66 if COMMAND succeeds but no QP has received a RoCE packet");
  add_check_options(run, options.check);
  run.add_option("--log", options.log,
                 "Write the daemon's log and all explanations here, not to standard error")
      ->type_name("FILE");
  run.add_flag("--netns", options.netns,
               "Give each device a kernel interface, in a private user and network namespace");
  run.add_flag("--no-explain", options.no_explain, "Do not print the reasons for failures");
  run.add_flag("--verbose", options.verbose, "Show the daemon's debug log");
  run.footer(
      "The devices are urnic0, urnic1, ... on one switch. COMMAND finds their IPv4 addresses in\n"
      "URNIC0_ADDR, URNIC1_ADDR, ... The exit status is COMMAND's, or 125 if urnic fails.\n"
      "A cluster's hosts are host0, host1, ..., which URNIC_HOSTS lists. COMMAND runs on the "
      "first,\n"
      "and reaches the others with `urnic on`, mpirun or ssh.");
}

}  // namespace urnic::cli
