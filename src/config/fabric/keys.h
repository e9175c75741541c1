// The table of a fabric file's keys. The reader, the listing and the manual's reference come from
// it.
#pragma once

#include "config/settings.h"
#include "config/types/key.h"

namespace urnic::config {

inline constexpr int64_t kFabricVersion = 1;
inline constexpr size_t kMaxSwitches = 64;
inline constexpr size_t kMaxNics = kMaxDevices;

/// What one place in the file says about links. The values have been checked.
struct WrittenLink {
  std::optional<Value> rate;
  std::optional<Value> delay;
};

struct WrittenUplink {
  Value to;
  WrittenLink link;
};

/// A [[switch]] table. It keeps the values that a later check may have to blame.
struct WrittenSwitch {
  fabric::SwitchSettings settings;  ///< but for the links
  std::optional<Value> name;
  std::vector<Value> hosts;
  std::vector<WrittenUplink> uplinks;
  WrittenLink link;    ///< for all of its links
  WrittenLink uplink;  ///< for its uplinks alone
};

/// The variables in which the keys are stored. They hold one switch at a time.
struct FabricDraft {
  int64_t version = kFabricVersion;
  uint32_t seed = 0;
  WrittenLink link;
  WrittenSwitch current;
};

/// The keys refer to `draft`.
Keys fabric_keys(FabricDraft& draft);

/// Checks the switch's buffer and its ECN thresholds against each other.
void check_buffer(const fabric::SwitchSettings& settings, const Value& table);

/// The name of a host or a switch.
const std::string& read_node_name(const Value& value);
double read_rate(const Value& value);
fabric::Time read_delay(const Value& value);

}  // namespace urnic::config
