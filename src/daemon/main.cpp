// urnicd: reads its configuration, then runs the NIC until it is told to stop.
#include <fcntl.h>
#include <malloc.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <optional>

#include "abi/fd.h"
#include "abi/process_limits.h"
#include "config/config.h"
#include "config/help_formatter.h"
#include "ctrl/daemon.h"
#include "daemon/log.h"
#include "dataplane/events/pipe_watcher.h"

namespace urnic {
namespace {

constexpr int kUsageStatus = 2;

struct Options {
  std::optional<std::string> config_file;
  std::optional<std::string> interface;
  std::optional<std::string> socket;
  std::optional<std::string> log_level;
  std::vector<std::string> assignments;
  int log_fd = -1;
  int ready_fd = -1;
  bool check = false;
};

std::string complaint_about_descriptor(const std::string& text) {
  int fd = -1;
  const bool open = CLI::detail::lexical_cast(text, fd) && ::fcntl(fd, F_GETFD) >= 0;
  return open ? "" : text + " is not an open descriptor";
}

void declare_options(CLI::App& app, Options& options) {
  app.set_version_flag("--version", "urnicd " URNIC_VERSION);
  auto* config =
      app.add_option("--config", options.config_file, "Read the devices from a TOML file");
  config->type_name("FILE");
  app.add_option("--interface", options.interface,
                 "Serve one device with this interface's MAC, MTU and addresses")
      ->type_name("NAME")
      ->excludes(config);
  app.add_option("--set", options.assignments, "Set a configuration key, such as device.mtu=1500")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  app.add_option("--socket", options.socket,
                 fmt::format("Listen here (default: the file's, or {})", abi::kDefaultSocketPath))
      ->type_name("PATH");
  app.add_option("--log-level", options.log_level, "Log this much (default: the file's, or info)")
      ->type_name("LEVEL")
      ->check(CLI::IsMember(
          std::vector<std::string>(config::kLogLevels.begin(), config::kLogLevels.end())));
  app.add_option("--log-fd", options.log_fd,
                 "Log to this descriptor, and keep standard error for fatal errors")
      ->type_name("FD")
      ->check(complaint_about_descriptor);
  auto* check =
      app.add_flag("--check", options.check, "Check the configuration, print every key, then exit");
  app.add_option("--ready-fd", options.ready_fd,
                 "Once clients can connect, write a newline to this descriptor and close it")
      ->type_name("FD")
      ->check(complaint_about_descriptor)
      ->excludes(check);
  app.callback([&options] {
    if (!options.config_file && !options.interface) {
      throw CLI::RequiredError("--config FILE or --interface NAME");
    }
  });
}

config::Config make_config(const Options& options) {
  config::Overrides overrides{.assignments = options.assignments};
  overrides.add_option("--socket", "socket", options.socket);
  overrides.add_option("--log-level", "log_level", options.log_level);
  return options.config_file ? config::load_config(*options.config_file, overrides)
                             : config::config_for_interface(*options.interface,
                                                            config::read_host_interface, overrides);
}

void print_config(const config::Config& config) {
  fmt::print("{}", config::list_config(config));
  if (std::fflush(stdout) != 0) throw abi::system_error("cannot write the output");
}

/// Every client and completion channel costs descriptors, and the usual soft limit is 1,024.
void raise_descriptor_limit() {
  rlimit limit{};
  abi::checked(::getrlimit(RLIMIT_NOFILE, &limit), "cannot read the descriptor limit");
  limit.rlim_cur = limit.rlim_max;
  if (::setrlimit(RLIMIT_NOFILE, &limit) != 0) {
    spdlog::warn("{}", abi::system_error("cannot raise the descriptor limit").what());
  }
}

/// malloc_trim() leaves the top of a thread's arena alone, so free() must be able to return it.
void configure_allocator() {
  // Small blocks then merge when they are freed, and not all at once under the lock of a trim.
  ::mallopt(M_MXFAST, 0);
  // This is the default, but setting it stops glibc from raising it to as much as 64 MiB.
  ::mallopt(M_TRIM_THRESHOLD, 128 << 10);
}

void report_ready(const abi::Fd& ready) {
  if (ready) abi::checked(::write(ready.get(), "\n", 1), "cannot write to --ready-fd");
}

void reload(ctrl::Daemon& daemon, const Options& options) {
  if (!options.config_file && options.assignments.empty()) {
    return spdlog::warn("SIGHUP: there is no --config to read again");
  }
  try {
    daemon.reload_rules(make_config(options));
    spdlog::info("reloaded the rules of {}; other changes need a restart",
                 options.config_file.value_or("--set"));
  } catch (const abi::Error& error) {
    spdlog::error("keeping the old rules: {}", error.what());
  }
}

/// Tells systemd, for a unit of Type=notify.
void notify_service_manager(std::string_view state) {
  const char* name = ::secure_getenv("NOTIFY_SOCKET");
  if (name == nullptr) return;
  sockaddr_un address = abi::socket_address(name);
  if (name[0] == '@') address.sun_path[0] = '\0';
  const abi::Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ::sendto(socket.get(), state.data(), state.size(), 0, reinterpret_cast<const sockaddr*>(&address),
           offsetof(sockaddr_un, sun_path) + std::strlen(name));
}

void serve(const Options& options, const config::Config& config) {
  abi::Fd ready(options.ready_fd);
  // Blocked before any thread starts, so that all inherit the mask and only sigwait sees them.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGHUP);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  start_logging(config.log_level, options.log_fd);
  raise_descriptor_limit();
  configure_allocator();
  // Started from here, its thread cannot inherit the CPU of a pinned lcore.
  dataplane::PipeWatcher::instance();

  ctrl::Daemon daemon(config);
  spdlog::info("version {} is ready on {}", URNIC_VERSION, config.socket);
  report_ready(std::exchange(ready, {}));
  notify_service_manager("READY=1");

  int signal = 0;
  while (::sigwait(&signals, &signal) == 0 && signal == SIGHUP) reload(daemon, options);
  spdlog::info("stopping on SIG{}", ::sigabbrev_np(signal));
}

int run(int argc, char** argv) {
  CLI::App app("A RoCEv2 NIC in user space.", "urnicd");
  app.formatter(std::make_shared<config::HelpFormatter>());
  Options options;
  declare_options(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }

  const config::Config config = make_config(options);
  if (options.check) {
    print_config(config);
  } else {
    serve(options, config);
    check_log_is_whole();
  }
  return 0;
}

}  // namespace
}  // namespace urnic

int main(int argc, char** argv) {
  try {
    return urnic::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "urnicd: %s\n", urnic::abi::text_with_limit(error).c_str());
    return EXIT_FAILURE;
  }
}
