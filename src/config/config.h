// The daemon's configuration. Whatever loads is complete and checked: defaults are filled in and
// interfaces are looked up. keys/keys.cpp declares the keys.
//
// The file and the command line make one tree of nodes, which the table of keys then reads into a
// Config. Every function here throws abi::Error, which says where the fault was written.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "abi/socket.h"
#include "config/access_settings.h"
#include "config/host_interface.h"
#include "config/logged_explanations.h"
#include "config/operator_rules.h"
#include "config/settings.h"

namespace urnic::config {

/// Spelled as spdlog reads them.
inline constexpr std::array<std::string_view, 6> kLogLevels{"trace", "debug", "info",
                                                            "warn",  "error", "off"};

/// The keys of a device that its settings hold in another form, or not at all.
struct WrittenDevice {
  std::string socket;  ///< empty for the daemon's
  std::optional<std::vector<Address>> addresses;
  std::vector<wire::IpAddress> gateways;
  std::vector<Route> routes;
  std::string flow_file;
  std::vector<std::string> flows;
};

struct Config {
  std::string socket = abi::kDefaultSocketPath;
  std::string log_level = "info";  ///< one of kLogLevels
  LoggedExplanations logged_explanations = LoggedExplanations::kAll;
  AccessSettings access;
  Settings dataplane;
  std::string fabric_file;  ///< the absolute path from which `dataplane.fabric` came
  // Both maps are keyed by device name.
  std::map<std::string, OperatorRules> flows;
  std::map<std::string, WrittenDevice> written;

  /// The one socket through which programs can open the device.
  [[nodiscard]] const std::string& socket_of(const std::string& device) const {
    const auto found = written.find(device);
    return found != written.end() && !found->second.socket.empty() ? found->second.socket : socket;
  }
};

/// What a command line changes in a configuration.
struct Overrides {
  /// An option that stands for a key, as --lcores does.
  struct Option {
    std::string words;  ///< what errors call it, such as "--lcores 2"
    std::string key;
    std::string value;  ///< taken as it is, quotes and all
  };

  std::vector<Option> options;
  std::vector<std::string> assignments;  ///< what follows each --set, in order
  /// The keys and tables that the assignments must leave alone, each with the reason.
  std::map<std::string, std::string, std::less<>> refusals;
  /// A fabric that has been read already, in place of the key `fabric`.
  std::optional<fabric::Topology> fabric;

  /// Does nothing if the option was not given.
  void add_option(const std::string& name, const std::string& key,
                  const std::optional<std::string>& value) {
    if (value) options.push_back({name + " " + *value, key, *value});
  }
};

using InterfaceLookup = std::function<HostInterface(const std::string& name)>;

Config load_config(const std::string& path, const Overrides& overrides = {});

/// Reads TOML `text`. Errors call it `file_name`, and rule files are found relative to that.
Config parse_config(std::string_view text, const std::string& file_name,
                    const InterfaceLookup& lookup = read_host_interface,
                    const Overrides& overrides = {});

/// One device, urnic0, with the MAC, MTU and addresses of a kernel interface.
Config config_for_interface(const std::string& name,
                            const InterfaceLookup& lookup = read_host_interface,
                            Overrides overrides = {});

/// Starts from `defaults`, which have the form of assignments. Errors call them `source`.
Config config_from_defaults(const std::string& source, const std::vector<std::string>& defaults,
                            const Overrides& overrides,
                            const InterfaceLookup& lookup = read_host_interface);

/// Every key with its value, as a file that loads to the same settings.
std::string list_config(const Config& config);

}  // namespace urnic::config
