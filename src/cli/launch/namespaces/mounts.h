// The steps from which a run builds its mounts. Each throws abi::Error.
#pragma once

#include <sys/types.h>

#include <filesystem>

namespace urnic::cli {

void mount_or_throw(const std::filesystem::path& source, const std::filesystem::path& target,
                    const char* type, unsigned long flags, const char* options = nullptr);
/// Binds a file, or a directory with the mounts below it.
void bind_tree(const std::filesystem::path& source, const std::filesystem::path& target);
void cover_with_tmpfs(const std::filesystem::path& directory, mode_t mode = 0755);
void unmount(const std::filesystem::path& directory);

/// The flags for a new sysfs or proc. In a user namespace, it must have the restrictions of the one
/// that is at `directory`.
unsigned long restrictions_of(const std::filesystem::path& directory);

/// Makes `target`, which is in a tmpfs, the same as `source`.
void mirror_entry(const std::filesystem::path& source, const std::filesystem::path& target);
/// Mounts a copy over `directory`, to which entries can be added that the machine does not see.
void make_extensible(const std::filesystem::path& directory);

}  // namespace urnic::cli
