#include "provider/files/kernel_files.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/sysmacros.h>

#include <charconv>
#include <cstring>

#include "abi/socket.h"
#include "provider/daemon/guards.h"
#include "provider/sysfs/sysfs.h"

namespace urnic::provider {
namespace {

constexpr std::string_view kDevices = "/dev/infiniband/";
constexpr std::string_view kCmDevice = "/dev/infiniband/rdma_cm";
constexpr std::string_view kUmadDevice = "/dev/infiniband/umad";

/// The process's one connection for these files.
struct SharedConnection {
  std::mutex mutex;
  std::shared_ptr<Connection> current;

  /// The current connection if it still works. Otherwise `fresh` takes its place.
  std::shared_ptr<Connection> keep_or_replace(const std::shared_ptr<Connection>& fresh) {
    std::shared_ptr<Connection> old;
    const std::scoped_lock lock(mutex);
    if (!current || current->is_inherited() || current->has_ended())
      old = std::exchange(current, fresh);
    return current;
  }
};

/// Never destroyed, as a program may open files from its own exit handlers.
SharedConnection& shared_connection_holder() {
  static NeverDestroyed<SharedConnection> instance;
  [[maybe_unused]] static const int watching_forks = [] {
    const auto unlock = [] { shared_connection_holder().mutex.unlock(); };
    return ::pthread_atfork([] { shared_connection_holder().mutex.lock(); }, unlock, unlock);
  }();
  return instance.value;
}

URNIC_WATCH_FORKS(shared_connection_holder)

/// Null if there is no daemon.
std::shared_ptr<Connection> shared_connection() {
  SharedConnection& shared = shared_connection_holder();
  if (std::shared_ptr<Connection> connection = shared.keep_or_replace(nullptr)) return connection;
  try {
    return shared.keep_or_replace(
        std::make_shared<Connection>(abi::socket_path_from_environment()));
  } catch (const abi::Error&) {
    return nullptr;
  }
}

}  // namespace

KernelFile::~KernelFile() {
  if (!is_inherited()) errno_of("close", [&] { connection_->call(abi::CloseFile{handle_}); });
}

void KernelFile::correct(struct stat& status) const {
  status.st_mode = S_IFCHR | DEFFILEMODE;
  status.st_rdev = makedev(node_.major_number, node_.minor_number);
}

Connection& KernelFile::connection() const {
  if (is_inherited())
    throw abi::Error(EACCES, "the file was opened before fork(); the child must open its own");
  return *connection_;
}

size_t KernelFile::peek(int fd, std::span<uint8_t> bytes) {
  const ssize_t size = unhooked::recv(fd, bytes, MSG_PEEK | MSG_TRUNC);
  if (size == 0 || (size < 0 && errno == ECONNRESET))
    throw abi::Error(ENODEV, "urnicd has stopped");
  return abi::checked(size, "nothing has arrived");
}

std::optional<int> open_device(const char* path, int flags) {
  if (path == nullptr || std::strncmp(path, kDevices.data(), kDevices.size()) != 0 ||
      (flags & (O_PATH | O_DIRECTORY)) != 0 || KernelView::is_active()) {
    return std::nullopt;
  }
  const std::string_view name(path);
  uint32_t number = 0;
  const bool is_umad = name.starts_with(kUmadDevice) &&
                       std::from_chars(path + kUmadDevice.size(), name.end(), number) ==
                           std::from_chars_result{name.end(), std::errc()};
  // There is one rdma_cm device for all, so ours stands in even where the kernel has its own.
  if (name != kCmDevice && (!is_umad || !find_entry(path))) return std::nullopt;
  const std::shared_ptr<Connection> connection = shared_connection();
  if (!connection) return std::nullopt;

  int fd = -1;
  errno_of("open", [&] {
    OpenedFile opened =
        is_umad ? open_umad_file(connection, abi::umad_number(number)) : open_cm_file(connection);
    ::fcntl(opened.fd.get(), F_SETFL, flags & O_NONBLOCK);
    ::fcntl(opened.fd.get(), F_SETFD, (flags & O_CLOEXEC) != 0 ? FD_CLOEXEC : 0);
    fd = install_file(std::move(opened));
  });
  return fd;
}

}  // namespace urnic::provider
