// What a device can hold. Each limit is both reported to programs and enforced.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>

#include "abi/error.h"

namespace urnic::abi {

inline constexpr uint8_t kPortNumber = 1;
inline constexpr uint32_t kGidTableSize = 32;

// For each device.
inline constexpr uint32_t kMaxQps = 1U << 17;
inline constexpr uint32_t kMaxCqs = 1U << 17;
inline constexpr uint32_t kMaxSrqs = 1U << 16;
inline constexpr uint32_t kMaxPds = 1U << 17;
inline constexpr uint32_t kMaxRegions = 1U << 20;
inline constexpr uint32_t kMaxWindows = 1U << 20;
inline constexpr uint32_t kMaxAddressHandles = 1U << 20;
inline constexpr uint32_t kMaxDeviceMemoryBytes = 1U << 20;
inline constexpr uint32_t kMaxGroups = 4096;
inline constexpr uint32_t kMaxQpsInGroup = 256;
inline constexpr uint32_t kMaxIndirectionTables = 4096;

// For each queue or request.
inline constexpr uint32_t kMaxIndirectionEntries = 1024;
inline constexpr uint32_t kMaxWorkRequests = 1U << 15;
inline constexpr uint32_t kMaxCompletions = 1U << 22;
inline constexpr uint32_t kMaxSge = 30;
inline constexpr uint32_t kMaxInlineBytes = 960;
inline constexpr uint32_t kMaxReadsInFlight = 16;
inline constexpr uint32_t kMaxMessageBytes = 1U << 31;

// The shim checks sizes before it allocates a queue, and the daemon before it believes in one.

template <typename Refusal = Error>
void check_range(const char* name, int64_t value, int64_t lowest, int64_t highest) {
  if (value >= lowest && value <= highest) return;
  throw Refusal(EINVAL, std::string(name) + " is " + std::to_string(value) + ", and must be from " +
                            std::to_string(lowest) + " to " + std::to_string(highest));
}

/// For the size of a queue. Middleware finds the highest by asking for too much.
inline void check_limit(const char* name, int64_t value, int64_t lowest, int64_t highest) {
  if (value > highest) check_range<MinorError>(name, value, lowest, highest);
  check_range(name, value, lowest, highest);
}

inline void check_cq_size(int64_t entries) { check_limit("cqe", entries, 1, kMaxCompletions); }

inline void check_qp_cap(const ibv_qp_cap& cap) {
  check_limit("max_send_wr", cap.max_send_wr, 0, kMaxWorkRequests);
  check_limit("max_recv_wr", cap.max_recv_wr, 0, kMaxWorkRequests);
  check_limit("max_send_sge", cap.max_send_sge, 0, kMaxSge);
  check_limit("max_recv_sge", cap.max_recv_sge, 0, kMaxSge);
  check_limit("max_inline_data", cap.max_inline_data, 0, kMaxInlineBytes);
}

}  // namespace urnic::abi
