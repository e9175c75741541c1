#include "cli/check/process_files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>

namespace urnic::cli {
namespace {

constexpr std::string_view kDeletedNote = " (deleted)";

/// Opening a pipe or a device could block, or have effects, so its type is looked at first.
abi::Fd open_regular_file(const std::string& path) {
  const abi::Fd handle(::open(path.c_str(), O_PATH | O_CLOEXEC));
  struct stat status{};
  if (!handle || ::fstat(handle.get(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  const std::string same_file = fmt::format("/proc/self/fd/{}", handle.get());
  return abi::Fd(::open(same_file.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

}  // namespace

std::string without_deleted_note(std::string path) {
  if (path.ends_with(kDeletedNote)) path.resize(path.size() - kDeletedNote.size());
  return path;
}

ProcessFiles::ProcessFiles(pid_t pid)
    : proc_folder_(fmt::format("/proc/{}", pid)),
      program_(open_regular_file(proc_folder_ + "/exe")) {
  std::error_code unknown;
  program_path_ =
      without_deleted_note(std::filesystem::read_symlink(proc_folder_ + "/exe", unknown));
}

abi::Fd ProcessFiles::open(const std::string& path) {
  // Under Valgrind, the kernel's idea of the program is not the process's own.
  if (program_ && path == program_path_) return std::move(program_);
  if (!path.starts_with('/')) return open_regular_file(proc_folder_ + "/cwd/" + path);
  // The process may have mounts of its own, but may also have ended.
  abi::Fd file = open_regular_file(proc_folder_ + "/root" + path);
  if (!file) file = open_regular_file(path);
  return has_lost(path) ? abi::Fd() : std::move(file);
}

bool ProcessFiles::has_lost(const std::string& path) const {
  std::error_code unknown;
  const std::string real_path = std::filesystem::weakly_canonical(path, unknown);
  const std::string ending = fmt::format(" {}{}", unknown ? path : real_path, kDeletedNote);
  std::ifstream mappings(proc_folder_ + "/maps");
  for (std::string line; std::getline(mappings, line);) {
    if (line.ends_with(ending)) return true;
  }
  return false;
}

}  // namespace urnic::cli
