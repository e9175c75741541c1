#include "cli/launch/private_directory.h"

#include <fmt/core.h>
#include <sys/un.h>

#include <algorithm>
#include <cstdlib>

#include "abi/error.h"
#include "cli/launch/environment.h"

namespace urnic::cli {
namespace {

constexpr std::string_view kTemplate = "/urnic-XXXXXX";
constexpr size_t kRoomForSocketName = 24;
constexpr size_t kMaxParentLength =
    sizeof(sockaddr_un::sun_path) - kRoomForSocketName - kTemplate.size();

bool suits(std::string_view parent) {
  // The path goes into the configuration file, and TOML holds only UTF-8.
  const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
  return parent.starts_with('/') && parent.size() <= kMaxParentLength && fits_in_preload(parent) &&
         std::ranges::all_of(parent, printable);
}

}  // namespace

PrivateDirectory::PrivateDirectory() {
  for (const char* parent : std::initializer_list<const char*>{
           std::getenv("TMPDIR"), "/tmp", std::getenv("XDG_RUNTIME_DIR"), "/dev/shm"}) {
    if (parent == nullptr || !suits(parent)) continue;
    std::string name = fmt::format("{}{}", parent, kTemplate);
    if (::mkdtemp(name.data()) == nullptr) continue;
    path_ = name;
    return;
  }
  throw abi::Error(EACCES,
                   fmt::format("cannot make a temporary directory; set TMPDIR to a writable "
                               "absolute path of up to {} ASCII characters, without spaces",
                               kMaxParentLength));
}

PrivateDirectory::~PrivateDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace urnic::cli
