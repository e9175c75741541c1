// A temporary directory that only this user can enter.
#pragma once

#include <filesystem>

namespace urnic::cli {

/// Its path is short enough to hold a socket, and plain enough for LD_PRELOAD. It is in $TMPDIR if
/// that allows both. The destructor removes it with its contents.
class PrivateDirectory {
 public:
  PrivateDirectory();
  PrivateDirectory(const PrivateDirectory&) = delete;
  PrivateDirectory& operator=(const PrivateDirectory&) = delete;
  ~PrivateDirectory();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace urnic::cli
