// The daemon's configuration. Whatever loads is complete and checked: defaults are filled in and
// interfaces are looked up. docs/configuration.md describes the keys.
//
// Every function here throws abi::Error, which names the file, line and key if there is one.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "abi/socket.h"
#include "ctrl/access.h"
#include "ctrl/config/operator_rules.h"
#include "ctrl/host_interface.h"
#include "dataplane/settings.h"

namespace urnic::ctrl {

/// Spelled as spdlog reads them.
inline constexpr std::array<std::string_view, 6> kLogLevels{"trace", "debug", "info",
                                                            "warn",  "error", "off"};

struct Config {
  std::string socket = abi::kDefaultSocketPath;
  std::string log_level = "info";  ///< one of kLogLevels
  bool logs_only_unseen = false;   ///< of the explanations: those that no program prints itself
  AccessSettings access;
  dataplane::Settings dataplane;
  // Both by device name.
  std::map<std::string, OperatorRules> flows;
  std::map<std::string, std::string> own_sockets;

  /// The one socket through which programs can open the device.
  [[nodiscard]] const std::string& socket_of(const std::string& device) const {
    const auto found = own_sockets.find(device);
    return found != own_sockets.end() ? found->second : socket;
  }
};

using InterfaceLookup = std::function<HostInterface(const std::string& name)>;

Config load_config(const std::string& path);

/// Reads TOML `text`. Errors call it `file_name`, and rule files are found relative to that.
Config parse_config(std::string_view text, const std::string& file_name,
                    const InterfaceLookup& lookup = read_host_interface);

/// One device, urnic0, with the MAC, MTU and addresses of a kernel interface.
Config config_for_interface(const std::string& name,
                            const InterfaceLookup& lookup = read_host_interface);

}  // namespace urnic::ctrl
