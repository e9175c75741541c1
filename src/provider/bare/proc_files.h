// Reading files and folders of /proc with no allocation, and with no call that a hook can see.
#pragma once

#include <dirent.h>
#include <fcntl.h>

#include <array>
#include <charconv>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

#include "provider/bare/bare_call.h"

namespace urnic::provider {

/// If the file cannot be opened, every method fails.
class ProcFile {
 public:
  explicit ProcFile(const char* path) : fd_(open(AT_FDCWD, path)) {}
  ProcFile(const ProcFile& folder, const char* path) : fd_(open(folder.fd_, path)) {}
  ProcFile(const ProcFile&) = delete;
  ProcFile& operator=(const ProcFile&) = delete;
  ~ProcFile() {
    if (fd_ >= 0) bare_call(SYS_close, fd_);
  }

  [[nodiscard]] long fd() const { return fd_; }

  /// As much of the file as fits in `buffer`. Empty after a failure.
  [[nodiscard]] std::string_view read(std::span<char> buffer, uint64_t offset = 0) const {
    const long size = bare_call(SYS_pread64, fd_, buffer.data(), buffer.size(), offset);
    return {buffer.data(), static_cast<size_t>(size < 0 ? 0 : size)};
  }

  /// Whether the folder could be listed, and `holds(name)` is true for each entry but "." and "..".
  template <typename Predicate>
  [[nodiscard]] bool all_entries(const Predicate& holds) const {
    alignas(dirent64) std::array<char, 1024> block;
    if (bare_call(SYS_lseek, fd_, 0, SEEK_SET) < 0) return false;
    for (;;) {
      const long size = bare_call(SYS_getdents64, fd_, block.data(), block.size());
      if (size <= 0) return size == 0;
      for (long offset = 0; offset < size;) {
        const char* name = &block[offset + offsetof(dirent64, d_name)];
        if (*name != '.' && !holds(name)) return false;
        uint16_t length = 0;
        std::memcpy(&length, &block[offset + offsetof(dirent64, d_reclen)], sizeof(length));
        offset += length;
      }
    }
  }

 private:
  static long open(long folder, const char* path) {
    return bare_call(SYS_openat, folder, path, O_RDONLY | O_CLOEXEC);
  }

  long fd_;
};

/// Removes blanks and a number from the start of `text`. The number is decimal, or starts with 0x.
inline std::optional<uint64_t> take_proc_number(std::string_view& text) {
  while (text.starts_with(' ') || text.starts_with('\t')) text.remove_prefix(1);
  const bool is_hex = text.starts_with("0x");
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data() + (is_hex ? 2 : 0),
                                            text.data() + text.size(), number, is_hex ? 16 : 10);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(end - text.data());
  return number;
}

}  // namespace urnic::provider
