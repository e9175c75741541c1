// What the process and the daemon hold, seen from outside the shim.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "pinning/mappings.h"

namespace urnic::pinning {

/// The bytes of this process's regions.
struct RegionBytes {
  uint64_t shared = 0;
  uint64_t copied = 0;
};

/// Asks the program that URNIC_CLI names. Another NIC has none.
inline RegionBytes region_bytes() {
  RegionBytes bytes;
  if (std::getenv("URNIC_CLI") == nullptr) return bytes;
  FILE* const listing = ::popen("\"$URNIC_CLI\" --json mr", "r");  // NOLINT(cert-env33-c)
  require_call(listing != nullptr, "popen");
  for (const nlohmann::json& region : nlohmann::json::parse(listing)) {
    if (region.at("pid") != ::getpid()) continue;
    bytes.shared += region.at("memory").at("shared_bytes").get<uint64_t>();
    bytes.copied += region.at("memory").at("copied_bytes").get<uint64_t>();
  }
  require(::pclose(listing) == 0, "urnic could not list the regions");
  return bytes;
}

struct Holdings {
  static constexpr const char* kPageFile = "urnic-pages";

  Holdings() {
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      ++descriptors;
      struct stat status{};
      if (is_test_memory(read_symlink(entry).string()) &&
          ::stat(entry.path().c_str(), &status) == 0) {
        file_blocks += status.st_blocks;
      }
    }
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      size_t dash = 0;
      const uint64_t start = std::stoull(line, &dash, 16);
      // Heap pages that became private beside running threads stay a private mapping of the file.
      const bool is_heap =
          line.find("p ") < line.find(' ') + 5 && line.find(kPageFile) != line.npos;
      if (is_test_memory(line) && !is_heap) file_mappings += line + '\n';
      mapped_bytes += std::stoull(line.substr(dash + 1), nullptr, 16) - start;
    }
    // The heap's own size is the allocator's business.
    mapped_bytes -= address_of(::sbrk(0));
  }

  /// The test's own files, and the one to which the shim moves pages.
  static bool is_test_memory(std::string_view name) {
    const std::array<std::string_view, 4> marks{kFileName, "/SYSV", "/dev/zero", kPageFile};
    return std::any_of(marks.begin(), marks.end(),
                       [&](std::string_view mark) { return name.find(mark) != name.npos; });
  }

  size_t descriptors = 0;
  int64_t file_blocks = 0;
  std::string file_mappings;
  uint64_t mapped_bytes = 0;  ///< only a difference between two of these means anything
};

}  // namespace urnic::pinning
