// A finding of one process, once its message has been checked.
#pragma once

#include <infiniband/verbs.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "abi/findings.h"
#include "cli/check/call_stack.h"

namespace urnic::cli {

/// As suppressions and the JSON give them.
inline constexpr auto kQpTypeNames = std::to_array<std::pair<ibv_qp_type, std::string_view>>({
    {IBV_QPT_RC, "rc"},
    {IBV_QPT_UC, "uc"},
    {IBV_QPT_UD, "ud"},
    {IBV_QPT_XRC_SEND, "xrc"},
    {IBV_QPT_RAW_PACKET, "raw"},
});

struct ProcessName {
  std::string program;  ///< its path
  int32_t pid = 0;
  std::string host;  ///< empty outside a cluster
};

/// The first occurrence. Its texts come from the process, and may hold any bytes.
struct FindingDetails {
  [[nodiscard]] std::string_view kind_name() const {
    return abi::kFindingNames.at(static_cast<size_t>(kind));
  }
  [[nodiscard]] bool is_leak() const { return kind == abi::FindingKind::kObjectNotDestroyed; }

  abi::FindingKind kind;
  std::string text;  ///< for a leak, the objects' type
  ProcessName process;
  std::string device;
  uint32_t qp_number = 0;    ///< 0 for none
  std::string_view qp_type;  ///< one of kQpTypeNames, or empty
  std::optional<uint64_t> wr_id;
  uint64_t address = 0;
  uint64_t length = 0;  ///< 0 if it is about no bytes
};

struct Sighting {
  [[nodiscard]] std::span<const CallStack> identifying_stacks() const {
    return std::span(stacks).first(identifying_count);
  }

  FindingDetails details;
  std::vector<CallStack> stacks;
  size_t identifying_count = 0;
};

/// Where the listener sends what it learns, on its own thread.
struct SightingSink {
  /// A sighting comes with a count of 0 as soon as it is known, and with its count at the end.
  std::function<void(const Sighting&, uint64_t count)> add;
  /// Calls the function, sooner or later, with whether a suppression would take the sighting.
  std::function<void(const Sighting&, std::function<void(bool)>)> ask_if_suppressed;
  /// Takes the reason why some findings may be missing.
  std::function<void(const std::string&)> add_gap;
};

}  // namespace urnic::cli
