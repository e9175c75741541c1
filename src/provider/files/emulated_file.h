// What the shim does in place of the kernel for the calls on one open file.
#pragma once

#include <sys/socket.h>
#include <sys/stat.h>

#include <optional>
#include <span>

#include "provider/verbs/dispatch/api.h"

namespace urnic::provider {

/// The program's descriptors for the file lead to a real pipe or socket, which is readable exactly
/// when the kernel's file would be. So poll(), epoll and the flags of fcntl() need no help.
///
/// `fd` is the descriptor that the program used. A call blocks as its flags say, and throws
/// abi::Error. The defaults are the kernel's answers for a file that lacks the operation.
class EmulatedFile {
 public:
  EmulatedFile() = default;
  EmulatedFile(const EmulatedFile&) = delete;
  EmulatedFile& operator=(const EmulatedFile&) = delete;
  virtual ~EmulatedFile() = default;

  virtual size_t read(int /*fd*/, std::span<uint8_t> /*bytes*/) {
    throw abi::Error(EINVAL, "the file cannot be read");
  }
  virtual size_t write(int /*fd*/, std::span<const uint8_t> /*bytes*/) {
    throw abi::Error(EBADF, "the file is not open for writing");
  }
  virtual void control(unsigned long /*request*/, void* /*argument*/) {
    throw abi::Error(ENOTTY, "the file has no such ioctl");
  }
  /// Corrects what fstat() says of the pipe or socket.
  virtual void correct(struct stat& /*status*/) const {}
};

/// A file that the program takes for a socket.
class EmulatedSocket : public EmulatedFile {
 public:
  virtual size_t send(int fd, const msghdr& message, int flags) = 0;
  virtual size_t receive(int fd, msghdr& message, int flags) = 0;
  /// What SO_PROTOCOL gives.
  [[nodiscard]] virtual int protocol() const = 0;

  size_t read(int fd, std::span<uint8_t> bytes) final {
    iovec part{bytes.data(), bytes.size()};
    msghdr message{.msg_iov = &part, .msg_iovlen = 1};
    return receive(fd, message, 0);
  }
  size_t write(int fd, std::span<const uint8_t> bytes) final {
    iovec part{const_cast<uint8_t*>(bytes.data()), bytes.size()};
    return send(fd, {.msg_iov = &part, .msg_iovlen = 1}, 0);
  }
};

/// For a call that returns a count of bytes, or -1 with errno set.
template <typename Body>
ssize_t size_or_minus_one(const char* call, const Body& body) {
  size_t size = 0;
  return errno_of(call, [&] { size = body(); }) == 0 ? static_cast<ssize_t>(size) : -1;
}

/// The C library's own calls, for the pipe or socket behind an emulated file. Unlike bare system
/// calls, they are cancellation points.
namespace unhooked {
ssize_t read(int fd, void* bytes, size_t size);
ssize_t recvmsg(int fd, msghdr* message, int flags);
ssize_t sendmsg(int fd, const msghdr* message, int flags);
int socket(int domain, int type, int protocol);

inline ssize_t recv(int fd, std::span<uint8_t> bytes, int flags) {
  iovec part{bytes.data(), bytes.size()};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1};
  return unhooked::recvmsg(fd, &message, flags);
}
}  // namespace unhooked

}  // namespace urnic::provider
