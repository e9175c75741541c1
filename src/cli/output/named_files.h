// The files that a command line names. Each output option empties its file, so no other option may
// name the same file.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace urnic::cli {

class NamedFiles {
 public:
  /// Several options may read one file. These throw abi::Error if two options clash.
  void add_input(const char* option, const std::optional<std::string>& path) {
    if (path) add({option, false}, *path);
  }
  void add_output(const char* option, const std::optional<std::string>& path) {
    if (path) add({option, true}, *path);
  }

 private:
  struct Use {
    const char* option;
    bool writes;
  };

  void add(Use use, const std::string& path);

  std::map<std::filesystem::path, Use> uses_;
};

}  // namespace urnic::cli
