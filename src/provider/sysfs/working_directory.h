// A working directory among the entries of sysfs.h.
//
// Where the kernel has no such directory, the process works in a stand-in: an empty directory whose
// path ends in the entry's, and which is deleted at once. The kernel passes that on to children
// however they are started, /proc gives its name back, and nothing is left to clean up.
#pragma once

#include <string>

#include "provider/sysfs/sysfs_paths.h"

namespace urnic::provider {

/// False if the process has never worked in a directory of ours.
bool may_work_inside_sysfs();

/// For a stand-in, the path of its entry. It does not allocate, and keeps errno.
std::string_view working_directory(PathBuffer& buffer);

/// Does what chdir() would, for the path of one of our directories.
int enter_directory(const std::string& path);

}  // namespace urnic::provider
