#include "cli/launch/installation.h"

#include <fmt/format.h>

#include "abi/error.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

fs::path find_part(const char* name, const char* installed_folder, const char* build_folder) {
  std::error_code error;
  const fs::path here = fs::read_symlink("/proc/self/exe", error).parent_path();
  if (error) {
    throw abi::Error(error.value(), fmt::format("cannot find {}: /proc/self/exe: {}; mount /proc",
                                                name, error.message()));
  }
  fs::path installed = (here / installed_folder / name).lexically_normal();
  if (fs::exists(installed)) return installed;
  fs::path built = (here / build_folder / name).lexically_normal();
  if (fs::exists(built)) return built;
  throw abi::Error(ENOENT, fmt::format("{} is missing; install all of urnic with `meson install`",
                                       installed.string()));
}

}  // namespace

fs::path find_daemon() { return find_part("urnicd", ".", "../daemon"); }

fs::path find_shim() { return find_part(kShimName, URNIC_LIBDIR_FROM_BINDIR, "../provider"); }

}  // namespace urnic::cli
