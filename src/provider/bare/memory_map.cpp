#include "provider/bare/memory_map.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include <cerrno>
#include <charconv>

#include "provider/bare/bare_call.h"
#include "provider/tools/marks.h"

namespace urnic::provider {
namespace {

/// The argument of PROCMAP_QUERY, which Linux has from 6.11 on, and older headers lack.
struct AreaQuery {
  enum : uint64_t { kRead = 1, kWrite = 2, kExecute = 4, kShared = 8, kCoveringOrNext = 16 };

  uint64_t size = sizeof(AreaQuery);
  uint64_t query_flags = kCoveringOrNext;
  uint64_t address;
  uint64_t start, end, flags, page_size, offset, inode;
  uint32_t device_major, device_minor, name_size, build_id_size;
  uint64_t name_address, build_id_address;
};
constexpr unsigned long kQueryArea = _IOWR('f', 17, AreaQuery);

Area::Backing backing_named(std::string_view name) {
  if (name.empty() || name == "[heap]" || name.starts_with("[anon:")) {
    return Area::Backing::kAnonymous;
  }
  if (name == "[stack]") return Area::Backing::kStack;
  if (name.starts_with("/anon_hugepage")) return Area::Backing::kHugePages;
  constexpr std::string_view kMemfd = "/memfd:";
  return name.starts_with(kMemfd) && name.substr(kMemfd.size()).starts_with(kPageFileName)
             ? Area::Backing::kPageFile
             : Area::Backing::kOther;
}

int protection_of(bool read, bool write, bool execute) {
  return (read ? PROT_READ : 0) | (write ? PROT_WRITE : 0) | (execute ? PROT_EXEC : 0);
}

/// Parses "start-end rwxp offset major:minor inode   name".
Area parse_area(std::string_view line) {
  const auto word = [&](char separator) {
    const std::string_view text = line.substr(0, line.find(separator));
    line.remove_prefix(std::min(line.find_first_not_of(separator, text.size()), line.size()));
    return text;
  };
  const auto number = [&](char separator, int base) {
    const std::string_view text = word(separator);
    uint64_t value = 0;
    std::from_chars(text.data(), text.data() + text.size(), value, base);
    return value;
  };
  Area area{.range = {number('-', 16), number(' ', 16)}};
  const std::string_view rights = word(' ');
  const auto has = [&](char right) { return rights.find(right) != std::string_view::npos; };
  area.protection = protection_of(has('r'), has('w'), has('x'));
  area.is_shared = has('s');
  area.offset = number(' ', 16);
  area.device_major = number(':', 16);
  area.device_minor = number(' ', 16);
  area.inode = number(' ', 10);
  area.backing = backing_named(line);
  area.name = line;
  return area;
}

}  // namespace

// The main thread's maps file is empty once that thread has ended.
AreaReader::AreaReader(Range range)
    : rest_(range),
      fd_(bare_call(SYS_openat, AT_FDCWD, "/proc/thread-self/maps", O_RDONLY | O_CLOEXEC)),
      has_failed_(fd_ < 0) {}

AreaReader::~AreaReader() {
  if (fd_ >= 0) bare_call(SYS_close, fd_);
}

const Area* AreaReader::next() {
  if (has_failed_ || rest_.is_empty()) return nullptr;
  const bool found = (!reads_text_ && query()) || (reads_text_ && read_area());
  if (!found || area_.range.start >= rest_.end) {
    rest_ = {};
    return nullptr;
  }
  rest_.start = area_.range.end;
  return &area_;
}

/// Falls back to reading the maps file if the kernel cannot answer PROCMAP_QUERY.
bool AreaReader::query() {
  AreaQuery found{.address = rest_.start,
                  .name_size = static_cast<uint32_t>(line_.size()),
                  .name_address = reinterpret_cast<uintptr_t>(line_.data())};
  if (const long result = bare_call(SYS_ioctl, fd_, kQueryArea, &found); result != 0) {
    reads_text_ = result != -ENOENT;
    return false;
  }
  // Valgrind does not know that the request also writes the name.
  tools::mark_initialised({found.name_address, found.name_address + found.name_size});
  const auto has = [&](uint64_t flag) { return (found.flags & flag) != 0; };
  const std::string_view name = found.name_size == 0 ? "" : line_.data();
  area_ = {{found.start, found.end},
           found.offset,
           found.inode,
           protection_of(has(AreaQuery::kRead), has(AreaQuery::kWrite), has(AreaQuery::kExecute)),
           has(AreaQuery::kShared),
           backing_named(name),
           found.device_major,
           found.device_minor,
           name};
  return true;
}

bool AreaReader::read_area() {
  for (std::string_view line; !(line = read_line()).empty();) {
    area_ = parse_area(line);
    if (area_.range.end > rest_.start) return true;
  }
  return false;
}

/// Empty at the end of the file.
std::string_view AreaReader::read_line() {
  size_t length = 0;
  for (;;) {
    if (unread_.empty()) {
      const long count = bare_call(SYS_read, fd_, block_.data(), block_.size());
      has_failed_ = count < 0;
      if (count <= 0) return {};
      unread_ = {block_.data(), static_cast<size_t>(count)};
    }
    const size_t end = unread_.find('\n');
    length += unread_.substr(0, end).copy(&line_[length], line_.size() - 1 - length);
    if (end != std::string_view::npos) {
      unread_.remove_prefix(end + 1);
      line_[length] = '\0';
      return {line_.data(), length};
    }
    unread_ = {};
  }
}

}  // namespace urnic::provider
