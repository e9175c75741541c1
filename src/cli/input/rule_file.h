// The rule file of `urnic flow load` and `urnic run --flows`.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace urnic::cli {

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
