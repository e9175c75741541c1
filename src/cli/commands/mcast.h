// `urnic neighbour`, `urnic mcast` and `urnic path`: whom a device can reach, and how.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/commands.h"

namespace urnic::cli {

struct MulticastOptions {
  std::string device;
  std::string group;
  std::optional<uint32_t> qp;
  bool send_only = false;
};

struct PathOptions {
  std::string port;         ///< a device's name or GUID
  std::string destination;  ///< a MAC or IP address
};

void show_neighbours(const QueryOptions& query, const std::string& device);
void list_groups(const QueryOptions& query, const MulticastOptions& options);
void join_group(const QueryOptions& query, const MulticastOptions& options);
void leave_group(const QueryOptions& query, const MulticastOptions& options);
void show_path(const QueryOptions& query, const PathOptions& options);

}  // namespace urnic::cli
