#include "cli/output/whole_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "abi/fd.h"

namespace urnic::cli {

bool replace_file(const std::filesystem::path& path, std::string_view text, mode_t mode) {
  std::string draft = path.parent_path() / ".urnic-XXXXXX";
  const abi::Fd file(::mkostemp(draft.data(), O_CLOEXEC));
  if (!file) return false;
  // A file system without modes refuses this, and the text matters more.
  ::fchmod(file.get(), mode);
  // A network file system may report that it is full only when the file is flushed.
  if (abi::write_text(file.get(), text) && ::fdatasync(file.get()) == 0 &&
      ::rename(draft.c_str(), path.c_str()) == 0) {
    return true;
  }
  const int code = errno;
  ::unlink(draft.c_str());
  errno = code;
  return false;
}

}  // namespace urnic::cli
