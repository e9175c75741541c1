// Opens the programs and libraries that another process has loaded, given its names for them.
#pragma once

#include <sys/types.h>

#include <string>

#include "abi/fd.h"

namespace urnic::cli {

class ProcessFiles {
 public:
  /// Opens the program at once, since it may be deleted as soon as the process has ended.
  explicit ProcessFiles(pid_t pid);

  /// Empty unless `path` is a regular file, and is still the one that the process loaded.
  [[nodiscard]] abi::Fd open(const std::string& path);

 private:
  [[nodiscard]] bool has_lost(const std::string& path) const;

  std::string proc_folder_;
  std::string program_path_;
  abi::Fd program_;
};

/// `path` without the note that the kernel adds to the name of a deleted file.
std::string without_deleted_note(std::string path);

}  // namespace urnic::cli
