#include "cli/launch/process/environment.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "abi/findings.h"
#include "abi/socket.h"
#include "cli/launch/process/installation.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kShimPrefix = "liburnic.so";

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string join(const std::string& first, const std::string& second) {
  return first.empty() || second.empty() ? first + second : first + ':' + second;
}

/// Never /tmp: if its cleaner removed the folder, another user could make one of the same name.
fs::path parent_for_links(const fs::path& library) {
  for (const std::string& folder : {std::string("/run"), variable("XDG_RUNTIME_DIR")}) {
    const bool suits = folder.starts_with('/') && fits_in_preload(folder);
    if (suits && ::access(folder.c_str(), W_OK) == 0) return folder;
  }
  throw abi::Error(EACCES,
                   fmt::format("the dynamic linker can preload {} only through a link; set "
                               "XDG_RUNTIME_DIR to a folder of your own for that, or move urnic to "
                               "a path without ':', ';' or '$'",
                               library.string()));
}

/// A link with a plain path. Nothing is left to remove it once the command has replaced this
/// process, so each user has one link for each copy of a library, which later commands use again.
fs::path lasting_link_to(const fs::path& library) {
  const fs::path folder = parent_for_links(library) / fmt::format("urnic-links-{}", ::geteuid());
  fs::path link =
      folder / fmt::format("{}.{:x}", library.filename().string(), fs::hash_value(library));
  const auto failure = [&](const std::string& cause) {
    return abi::Error(EACCES,
                      fmt::format("the dynamic linker can preload {} only through a link in "
                                  "{}: {}; or move urnic to a path without ':', ';' or '$'",
                                  library.string(), folder.string(), cause));
  };
  // Others may pass through it, because the command may change user.
  constexpr mode_t kMode = S_IRWXU | S_IXGRP | S_IXOTH;
  if (::mkdir(folder.c_str(), kMode) == 0) ::chmod(folder.c_str(), kMode);
  struct stat status{};
  if (::lstat(folder.c_str(), &status) != 0)
    throw failure("set XDG_RUNTIME_DIR to a folder that you can write to");
  // Whoever can change the link chooses the code that the command runs.
  if (!S_ISDIR(status.st_mode) || status.st_uid != ::geteuid() ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    throw failure("remove it, since it is not a folder that only you can change");
  }
  // Reading the link back also accepts one that another command has just made.
  std::error_code ignored;
  fs::create_symlink(library, link, ignored);
  if (fs::read_symlink(link, ignored) != library) throw failure("remove it, and leave room there");
  return link;
}

/// What to put in LD_PRELOAD. A folder with spaces goes on the search path, which can hold them.
std::string preload_entry(const fs::path& library) {
  if (fits_in_preload(library)) return library;
  const std::string folder = library.parent_path();
  if (folder.find_first_of(":;$") != std::string::npos) return lasting_link_to(library);
  set_variable("LD_LIBRARY_PATH", join(variable("LD_LIBRARY_PATH"), folder));
  return library.filename();
}

/// Removes the libraries whose file names start with `prefix`.
void remove_from_preload(std::string_view prefix) {
  const std::string preloaded = variable("LD_PRELOAD");
  std::string kept;
  for (size_t start = 0; start < preloaded.size();) {
    const size_t end = std::min(preloaded.find_first_of(" :", start), preloaded.size());
    const fs::path library = preloaded.substr(start, end - start);
    if (!library.filename().native().starts_with(prefix)) kept = join(kept, library);
    start = end + 1;
  }
  if (kept.empty()) {
    ::unsetenv("LD_PRELOAD");
  } else {
    set_variable("LD_PRELOAD", kept);
  }
}

}  // namespace

void set_variable(const std::string& name, const std::string& value) {
  abi::checked(::setenv(name.c_str(), value.c_str(), 1), "cannot extend the environment");
}

void export_addresses(const std::vector<std::string>& addresses) {
  const auto name = [](size_t device) { return fmt::format("URNIC{}_ADDR", device); };
  for (size_t device = 0; device < addresses.size(); ++device) {
    set_variable(name(device), addresses[device]);
  }
  // An enclosing run or another host may have more devices, which the command cannot reach.
  for (size_t device = addresses.size(); std::getenv(name(device).c_str()) != nullptr; ++device) {
    ::unsetenv(name(device).c_str());
  }
}

bool fits_in_preload(const fs::path& path) {
  return path.native().find_first_of(" :$") == std::string::npos;
}

void unload_shim() {
  remove_from_preload(kShimPrefix);
  unload_checker();
}

void unload_checker() {
  remove_from_preload(kHeapHooksName);
  for (const char* name :
       {abi::kCheckVariable, abi::kCheckSeedVariable, abi::kCheckMarkSendsVariable}) {
    ::unsetenv(name);
  }
}

void load_heap_hooks(const fs::path& library) {
  remove_from_preload(kHeapHooksName);
  set_variable("LD_PRELOAD", join(preload_entry(library), variable("LD_PRELOAD")));
}

void load_shim(const fs::path& shim, const fs::path& socket) {
  remove_from_preload(kShimPrefix);
  set_variable("LD_PRELOAD", join(variable("LD_PRELOAD"), preload_entry(shim)));
  set_variable(abi::kSocketVariable, socket);

  // AddressSanitizer refuses to start behind a preloaded library. The user's options come last,
  // so they win.
  const std::string any_order = "verify_asan_link_order=0";
  const std::string asan_options = variable("ASAN_OPTIONS");
  if (!asan_options.starts_with(any_order)) {
    set_variable("ASAN_OPTIONS", join(any_order, asan_options));
  }
}

}  // namespace urnic::cli
