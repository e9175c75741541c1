// urnic: the command line. This file holds its grammar, but for the commands of inspection.h and
// faults.h, which add their own.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "abi/socket.h"
#include "cli/commands.h"
#include "cli/commands/capture.h"
#include "cli/commands/cdi.h"
#include "cli/commands/fault.h"
#include "cli/commands/flow.h"
#include "cli/commands/mcast.h"
#include "cli/commands/resources.h"
#include "cli/output/run_log.h"
#include "config/help_formatter.h"
#include "config/settings.h"
#include "steering/language/language.h"

namespace urnic::cli {
namespace {

constexpr int kUsageStatus = 2;

/// Help for a command that ends in another program's command line.
class LauncherFormatter : public config::HelpFormatter {
 public:
  std::string make_usage(const CLI::App* /*app*/, std::string name) const override {
    return "Usage: " + name + " [OPTIONS] -- COMMAND...\n";
  }
};

class CommandLine {
 public:
  CommandLine() {
    app_.formatter(std::make_shared<config::HelpFormatter>());
    app_.set_version_flag("--version", "urnic " URNIC_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer("`urnic SUBCOMMAND --help` describes each one.");
    add_query_options(app_);
    add_run();
    add_exec();
    add_cdi();
    add_device();
    add_inspection_commands(
        [this](auto... words) -> CLI::App& { return add_query(app_, words...); }, query_);
    add_flow_commands();
    add_neighbour();
    add_multicast_commands();
    add_path();
    add_stats();
    add_capture();
    add_fault_commands(app_, std::bind_front(&CommandLine::add_query, this), query_);
  }

  int execute(Command words) {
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

 private:
  void add_run() {
    CLI::App& run = add_launcher("run", "Run a command with RDMA devices of its own", [this] {
      refuse_option("--socket", "run");
      status_ = run_with_private_daemon(run_, command_);
    });
    run.add_option("--nodes", run_.nodes, "How many devices to make (default: 2)")
        ->check(CLI::Range(size_t{1}, config::kMaxDevices));
    run.add_option("--set", run_.assignments,
                   "Set a configuration key, such as device.mtu=1500 or device.urnic1.mtu=1500")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    run.add_option("--lcores", run_.lcores, "How many polling threads to use (default: 1)")
        ->check(CLI::Range(1U, config::kMaxLcores));
    run.add_option("--dma", run_.dma, "How to reach registered memory (default: mapped)")
        ->check(CLI::IsMember({"copy", "mapped"}));
    run.add_option("--flows", run_.flows, "Load this rule file on every device")->type_name("FILE");
    auto* loss = run.add_option("--loss", run_.loss, "Lose this share of RoCE packets, such as 1%")
                     ->type_name("PERCENT");
    run.add_option("--seed", run_.seed, "Which packets --loss picks (default: 0)")
        ->type_name("N")
        ->needs(loss);
    run.add_option("--capture", run_.capture, "Record the whole run in this pcapng file")
        ->type_name("FILE");
    run.add_option("--stats", run_.stats, "At the end, write every device's counters here as JSON")
        ->type_name("FILE");
    run.add_flag("--require-traffic", run_.require_traffic,
                 "Give status 66 if COMMAND succeeds but no QP has received a RoCE packet");
    run.add_option("--log", run_.log,
                   "Write the daemon's log and all explanations here, not to standard error")
        ->type_name("FILE");
    run.add_flag("--netns", run_.netns,
                 "Give each device a kernel interface, in a private user and network namespace");
    run.add_flag("--no-explain", run_.no_explain, "Do not print the reasons for failures");
    run.add_flag("--verbose", run_.verbose, "Show the daemon's debug log");
    run.footer(
        "The devices are urnic0, urnic1, ... on one switch. COMMAND finds their IPv4 addresses in\n"
        "URNIC0_ADDR, URNIC1_ADDR, ... The exit status is COMMAND's, or 125 if urnic fails.");
  }

  void add_exec() {
    add_socket_option(add_launcher("exec", "Run a command against a daemon that is already up",
                                   [this] { exec_with_shim(query_.socket, command_); }));
  }

  void add_cdi() {
    CLI::App& cdi =
        *app_.add_subcommand("cdi", "Let container engines hand out a daemon's devices");
    add_socket_option(cdi);
    cdi.add_option("--name", cdi_.name, "The CDI device is urnic/rdma=NAME (default: all)")
        ->type_name("NAME");
    cdi.add_option("--spec-dir", cdi_.spec_dir, "Where to write the spec (default: /etc/cdi)")
        ->type_name("PATH");
    cdi.footer(
        "It writes a spec of the Container Device Interface, and prints the CDI device's name.\n"
        "To use it: podman run --device urnic/rdma=all IMAGE ibv_devinfo");
    cdi.callback([this] {
      if (!command_.empty()) throw CLI::ExtrasError(command_);
      refuse_option("--json", "cdi");
      write_cdi_spec(query_.socket, cdi_);
    });
  }

  void add_device() {
    add_query(app_, "device", "List the devices and their GIDs", [this] { show_devices(query_); });
  }

  void add_flow_commands() {
    CLI::App& flow = *app_.add_subcommand("flow", "Show, change and explain a device's flow rules");
    flow.require_subcommand(1);
    flow.footer("`urnic flow add --help` describes the rule language.");
    add_query_options(flow);
    const auto verb = [&](const char* name, const char* summary, auto action) -> CLI::App& {
      CLI::App& app = add_query(flow, name, summary, [this, action] { action(query_, flow_); });
      app.add_option("DEVICE", flow_.device, "Such as urnic0")->required();
      return app;
    };

    verb("add", "Add a rule, and print its id", add_flow)
        .footer(steering::language_help())
        ->add_option("RULE", flow_.rule, "Such as 'vxlan.vni=42 actions=tag:7,qp:0x12'")
        ->required();
    verb("list", "List every rule in lookup order, with its id, owner and hits", list_flows);
    verb("del", "Delete one of the operator's rules", delete_flow)
        .add_option("ID", flow_.id, "As `add` and `list` print it")
        ->required();
    verb("load", "Replace all of the operator's rules, or on any error none", load_flows)
        .add_option("FILE", flow_.file, "One rule on each line; - is standard input")
        ->required();
    CLI::App& trace =
        verb("trace", "Say which rules a capture's frames would hit, and why not the others",
             trace_flows);
    trace.add_option("FILE", flow_.file, "pcap or pcapng, of Ethernet; - is standard input")
        ->required();
    trace.add_flag("--egress", flow_.egress, "Take the frames as sent, not received");
    trace.add_option("--max-misses", flow_.max_misses, "How many misses to explain for each frame")
        ->capture_default_str();
  }

  void add_neighbour() {
    add_query(app_, "neighbour", "List the MAC addresses that a device has learned", [this] {
      show_neighbours(query_, device_);
    }).add_option("DEVICE", device_, "Only this device's");
  }

  void add_multicast_commands() {
    CLI::App& mcast = *app_.add_subcommand("mcast", "Show, join and leave multicast groups");
    mcast.require_subcommand(1);
    add_query_options(mcast);
    const auto verb = [&](const char* name, const char* summary, auto action) -> CLI::App& {
      CLI::App& app =
          add_query(mcast, name, summary, [this, action] { action(query_, multicast_); });
      app.add_option("DEVICE", multicast_.device, "Such as urnic0")->required();
      return app;
    };

    verb("list", "List the groups, the operator's joins and an administrator's members",
         list_groups);
    CLI::App& join = verb("join", "Join a group until `leave`, and print its settings", join_group);
    CLI::App& leave = verb("leave", "Undo a `join`", leave_group);
    for (CLI::App* app : {&join, &leave}) {
      app->add_option("GROUP", multicast_.group, "Such as 239.1.2.3 or ff0e::1")->required();
    }
    join.add_option("--qp", multicast_.qp,
                    "Attach this UD queue pair, and give it the group's Q_Key")
        ->type_name("N");
    join.add_flag("--send-only", multicast_.send_only, "Join without receiving");
    leave.add_option("--qp", multicast_.qp, "The queue pair that `join` was given")->type_name("N");
  }

  void add_path() {
    CLI::App& path = add_query(app_, "path", "Show the path record from a port to a neighbour",
                               [this] { show_path(query_, path_); });
    path.add_option("PORT", path_.port, "A device's name, or its GUID as `urnic device` prints it")
        ->required();
    path.add_option("DESTINATION", path_.destination,
                    "An IP address or a MAC; 00:00:00:00:00:00 is the port itself")
        ->required();
  }

  void add_stats() {
    CLI::App& stats =
        add_query(app_, "stats", "Show counters", [this] { show_stats(query_, stats_); });
    stats.add_option("DEVICE", stats_.device, "Only this device's");
    stats.add_flag("--all", stats_.all, "Include counters that are zero");
    stats.add_flag("--prometheus", stats_.prometheus, "Print them all in Prometheus's text format");
  }

  void add_capture() {
    CLI::App& app =
        add_query(app_, "capture", "Record frames as pcapng, with the reason for each drop",
                  [this] { capture(query_, capture_); });
    app.add_option("DEVICE", capture_.device, "Only this device's");
    app.add_option("-w,--write", capture_.file, "Where to write (default: standard output)")
        ->type_name("FILE");
    app.add_option("-f,--filter", capture_.filter,
                   "Only frames with these fields, such as 'bth.dqp=0x11'")
        ->type_name("RULE");
    app.add_option("-c,--count", capture_.count, "Stop after this many frames")->type_name("N");
    app.add_option("-s,--snaplen", capture_.snap_length, "Keep only the start of each frame")
        ->type_name("BYTES");
    app.footer("It runs until it is interrupted. To watch live: urnic capture | wireshark -k -i -");
  }

  CLI::App& add_launcher(const char* name, const char* summary,
                         const std::function<void()>& action) {
    CLI::App* app = app_.add_subcommand(name, summary);
    app->formatter(std::make_shared<LauncherFormatter>());
    app->allow_extras();
    app->preparse_callback([this](size_t /*remaining*/) { launching_ = true; });
    app->callback([this, app, name, action] {
      const std::string usage = std::string("write: urnic ") + name + " [OPTIONS] -- COMMAND...";
      if (const Command extras = app->remaining(); !extras.empty()) {
        throw CLI::ValidationError("'" + extras.front() + "' is not an option; " + usage);
      }
      if (command_.empty()) throw CLI::ValidationError("There is no command to run; " + usage);
      refuse_option("--json", name);
      action();
    });
    return *app;
  }

  CLI::App& add_query(CLI::App& parent, const char* name, const char* summary,
                      const std::function<void()>& action) {
    CLI::App* app = parent.add_subcommand(name, summary);
    add_query_options(*app);
    app->callback([this, action] {
      if (!command_.empty()) throw CLI::ExtrasError(command_);
      action();
    });
    return *app;
  }

  void add_query_options(CLI::App& app) {
    app.add_flag("--json", query_.json, "Print JSON");
    add_socket_option(app);
  }

  void add_socket_option(CLI::App& app) {
    app.add_option("--socket", query_.socket,
                   std::string("The daemon's socket (default: $URNIC_SOCKET, or ") +
                       abi::kDefaultSocketPath + ")")
        ->type_name("PATH");
  }

  void refuse_option(const std::string& option, const char* subcommand) const {
    if (app_.count(option) == 0) return;
    throw CLI::ValidationError(option + " does not apply to `urnic " + subcommand + "`");
  }

  [[nodiscard]] int failure_status(int usual) const {
    return launching_ ? kLauncherFailedStatus : usual;
  }

  CLI::App app_{"Runs programs on urnic, a RoCEv2 NIC in user space, and inspects it.", "urnic"};
  QueryOptions query_{.socket = abi::socket_path_from_environment()};
  RunOptions run_;
  CdiOptions cdi_;
  FlowOptions flow_;
  std::string device_;
  MulticastOptions multicast_;
  PathOptions path_;
  StatsOptions stats_;
  CaptureOptions capture_;
  Command command_;
  bool launching_ = false;
  int status_ = 0;
};

}  // namespace
}  // namespace urnic::cli

int main(int argc, char** argv) {
  return urnic::cli::CommandLine().execute({argv + std::min(argc, 1), argv + argc});
}
