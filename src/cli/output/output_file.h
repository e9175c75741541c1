// The files that options of `urnic run` name for it to write.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "abi/fd.h"

namespace urnic::cli {

/// Creates or empties the file that `option` names, for appending. If that is where standard output
/// or standard error already goes, it keeps what it holds.
abi::Fd open_output(std::string_view option, const std::string& path);

/// A file that is written once, at the end of the run. Until then a plain file does not exist, so
/// that no reader can find it stale or half written, however the run ends.
class ResultFile {
 public:
  /// Throws if the file cannot be written.
  ResultFile(std::string option, std::string path);

  void write(std::string_view text) const;

 private:
  [[nodiscard]] bool write_in_place(std::string_view text) const;

  std::string option_;
  std::string path_;
  abi::Fd kept_;     ///< a file that cannot be replaced: a pipe, a device, a link or a mount point
  mode_t mode_ = 0;  ///< of the file that is replaced
};

}  // namespace urnic::cli
