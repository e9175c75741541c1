#include "provider/libc/kernel_files.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <charconv>
#include <cstring>
#include <map>

#include "abi/device_numbers.h"
#include "abi/socket.h"
#include "provider/libc/sysfs.h"
#include "provider/verbs/api.h"

namespace urnic::provider {
namespace {

constexpr std::string_view kDevices = "/dev/infiniband/";
constexpr std::string_view kCmDevice = "/dev/infiniband/rdma_cm";
constexpr std::string_view kUmadDevice = "/dev/infiniband/umad";

/// A bit for each descriptor that may be ours, so that the others take no lock.
constexpr unsigned kMaxFd = 1U << 20;
std::array<std::atomic<uint64_t>, kMaxFd / 64> marks;

bool is_marked(int fd) {
  const auto index = static_cast<unsigned>(fd);
  return index < kMaxFd &&
         (marks[index / 64].load(std::memory_order_relaxed) >> index % 64 & 1) != 0;
}

struct Table {
  std::mutex mutex;
  std::shared_ptr<Connection> connection;
  std::map<int, std::shared_ptr<KernelFile>> files;

  std::shared_ptr<KernelFile> remove(int fd) {
    marks[fd / 64] &= ~(uint64_t{1} << fd % 64);
    auto node = files.extract(fd);
    return node ? std::move(node.mapped()) : nullptr;
  }
};

/// Never destroyed, as a program may close files from its own exit handlers.
Table& table() {
  static Table& instance = *[] {
    const auto unlock = [] { table().mutex.unlock(); };
    ::pthread_atfork([] { table().mutex.lock(); }, unlock, unlock);
    return new Table;
  }();
  return instance;
}

/// The process's one connection for these files. Null if there is no daemon.
std::shared_ptr<Connection> shared_connection() {
  const auto current = [](const std::shared_ptr<Connection>& fresh) {
    std::shared_ptr<Connection> old;
    const std::scoped_lock lock(table().mutex);
    std::shared_ptr<Connection>& connection = table().connection;
    if (!connection || connection->is_inherited() || connection->has_ended())
      old = std::exchange(connection, fresh);
    return connection;
  };
  if (std::shared_ptr<Connection> connection = current(nullptr)) return connection;
  try {
    return current(std::make_shared<Connection>(abi::socket_path_from_environment()));
  } catch (const abi::Error&) {
    return nullptr;
  }
}

}  // namespace

KernelFile::KernelFile(std::shared_ptr<Connection> connection, abi::Handle handle, abi::Fd fd)
    : connection_(std::move(connection)), handle_(handle), fd_(std::move(fd)), pid_(::getpid()) {}

KernelFile::~KernelFile() {
  if (!is_inherited()) errno_of("close", [&] { connection_->call(abi::CloseFile{handle_}); });
}

size_t KernelFile::read(std::span<uint8_t> /*bytes*/) {
  throw abi::Error(EINVAL, "the file cannot be read");
}

void KernelFile::control(unsigned long /*request*/, void* /*argument*/) {
  throw abi::Error(ENOTTY, "the file has no such ioctl");
}

bool KernelFile::is_of_this_process() const { return is_inherited() || pid_ == ::getpid(); }

Connection& KernelFile::connection() const {
  if (is_inherited())
    throw abi::Error(EPERM, "the file was opened before fork(); the child must open its own");
  return *connection_;
}

size_t KernelFile::peek(std::span<uint8_t> bytes) const {
  const ssize_t size = ::recv(fd(), bytes.data(), bytes.size(), MSG_PEEK | MSG_TRUNC);
  if (size == 0) throw abi::Error(ENODEV, "urnicd has stopped");
  return abi::checked(size, "nothing has arrived");
}

std::optional<int> open_device(const char* path, int flags) {
  if (path == nullptr || std::strncmp(path, kDevices.data(), kDevices.size()) != 0)
    return std::nullopt;
  const std::string_view name(path);
  uint32_t index = 0;
  const bool is_umad = name.starts_with(kUmadDevice) &&
                       std::from_chars(path + kUmadDevice.size(), name.end(), index) ==
                           std::from_chars_result{name.end(), std::errc()};
  // There is one rdma_cm device for all, so ours stands in even where the kernel has its own.
  if (name != kCmDevice && (!is_umad || !find_entry(path))) return std::nullopt;
  const std::shared_ptr<Connection> connection = shared_connection();
  if (!connection) return std::nullopt;

  int fd = -1;
  errno_of("open", [&] {
    std::shared_ptr<KernelFile> file =
        is_umad ? open_umad_file(connection, abi::umad_number(index)) : open_cm_file(connection);
    if (static_cast<unsigned>(file->fd()) >= kMaxFd)
      throw abi::system_error("cannot keep the file", EMFILE);
    ::fcntl(file->fd(), F_SETFL, flags & O_NONBLOCK);
    fd = file->fd();
    const std::scoped_lock lock(table().mutex);
    // What was here lost its descriptor without a call to close().
    std::swap(table().files[fd], file);
    marks[fd / 64] |= uint64_t{1} << fd % 64;
  });
  return fd;
}

std::shared_ptr<KernelFile> find_file(int fd) {
  if (!is_marked(fd)) return nullptr;
  std::shared_ptr<KernelFile> stale;
  const std::scoped_lock lock(table().mutex);
  const auto found = table().files.find(fd);
  if (found == table().files.end() || !found->second->is_of_this_process()) return nullptr;
  if (found->second->still_has_descriptor()) return found->second;
  stale = table().remove(fd);
  return nullptr;
}

bool close_file(int fd) {
  const std::shared_ptr<KernelFile> file = find_file(fd);
  if (!file) return false;
  const std::scoped_lock lock(table().mutex);
  table().remove(fd);
  return true;
}

}  // namespace urnic::provider
