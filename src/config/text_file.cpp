#include "config/text_file.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <array>

#include "abi/fd.h"

namespace urnic::config {

std::string read_text_file(const std::string& path, std::string_view kind, size_t max_bytes) {
  const std::string failure = fmt::format("cannot read the {} {}", kind, path);
  // Reopening standard input fails if it is a socket, or another user's pipe.
  const int fd = path == "/dev/stdin" ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                      : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const abi::Fd file(abi::checked(fd, failure.c_str()));
  std::string text;
  std::array<char, 16384> block{};
  while (const ssize_t got = TEMP_FAILURE_RETRY(::read(file.get(), block.data(), block.size()))) {
    text.append(block.data(), abi::checked(got, failure.c_str()));
    if (text.size() > max_bytes) {
      throw abi::Error(EFBIG,
                       fmt::format("{}: it is over the limit of {} bytes", failure, max_bytes));
    }
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw abi::Error(EINVAL, failure + ": it is UTF-16; save it as UTF-8");
  }
  if (text.find('\0') != std::string::npos) {
    throw abi::Error(EINVAL, failure + ": it has NUL bytes; expected UTF-8 text");
  }
  return text;
}

}  // namespace urnic::config
