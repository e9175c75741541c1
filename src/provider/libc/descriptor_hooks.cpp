// The C library's calls on the descriptors of kernel_files.h. Any other goes straight on.

#include <sys/ioctl.h>

#include <cstdarg>

#include "provider/libc/hook.h"
#include "provider/libc/kernel_files.h"
#include "provider/verbs/api.h"

namespace urnic::provider {
namespace {

template <typename Call>
ssize_t result_of(const char* what, const Call& call) {
  size_t result = 0;
  return errno_of(what, [&] { result = call(); }) == 0 ? static_cast<ssize_t>(result) : -1;
}

}  // namespace

URNIC_HOOK(ssize_t, read, (int fd, uint8_t* bytes, size_t size)) {
  const std::shared_ptr<KernelFile> file = find_file(fd);
  if (!file) return next_read()(fd, bytes, size);
  return result_of("read", [&] { return file->read({bytes, size}); });
}

URNIC_HOOK(ssize_t, write, (int fd, const uint8_t* bytes, size_t size)) {
  const std::shared_ptr<KernelFile> file = find_file(fd);
  if (!file) return next_write()(fd, bytes, size);
  return result_of("write", [&] { return file->write({bytes, size}); });
}

URNIC_HOOK(int, ioctl, (int fd, unsigned long request, ...)) {
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  const bool is_generic = request == FIONBIO || request == FIOCLEX || request == FIONCLEX;
  const std::shared_ptr<KernelFile> file = is_generic ? nullptr : find_file(fd);
  if (!file) return next_ioctl()(fd, request, argument);
  return zero_or_minus_one("ioctl", [&] { file->control(request, argument); });
}

URNIC_HOOK(int, close, (int fd)) { return close_file(fd) ? 0 : next_close()(fd); }

/// Signal handlers call these, and may not be the first to look one up.
[[gnu::constructor]] static void look_up_descriptor_calls() {
  next_read();
  next_write();
  next_close();
}

}  // namespace urnic::provider
