// The objects of `urnic OBJECT COMMAND`. Each has one file in this folder, which declares its
// subcommands and their options, sends their requests and prints the replies.
#pragma once

#include "cli/command_line.h"

namespace urnic::cli {

void add_capture_commands(CommandLine& line);
void add_cdi_commands(CommandLine& line);
void add_device_commands(CommandLine& line);
void add_events_commands(CommandLine& line);
void add_exec_commands(CommandLine& line);
void add_fabric_commands(CommandLine& line);
void add_fault_commands(CommandLine& line);
void add_flow_commands(CommandLine& line);
void add_mcast_commands(CommandLine& line);
void add_neighbour_commands(CommandLine& line);
void add_on_commands(CommandLine& line);
void add_path_commands(CommandLine& line);
void add_report_commands(CommandLine& line);
void add_resource_commands(CommandLine& line);
void add_run_commands(CommandLine& line);
void add_stats_commands(CommandLine& line);
void add_top_commands(CommandLine& line);

}  // namespace urnic::cli
