#include "cli/output/output_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <optional>
#include <tuple>

#include "cli/output/whole_file.h"

namespace urnic::cli {
namespace {

abi::Error output_error(std::string_view option, const std::string& path) {
  const int code = errno;
  return abi::system_error(fmt::format("{}: cannot write '{}'", option, path), code);
}

/// Standard output or standard error, if `path` names its file.
std::optional<int> standard_stream_at(const std::string& path) {
  struct stat named{};
  if (::stat(path.c_str(), &named) != 0) return std::nullopt;
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat opened{};
    if (::fstat(stream, &opened) == 0 && opened.st_dev == named.st_dev &&
        opened.st_ino == named.st_ino) {
      return stream;
    }
  }
  return std::nullopt;
}

}  // namespace

abi::Fd open_output(std::string_view option, const std::string& path) {
  if (path == "-") {
    throw abi::Error(
        EINVAL, fmt::format("{} needs a file, because standard output is the command's", option));
  }
  const std::optional<int> stream = standard_stream_at(path);
  abi::Fd file(stream ? ::fcntl(*stream, F_DUPFD_CLOEXEC, 0)
                      : ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC,
                               DEFFILEMODE));
  if (!file) throw output_error(option, path);
  return file;
}

ResultFile::ResultFile(std::string option, std::string path)
    : option_(std::move(option)), path_(std::move(path)), kept_(open_output(option_, path_)) {
  const std::filesystem::file_status status = std::filesystem::symlink_status(path_);
  mode_ = static_cast<mode_t>(status.permissions());
  const bool is_plain = std::filesystem::is_regular_file(status);
  if (is_plain && !standard_stream_at(path_) && ::unlink(path_.c_str()) == 0) kept_ = {};
}

void ResultFile::write(std::string_view text) const {
  if (!(kept_ ? write_in_place(text) : replace_file(path_, text, mode_)))
    throw output_error(option_, path_);
}

bool ResultFile::write_in_place(std::string_view text) const {
  if (abi::write_text(kept_.get(), text)) return true;
  const int code = errno;
  if (!standard_stream_at(path_)) std::ignore = ::ftruncate(kept_.get(), 0);
  errno = code;
  return false;
}

}  // namespace urnic::cli
