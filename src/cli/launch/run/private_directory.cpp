#include "cli/launch/run/private_directory.h"

#include <fmt/format.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "abi/error.h"
#include "cli/launch/process/environment.h"

namespace urnic::cli {
namespace {

constexpr std::string_view kTemplate = "/urnic-XXXXXX";
constexpr size_t kRoomForSocketName = 26;
constexpr size_t kMaxParentLength =
    sizeof(sockaddr_un::sun_path) - kRoomForSocketName - kTemplate.size();

bool suits(std::string_view parent) {
  // The path goes into the configuration file, and TOML holds only UTF-8.
  const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
  return parent.starts_with('/') && parent.size() <= kMaxParentLength && fits_in_preload(parent) &&
         std::ranges::all_of(parent, printable);
}

bool can_anyone_enter(const std::filesystem::path& directory) {
  struct stat status{};
  return ::stat(directory.c_str(), &status) == 0 && (status.st_mode & S_IXOTH) != 0 &&
         (!directory.has_relative_path() || can_anyone_enter(directory.parent_path()));
}

}  // namespace

PrivateDirectory::PrivateDirectory(bool admits_others) {
  for (const char* parent : std::initializer_list<const char*>{
           std::getenv("TMPDIR"), "/tmp", std::getenv("XDG_RUNTIME_DIR"), "/dev/shm"}) {
    if (parent == nullptr || !suits(parent)) continue;
    if (admits_others && !can_anyone_enter(parent)) continue;
    std::string name = fmt::format("{}{}", parent, kTemplate);
    if (::mkdtemp(name.data()) == nullptr) continue;
    path_ = outer_path_ = name;
    if (!admits_others) return;
    path_ /= "private";
    abi::checked(::mkdir(path_.c_str(), S_IRWXU), "cannot make a temporary directory");
    abi::checked(::chmod(name.c_str(), S_IRWXU | S_IXGRP | S_IXOTH),
                 "cannot open the temporary directory to other users");
    return;
  }
  throw abi::Error(EACCES,
                   fmt::format("cannot make a temporary directory; set TMPDIR to a writable "
                               "absolute path of up to {} ASCII characters, without spaces",
                               kMaxParentLength));
}

std::filesystem::path PrivateDirectory::share(const std::filesystem::path& file) const {
  std::array<uint32_t, 3> key{};
  abi::checked(::getrandom(key.data(), sizeof(key), 0), "cannot draw a key for the socket");
  std::filesystem::path link =
      outer_path_ / fmt::format("{:08x}{:08x}{:08x}", key[0], key[1], key[2]);
  std::filesystem::create_hard_link(file, link);
  return link;
}

std::filesystem::path PrivateDirectory::preloadable(const std::filesystem::path& library) const {
  if (fits_in_preload(library)) return library;
  std::filesystem::path link = outer_path_ / library.filename();
  std::filesystem::create_symlink(library, link);
  return link;
}

PrivateDirectory::~PrivateDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(outer_path_, ignored);
}

void write_run_file(const std::filesystem::path& path, std::string_view text) {
  std::ofstream file(path);
  if (!(file << text).flush() ||
      ::chmod(path.c_str(), S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH) != 0) {
    const int code = errno;
    throw abi::system_error("cannot write " + path.string(), code);
  }
}

}  // namespace urnic::cli
