// The "memory" member of a region, and of a device's stats.
#pragma once

#include "abi/copy_reasons.h"
#include "ctrl/json/request.h"
#include "transport/memory/region_bytes.h"

namespace urnic::ctrl {

inline Json describe_memory(const transport::RegionBytes& bytes) {
  Json reasons = Json::object();
  for (const abi::CopyReasonInfo& info : abi::kCopyReasonTable) {
    const uint64_t count = bytes.copied_because[static_cast<size_t>(info.reason)];
    if (count != 0) reasons[std::string(info.name)] = count;
  }
  return {{"shared_bytes", bytes.shared},
          {"copied_bytes", bytes.copied()},
          {"lost_bytes", bytes.lost},
          {"copied_because", std::move(reasons)}};
}

}  // namespace urnic::ctrl
