#include "provider/memory/memory_map.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <string>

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
  constexpr std::string_view kMemfd = "/memfd:";
  return name.starts_with(kMemfd) && name.substr(kMemfd.size()).starts_with(kPageFileName)
             ? Area::Backing::kPageFile
             : Area::Backing::kOther;
}

int protection_of(bool read, bool write, bool execute) {
  return (read ? PROT_READ : 0) | (write ? PROT_WRITE : 0) | (execute ? PROT_EXEC : 0);
}

/// From "start-end rwxp offset major:minor inode   name".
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
  word(' ');
  area.inode = number(' ', 10);
  area.backing = backing_named(line);
  return area;
}

/// It makes bare system calls, since the C library's are hooked, and are cancellation points.
class MapsFile {
 public:
  // The first thread's file is empty once that thread has ended.
  MapsFile()
      : fd_(::syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/maps", O_RDONLY | O_CLOEXEC)) {}
  MapsFile(const MapsFile&) = delete;
  MapsFile& operator=(const MapsFile&) = delete;
  ~MapsFile() { ::syscall(SYS_close, fd_); }

  /// Costs the same however many areas lie before the range.
  [[nodiscard]] std::optional<std::vector<Area>> query(Range range) const {
    std::vector<Area> areas;
    std::array<char, 256> name{};
    while (!range.is_empty()) {
      AreaQuery found{.address = range.start,
                      .name_size = name.size(),
                      .name_address = reinterpret_cast<uintptr_t>(name.data())};
      if (::syscall(SYS_ioctl, fd_, kQueryArea, &found) != 0) {
        if (errno == ENOENT) break;
        return std::nullopt;
      }
      if (found.start >= range.end) break;
      const auto has = [&](uint64_t flag) { return (found.flags & flag) != 0; };
      areas.push_back(
          {{found.start, found.end},
           found.offset,
           found.inode,
           protection_of(has(AreaQuery::kRead), has(AreaQuery::kWrite), has(AreaQuery::kExecute)),
           has(AreaQuery::kShared),
           backing_named(found.name_size == 0 ? "" : name.data())});
      range.start = found.end;
    }
    return areas;
  }

  [[nodiscard]] std::optional<std::vector<Area>> read(Range range) const {
    std::vector<Area> areas;
    std::string text;
    std::array<char, 4096> block{};
    for (;;) {
      const long count = TEMP_FAILURE_RETRY(::syscall(SYS_read, fd_, block.data(), block.size()));
      if (count < 0) return std::nullopt;
      if (count == 0) return areas;
      text.append(block.data(), count);
      size_t start = 0;
      for (size_t end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
        const Area area = parse_area(std::string_view(text).substr(start, end - start));
        if (area.range.start >= range.end) return areas;
        if (area.range.end > range.start) areas.push_back(area);
      }
      text.erase(0, start);
    }
  }

 private:
  long fd_;
};

}  // namespace

std::optional<std::vector<Area>> areas_in(Range range) {
  const MapsFile maps;
  std::optional<std::vector<Area>> areas = maps.query(range);
  return areas ? std::move(areas) : maps.read(range);
}

std::optional<std::vector<Area>> all_areas() { return MapsFile().read({0, UINT64_MAX}); }

}  // namespace urnic::provider
