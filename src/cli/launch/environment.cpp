#include "cli/launch/environment.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "abi/socket.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string join(const std::string& first, const std::string& second) {
  return first.empty() || second.empty() ? first + second : first + ':' + second;
}

/// What to put in LD_PRELOAD. A folder with spaces goes on the search path, which can hold them.
std::string preload_entry(const fs::path& shim) {
  if (fits_in_preload(shim)) return shim;
  const std::string folder = shim.parent_path();
  if (folder.find_first_of(":;$") != std::string::npos) {
    throw abi::Error(EINVAL, fmt::format("the dynamic linker cannot preload {}; install urnic "
                                         "under a path without ':', ';' or '$'",
                                         shim.string()));
  }
  set_variable("LD_LIBRARY_PATH", join(variable("LD_LIBRARY_PATH"), folder));
  return shim.filename();
}

}  // namespace

void set_variable(const std::string& name, const std::string& value) {
  abi::checked(::setenv(name.c_str(), value.c_str(), 1), "cannot extend the environment");
}

bool fits_in_preload(const fs::path& path) {
  return path.native().find_first_of(" :$") == std::string::npos;
}

void unload_shim() {
  const std::string preloaded = variable("LD_PRELOAD");
  std::string kept;
  for (size_t start = 0; start < preloaded.size();) {
    const size_t end = std::min(preloaded.find_first_of(" :", start), preloaded.size());
    const fs::path library = preloaded.substr(start, end - start);
    if (!library.filename().native().starts_with("liburnic.so")) kept = join(kept, library);
    start = end + 1;
  }
  if (kept.empty()) {
    ::unsetenv("LD_PRELOAD");
  } else {
    set_variable("LD_PRELOAD", kept);
  }
}

void load_shim(const fs::path& shim, const fs::path& socket) {
  unload_shim();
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
