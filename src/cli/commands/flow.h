// `urnic flow`. The daemon parses the rules, so its language is the one that counts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/commands.h"

namespace urnic::cli {

struct FlowOptions {
  std::string device;
  std::vector<std::string> rule;  ///< its words, quoted together or not
  uint32_t id = 0;
  std::string file;  ///< "-" is standard input
  bool egress = false;
  uint32_t max_misses = 100;
};

void add_flow(const QueryOptions& query, const FlowOptions& options);
void list_flows(const QueryOptions& query, const FlowOptions& options);
void delete_flow(const QueryOptions& query, const FlowOptions& options);
void load_flows(const QueryOptions& query, const FlowOptions& options);
void trace_flows(const QueryOptions& query, const FlowOptions& options);

/// A rule file, read once so that even a pipe can serve several devices.
class RuleFile {
 public:
  explicit RuleFile(const std::string& path);

  /// Replaces the operator's rules on the device, and returns the new rules' ids.
  std::vector<uint32_t> load(const std::string& socket, const std::string& device) const;

 private:
  std::string name_;
  std::string text_;
};

}  // namespace urnic::cli
