// The table of configuration keys. The file's reader, --set, `urnicd --check` and the manual's
// reference all come from it.
#pragma once

#include "config/config.h"
#include "config/types/key.h"

namespace urnic::config {

inline constexpr int64_t kFormatVersion = 1;

/// The variables in which the keys are stored. The device's variables hold one device at a time.
struct Draft {
  Config config;  ///< while a device is read, it has the earlier devices
  int64_t version = kFormatVersion;
  InterfaceLookup lookup;
  /// The text of each rule file by its path, because a pipe can be read only once.
  std::map<std::string, std::string> rule_files;

  DeviceSettings device;
  WrittenDevice written;
  Overlay overlay;
  OperatorRules rules;
  uint16_t max_mtu = kMaxEthernetMtu;  ///< what the device's link can carry
};

/// The keys refer to `draft`. They are read in this order, so each can depend on those before it.
Keys keys_of(Draft& draft);

}  // namespace urnic::config
