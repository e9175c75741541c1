// A temporary directory that only this user can enter.
#pragma once

#include <filesystem>
#include <string_view>

namespace urnic::cli {

/// Its path is short enough to hold a socket, and plain enough for LD_PRELOAD. It is in $TMPDIR if
/// that allows both. The destructor removes it with its contents.
class PrivateDirectory {
 public:
  /// If it `admits_others`, they can use a file that share() has linked, given its key.
  explicit PrivateDirectory(bool admits_others);
  PrivateDirectory(const PrivateDirectory&) = delete;
  PrivateDirectory& operator=(const PrivateDirectory&) = delete;
  ~PrivateDirectory();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool admits_others() const { return path_ != outer_path_; }

  /// Links the file beside the directory, under a random name that serves as a key, and returns the
  /// link. Requires `admits_others`.
  [[nodiscard]] std::filesystem::path share(const std::filesystem::path& file) const;
  /// `library`, or a link to it if LD_PRELOAD cannot hold its path.
  [[nodiscard]] std::filesystem::path preloadable(const std::filesystem::path& library) const;
  /// Where to put a file that needs no key. No other user can list or change this directory.
  [[nodiscard]] const std::filesystem::path& outer_path() const { return outer_path_; }

 private:
  std::filesystem::path outer_path_;  ///< the parent of `path_`, or the same if it admits no others
  std::filesystem::path path_;
};

/// Makes a file in such a directory, which any user who can reach it may read. Throws abi::Error.
void write_run_file(const std::filesystem::path& path, std::string_view text);

}  // namespace urnic::cli
