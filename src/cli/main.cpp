// urnic: the command line.
#include <algorithm>

#include "cli/commands/commands.h"
#include "cli/launch/cluster/remote_shell.h"

int main(int argc, char** argv) {
  using namespace urnic::cli;
  const Command arguments(argv + std::min(argc, 1), argv + argc);
  if (argc != 0 && is_remote_shell_name(argv[0])) return act_as_remote_shell(argv[0], arguments);
  CommandLine line;
  // --help lists the objects in this order.
  add_run_commands(line);
  add_on_commands(line);
  add_exec_commands(line);
  add_cdi_commands(line);
  add_device_commands(line);
  add_fabric_commands(line);
  add_resource_commands(line);
  add_top_commands(line);
  add_flow_commands(line);
  add_neighbour_commands(line);
  add_mcast_commands(line);
  add_path_commands(line);
  add_stats_commands(line);
  add_report_commands(line);
  add_capture_commands(line);
  add_events_commands(line);
  add_fault_commands(line);
  return line.execute(arguments);
}
