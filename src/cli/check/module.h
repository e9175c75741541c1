// The programs and libraries of checked processes. A file may be deleted or rebuilt during a run,
// so it is opened as soon as a process names it, and read only if a report needs its symbols.
#pragma once

#include <compare>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "abi/fd.h"
#include "cli/check/frame.h"

namespace urnic::cli {

class DebugInfo;

/// Tells apart the files that have had one path. It is all zeros for a file that is not open.
struct FileVersion {
  static FileVersion of(const abi::Fd& file);
  auto operator<=>(const FileVersion&) const = default;

  uint64_t device = 0;
  uint64_t inode = 0;
  int64_t size = 0;
  int64_t modified_seconds = 0;
  int64_t modified_nanoseconds = 0;
};

class Module {
 public:
  Module(uint32_t id, std::string path, abi::Fd file, FileVersion version);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  /// The same in every process that has this version of the file. Never 0.
  [[nodiscard]] uint32_t id() const { return id_; }
  [[nodiscard]] const std::string& path() const { return path_; }
  /// The frames of the call that returns to `address`, the innermost first. Only one thread may
  /// call this.
  const std::vector<Frame>& frames_at(uint64_t address);

 private:
  uint32_t id_;
  std::string path_;
  abi::Fd file_;
  FileVersion version_;
  std::unique_ptr<DebugInfo> debug_info_;
  std::map<uint64_t, std::vector<Frame>> frames_;
};

/// Lets processes share their modules. A module's file closes when its last user has gone.
class ModuleTable {
 public:
  /// `file` is empty if it could not be opened.
  std::shared_ptr<Module> add(const std::string& path, abi::Fd file);

 private:
  struct Entry {
    uint32_t id;
    std::weak_ptr<Module> module;
  };

  std::map<std::tuple<std::string, FileVersion>, Entry> entries_;
};

}  // namespace urnic::cli
