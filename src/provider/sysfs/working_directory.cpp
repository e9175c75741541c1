#include "provider/sysfs/working_directory.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "provider/daemon/guards.h"
#include "provider/libc/hook.h"
#include "provider/sysfs/sysfs.h"

namespace urnic::provider {
namespace {

/// A stand-in is TEMPORARY/urnic-cwd-XXXXXX/sys/...
constexpr std::string_view kStandInName = "/urnic-cwd-";
constexpr std::string_view kStandInSuffix = "XXXXXX";

/// Never cleared, because a child of vfork() shares it but has a working directory of its own.
std::atomic<bool> has_worked_inside = false;

[[gnu::constructor]] void note_inherited_directory() {
  PathBuffer buffer;
  if (place_of(working_directory(buffer)) == Place::kInside) has_worked_inside = true;
}

/// Makes each directory of `path` under `top`, so that ".." does not lead to real files.
int enter_stand_in(const std::string& top, const std::string& path) {
  std::string made = top;
  int result = 0;
  while (result == 0 && made.size() < top.size() + path.size()) {
    made = top + path.substr(0, path.find('/', made.size() - top.size() + 1));
    result = ::mkdir(made.c_str(), ACCESSPERMS);
  }
  if (result == 0) result = static_cast<int>(::syscall(SYS_chdir, made.c_str()));
  const KeptErrno kept;
  for (; made.size() >= top.size(); made.resize(made.rfind('/'))) ::rmdir(made.c_str());
  return result;
}

/// Corrects what the C library's getcwd() said, which for a stand-in is ENOENT.
char* or_stand_in(char* result, char* copy, size_t size) {
  if (result != nullptr || errno != ENOENT) return result;
  PathBuffer buffer;
  const std::string_view path = working_directory(buffer);
  if (place_of(path) != Place::kInside) return nullptr;
  if (size != 0 && size <= path.size()) {
    errno = ERANGE;
    return nullptr;
  }
  if (copy == nullptr) copy = static_cast<char*>(std::malloc(std::max(size, path.size() + 1)));
  if (copy != nullptr) copy[path.copy(copy, path.size())] = '\0';
  return copy;
}

}  // namespace

bool may_work_inside_sysfs() { return has_worked_inside.load(std::memory_order_relaxed); }

std::string_view working_directory(PathBuffer& buffer) {
  const KeptErrno kept;
  if (::syscall(SYS_getcwd, buffer.data(), buffer.size()) > 0) return buffer.data();
  const std::string_view name =
      deleted_name_after(kStandInName, read_link("/proc/thread-self/cwd", buffer));
  return name.substr(std::min(kStandInSuffix.size(), name.size()));
}

int enter_directory(const std::string& path) {
  has_worked_inside = true;
  if (::syscall(SYS_chdir, path.c_str()) == 0) return 0;
  for (const char* temporary :
       std::initializer_list<const char*>{"/dev/shm", "/tmp", ::secure_getenv("TMPDIR")}) {
    if (temporary == nullptr || *temporary != '/') continue;
    std::string top = std::string(temporary).append(kStandInName).append(kStandInSuffix);
    if (::mkdtemp(top.data()) != nullptr && enter_stand_in(top, path) == 0) return 0;
  }
  return fail_with(EROFS);
}

URNIC_HOOK(int, fchdir, (int fd)) {
  const int result = next_fchdir()(fd);
  if (result == 0 || errno != ENOTDIR) return result;
  const std::optional<SysfsEntry> entry = look_up_under(fd, ".", 0);
  return entry ? enter_directory(entry->path) : result;
}

URNIC_HOOK(char*, getcwd, (char* copy, size_t size)) {
  return or_stand_in(next_getcwd()(copy, size), copy, size);
}

URNIC_HOOK(char*, __getcwd_chk, (char* copy, size_t size, size_t room)) {
  return or_stand_in(next___getcwd_chk()(copy, size, room), copy, size);
}

URNIC_HOOK(char*, get_current_dir_name, ()) {
  return or_stand_in(next_get_current_dir_name()(), nullptr, 0);
}

}  // namespace urnic::provider
