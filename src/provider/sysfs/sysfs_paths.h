// Tells from its text whether a path may lead to the entries of sysfs.h. Every path that a program
// uses comes through here, from signal handlers too, so nothing allocates, locks or changes errno.
#pragma once

#include <string_view>

#include "abi/sysfs_commands.h"

namespace urnic::provider {

/// Room for any path that is ours. The functions that fill one return a view of it, which is empty
/// if they fail.
using PathBuffer = abi::LookUpFile::Path;

/// An open entry is a memfd with this name, followed by its path.
inline constexpr std::string_view kEntryMemfdPrefix = "urnic:";

/// Where a path lies relative to abi::kSysfsRoots.
enum class Place {
  kElsewhere,
  kAbove,   ///< a directory on the way to a root, other than "/"
  kInside,  ///< it passes through a root, though it may leave again
};

/// `path` is absolute.
Place place_of(std::string_view path);
/// For a path that is relative to the directory `at`, this makes a system call.
Place place_of(int at, const char* path);

/// False if the path cannot be inside a root, unless it starts from a descriptor that is. It makes
/// no system call.
bool may_be_inside(int at, const char* path);

/// Puts the path of the directory `at` before a relative `path`.
std::string_view absolute_path(int at, const char* path, PathBuffer& buffer);

/// The path that `fd` was opened from, whether the file is the kernel's or ours.
std::string_view path_behind(int fd, PathBuffer& buffer);

/// If a link of /proc leads to a deleted file whose name contains `mark`, the rest of that name.
std::string_view deleted_name_after(std::string_view mark, std::string_view target);
std::string_view read_link(const char* path, PathBuffer& buffer);

}  // namespace urnic::provider
