#include "provider/sysfs/sysfs_paths.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "provider/daemon/guards.h"
#include "provider/sysfs/working_directory.h"

namespace urnic::provider {
namespace {

/// Removes the first name from `path`. Empty if there is none.
std::string_view take_name(std::string_view& path) {
  path.remove_prefix(std::min(path.find_first_not_of('/'), path.size()));
  const std::string_view name = path.substr(0, path.find('/'));
  path.remove_prefix(name.size());
  return name;
}

bool is_name_of_a_root(std::string_view name) {
  return std::ranges::any_of(abi::kSysfsRoots, [&](std::string_view root) {
    return root.ends_with(name) && root[root.size() - name.size() - 1] == '/';
  });
}

/// The part of a root that is `directory` followed by `name`, or empty.
std::string_view step_towards_a_root(std::string_view directory, std::string_view name) {
  for (const std::string_view root : abi::kSysfsRoots) {
    if (!root.starts_with(directory) || !root.substr(directory.size()).starts_with('/')) continue;
    std::string_view rest = root.substr(directory.size());
    if (take_name(rest) == name) return root.substr(0, root.size() - rest.size());
  }
  return {};
}

}  // namespace

Place place_of(std::string_view path) {
  std::string_view reached;
  // How many names the path has gone down from `reached`, away from the roots.
  size_t depth_outside = 0;
  for (std::string_view name; !(name = take_name(path)).empty();) {
    if (name == ".") continue;
    if (name == "..") {
      if (depth_outside == 0) reached = reached.substr(0, reached.rfind('/'));
      if (depth_outside != 0) --depth_outside;
    } else if (const std::string_view next =
                   depth_outside == 0 ? step_towards_a_root(reached, name) : "";
               next.empty()) {
      ++depth_outside;
    } else if (std::ranges::count(abi::kSysfsRoots, next) != 0) {
      return Place::kInside;
    } else {
      reached = next;
    }
  }
  return depth_outside == 0 && !reached.empty() ? Place::kAbove : Place::kElsewhere;
}

Place place_of(int at, const char* path) {
  if (path == nullptr || *path == '\0') return Place::kElsewhere;
  PathBuffer buffer;
  return place_of(absolute_path(at, path, buffer));
}

bool may_be_inside(int at, const char* path) {
  if (path == nullptr || *path == '\0') return false;
  if (*path == '/') {
    const char* first = path + std::strspn(path, "/");
    return (std::strncmp(first, "sys/", 4) == 0 || std::strncmp(first, "dev/", 4) == 0) &&
           place_of(path) == Place::kInside;
  }
  if (at == AT_FDCWD && may_work_inside_sysfs()) return true;
  std::string_view rest(path);
  for (std::string_view name; !(name = take_name(rest)).empty();) {
    if (is_name_of_a_root(name)) return true;
  }
  return false;
}

std::string_view absolute_path(int at, const char* path, PathBuffer& buffer) {
  const std::string_view rest(path);
  if (rest.starts_with('/')) return rest;
  const std::string_view base =
      at == AT_FDCWD ? working_directory(buffer) : path_behind(at, buffer);
  if (!base.starts_with('/') || base.size() + 1 + rest.size() >= buffer.size()) return {};
  std::memmove(buffer.data(), base.data(), base.size());
  buffer[base.size()] = '/';
  rest.copy(&buffer[base.size() + 1], rest.size());
  return {buffer.data(), base.size() + 1 + rest.size()};
}

std::string_view path_behind(int fd, PathBuffer& buffer) {
  std::array<char, 40> link{"/proc/thread-self/fd/"};
  std::to_chars(link.data() + std::strlen(link.data()), &link.back(), fd);
  const std::string_view target = read_link(link.data(), buffer);
  return target.starts_with("/memfd:") ? deleted_name_after(kEntryMemfdPrefix, target) : target;
}

std::string_view deleted_name_after(std::string_view mark, std::string_view target) {
  constexpr std::string_view kDeleted = " (deleted)";
  if (!target.ends_with(kDeleted)) return {};
  target.remove_suffix(kDeleted.size());
  const size_t found = target.find(mark);
  return found == std::string_view::npos ? "" : target.substr(found + mark.size());
}

std::string_view read_link(const char* path, PathBuffer& buffer) {
  const KeptErrno kept;
  const long size = ::syscall(SYS_readlinkat, AT_FDCWD, path, buffer.data(), buffer.size());
  return {buffer.data(), size < 0 || size == std::ssize(buffer) ? 0 : static_cast<size_t>(size)};
}

}  // namespace urnic::provider
