#include "ctrl/daemon.h"

#include <spdlog/spdlog.h>

#include <condition_variable>

#include "ctrl/explain/explainer.h"
#include "ctrl/interface_watcher.h"
#include "ctrl/socket/frontend.h"

namespace urnic::ctrl {
namespace {

Adapters adapters_of(dataplane::Dataplane& dataplane, const config::Config& config,
                     Explainer& explainer) {
  Adapters adapters;
  for (const auto& device : dataplane.devices()) {
    const config::DeviceSettings& settings = device->settings();
    spdlog::info("{}: {} mac {} mtu {}", settings.name, settings.describe_link(),
                 settings.mac.to_string(), settings.mtu);
    if (const auto flows = config.flows.find(settings.name); flows != config.flows.end()) {
      const std::scoped_lock lock(device->flows_mutex());
      flows->second.install(device->flows());
    }
    adapters.push_back(std::make_shared<Adapter>(*device, explainer, dataplane.fabric()));
  }
  return adapters;
}

/// Starting an af_packet port sets its interface's MAC again, at which the kernel forgets the
/// interface's permanent neighbours. They are put back.
std::unique_ptr<dataplane::Dataplane> start_dataplane(const config::Settings& settings) {
  std::map<std::string, config::HostInterface> before;
  for (const config::DeviceSettings& device : settings.devices) {
    if (!device.interface.empty())
      before[device.interface] = config::read_host_interface(device.interface);
  }
  auto dataplane = std::make_unique<dataplane::Dataplane>(settings);
  for (const auto& [name, host] : before) config::add_host_neighbours(name, host.neighbours);
  return dataplane;
}

std::vector<steering::Rule> operator_rules_in(const steering::FlowTable& table) {
  std::vector<steering::Rule> rules;
  for (const steering::ListedRule& listed : table.list()) {
    if (listed.rule->owner == config::kOperator) rules.push_back(*listed.rule);
  }
  return rules;
}

/// The main socket, and those that devices have of their own.
std::map<std::string, SocketFile> open_sockets(const config::Config& config) {
  std::map<std::string, SocketFile> sockets;
  sockets.try_emplace(config.socket, config.socket, config.access);
  for (const config::DeviceSettings& device : config.dataplane.devices) {
    const std::string& path = config.socket_of(device.name);
    sockets.try_emplace(path, path, config.access);
  }
  return sockets;
}

}  // namespace

struct Daemon::Parts {
  explicit Parts(const config::Config& config)
      : sockets(open_sockets(config)),
        dataplane(start_dataplane(config.dataplane)),
        watcher(*dataplane),
        explainer(*dataplane, config),
        adapters(adapters_of(*dataplane, config, explainer)) {
    if (config.access.run_as) become(*config.access.run_as);
    for (const auto& [path, socket] : sockets) {
      frontends.emplace_back(path, socket, config, adapters, dataplane->control(),
                             dataplane->lcores());
    }
  }
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;

  ~Parts() {
    const std::jthread guard([this](const std::stop_token& stop) { exit_if_stalled(stop); });
    frontends.clear();
    dataplane->control().call([&] {
      for (const auto& adapter : adapters) adapter->operator_joins().clear();
    });
  }

  /// A context cannot be closed while a copy waits for its page, and the page may never come.
  void exit_if_stalled(const std::stop_token& stop) {
    constexpr std::chrono::seconds kPatience{2};
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any timer;
    while (!timer.wait_for(lock, stop, kPatience, [&] { return stop.stop_requested(); })) {
      if (!dataplane->lcores().has_suspended_work()) continue;
      spdlog::warn("stopping without waiting for a page that a program has yet to supply");
      spdlog::default_logger()->flush();
      for (const auto& [path, socket] : sockets) ::unlink(path.c_str());
      std::_Exit(EXIT_SUCCESS);
    }
  }

  // First, so that a second daemon stops before it touches any port.
  std::map<std::string, SocketFile> sockets;
  std::unique_ptr<dataplane::Dataplane> dataplane;
  InterfaceWatcher watcher;
  Explainer explainer;
  Adapters adapters;
  std::list<Frontend> frontends;
};

Daemon::Daemon(const config::Config& config) : parts_(std::make_unique<Parts>(config)) {}

Daemon::~Daemon() = default;

void Daemon::reload_rules(const config::Config& config) {
  for (const auto& [name, rules] : config.flows) find_adapter(parts_->adapters, name);
  const config::OperatorRules none;
  // Every device's rules are locked throughout, so that a refusal can be undone.
  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<std::pair<steering::FlowTable*, std::vector<steering::Rule>>> replaced;
  try {
    for (const auto& adapter : parts_->adapters) {
      locks.emplace_back(adapter->device().flows_mutex());
      steering::FlowTable& table = adapter->device().flows();
      std::vector<steering::Rule> before = operator_rules_in(table);
      const auto found = config.flows.find(adapter->name());
      (found != config.flows.end() ? found->second : none).install(table);
      replaced.emplace_back(&table, std::move(before));
    }
  } catch (const abi::Error&) {
    // The files were checked, so this is a clash with a program's rule.
    for (const auto& [table, before] : replaced) table->replace(config::kOperator, before);
    throw;
  }
}

}  // namespace urnic::ctrl
