#include "cli/launch/process/installation.h"

#include <fmt/format.h>

#include "abi/error.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

/// `folders` are relative to this program's, and the first is that of an installed prefix.
fs::path find_part(const char* name, std::initializer_list<const char*> folders) {
  const fs::path here = find_self().parent_path();
  const auto path_in = [&](const char* folder) {
    return (here / folder / name).lexically_normal();
  };
  for (const char* folder : folders) {
    if (fs::exists(path_in(folder))) return path_in(folder);
  }
  throw abi::Error(ENOENT,
                   fmt::format("{} is missing; install all of urnic with `meson install`, "
                               "or keep the tarball's folder whole and link to its bin/urnic",
                               path_in(*folders.begin()).string()));
}

// Where the parts are in the tarball and in a build folder.
constexpr const char* kTarballLibraries = "../lib";
constexpr const char* kBuiltDaemon = "../daemon";
constexpr const char* kBuiltShim = "../provider";

}  // namespace

fs::path find_self() {
  std::error_code error;
  fs::path self = fs::read_symlink("/proc/self/exe", error);
  if (!error) return self;
  throw abi::Error(error.value(), fmt::format("cannot find urnic's files: /proc/self/exe: {}; "
                                              "mount /proc",
                                              error.message()));
}

fs::path find_daemon() { return find_part("urnicd", {".", kBuiltDaemon}); }

fs::path find_shim() {
  return find_part(kShimName, {URNIC_LIBDIR_FROM_BINDIR, kTarballLibraries, kBuiltShim});
}

fs::path find_heap_hooks() {
  return find_part(kHeapHooksName, {URNIC_LIBDIR_FROM_BINDIR, kTarballLibraries, kBuiltShim});
}

}  // namespace urnic::cli
