// The C library's calls that read, write, copy and close descriptors. For an emulated file they do
// what the kernel would. Any other descriptor goes straight on.

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include <climits>
#include <cstdarg>
#include <cstdio>

#include "provider/files/descriptor_table.h"
#include "provider/libc/hook.h"
#include "provider/threads/wait.h"
#include "provider/verbs/dispatch/api.h"

namespace urnic::provider {
namespace {

/// As the kernel does for a device without vectored calls: one call for each part, until a part
/// falls short. A socket takes all the parts as one message.
template <typename OnSocket, typename OnPart>
size_t transfer_parts(EmulatedFile& file, const iovec* parts, int count, const OnSocket& on_socket,
                      const OnPart& on_part) {
  if (count < 0 || count > IOV_MAX)
    throw abi::Error(EINVAL, "the count of buffers is out of range");
  msghdr message{.msg_iov = const_cast<iovec*>(parts), .msg_iovlen = static_cast<size_t>(count)};
  if (auto* socket = dynamic_cast<EmulatedSocket*>(&file)) return on_socket(*socket, message);
  size_t total = 0;
  for (const iovec& part : std::span(parts, count)) {
    if (part.iov_len == 0) continue;
    try {
      const size_t done = on_part({static_cast<uint8_t*>(part.iov_base), part.iov_len});
      total += done;
      if (done != part.iov_len) break;
    } catch (const abi::Error&) {
      if (total == 0) throw;
      break;
    }
  }
  return total;
}

int copied(int original, int copy) {
  if (copy >= 0) note_copy(original, copy);
  return copy;
}

int controlled(int fd, int command, int result) {
  return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? copied(fd, result) : result;
}

int closed(unsigned first, unsigned last, int result) {
  note_closed(first, last);
  return result;
}

/// The kernel serves these for every file.
bool is_generic_ioctl(unsigned long request) {
  return request == FIONBIO || request == FIOCLEX || request == FIONCLEX || request == FIOASYNC;
}

}  // namespace

URNIC_HOOK(ssize_t, read, (int fd, uint8_t* bytes, size_t size)) {
  const std::shared_ptr<EmulatedFile> file = find_file(fd);
  if (!file) return unhooked::read(fd, bytes, size);
  return size_or_minus_one("read", [&] { return file->read(fd, {bytes, size}); });
}

ssize_t unhooked::read(int fd, void* bytes, size_t size) {
  return wait_in(WaitKind::kRead, {bytes_at(bytes, size)}, next_read(), fd,
                 static_cast<uint8_t*>(bytes), size);
}

URNIC_HOOK(ssize_t, __read_chk, (int fd, uint8_t* bytes, size_t size, size_t room)) {
  if (size <= room && find_file(fd)) return hook_read(fd, bytes, size);
  return wait_in(WaitKind::kRead, {bytes_at(bytes, size)}, next___read_chk(), fd, bytes, size,
                 room);
}

URNIC_HOOK(ssize_t, write, (int fd, const uint8_t* bytes, size_t size)) {
  const std::shared_ptr<EmulatedFile> file = find_file(fd);
  if (!file) return next_write()(fd, bytes, size);
  return size_or_minus_one("write", [&] { return file->write(fd, {bytes, size}); });
}

URNIC_HOOK(ssize_t, readv, (int fd, const iovec* parts, int count)) {
  const std::shared_ptr<EmulatedFile> file = find_file(fd);
  if (!file) return next_readv()(fd, parts, count);
  return size_or_minus_one("read", [&] {
    return transfer_parts(
        *file, parts, count,
        [&](EmulatedSocket& socket, msghdr& message) { return socket.receive(fd, message, 0); },
        [&](std::span<uint8_t> part) { return file->read(fd, part); });
  });
}

URNIC_HOOK(ssize_t, writev, (int fd, const iovec* parts, int count)) {
  const std::shared_ptr<EmulatedFile> file = find_file(fd);
  if (!file) return next_writev()(fd, parts, count);
  return size_or_minus_one("write", [&] {
    return transfer_parts(
        *file, parts, count,
        [&](EmulatedSocket& socket, msghdr& message) { return socket.send(fd, message, 0); },
        [&](std::span<uint8_t> part) { return file->write(fd, part); });
  });
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.

/// These calls' last argument is an integer, a pointer or missing, and is passed as a pointer is.
#define URNIC_LAST_ARGUMENT(after)      \
  va_list rest;                         \
  va_start(rest, after);                \
  void* argument = va_arg(rest, void*); \
  va_end(rest)

// NOLINTEND(bugprone-macro-parentheses)

URNIC_HOOK(int, ioctl, (int fd, unsigned long request, ...)) {
  URNIC_LAST_ARGUMENT(request);
  const std::shared_ptr<EmulatedFile> file = is_generic_ioctl(request) ? nullptr : find_file(fd);
  if (!file || dynamic_cast<EmulatedSocket*>(file.get()) != nullptr)
    return next_ioctl()(fd, request, argument);
  return zero_or_minus_one("ioctl", [&] { file->control(request, argument); });
}

URNIC_HOOK(int, fcntl, (int fd, int command, ...)) {
  URNIC_LAST_ARGUMENT(command);
  return controlled(fd, command, next_fcntl()(fd, command, argument));
}

URNIC_HOOK(int, fcntl64, (int fd, int command, ...)) {
  URNIC_LAST_ARGUMENT(command);
  return controlled(fd, command, next_fcntl64()(fd, command, argument));
}

URNIC_HOOK(int, dup, (int fd)) { return copied(fd, next_dup()(fd)); }
URNIC_HOOK(int, dup2, (int fd, int copy)) { return copied(fd, next_dup2()(fd, copy)); }
URNIC_HOOK(int, dup3, (int fd, int copy, int flags)) {
  return copied(fd, next_dup3()(fd, copy, flags));
}

URNIC_HOOK(int, close, (int fd)) { return closed(fd, fd, next_close()(fd)); }

URNIC_HOOK(int, close_range, (unsigned first, unsigned last, int flags)) {
  return closed(first, last, next_close_range()(first, last, flags));
}

URNIC_HOOK(void, closefrom, (int first)) {
  next_closefrom()(first);
  note_closed(std::max(first, 0), UINT_MAX);
}

URNIC_HOOK(int, fclose, (FILE * stream)) {
  // fileno() would set errno for a stream that has no descriptor.
  const int fd = stream != nullptr ? stream->_fileno : -1;
  return closed(fd, fd, next_fclose()(stream));
}

}  // namespace urnic::provider
