#include "ctrl/socket/listener.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>

#include "abi/process_limits.h"
#include "abi/socket.h"

namespace urnic::ctrl {
namespace {

/// More than are ever served, so that those past the limit can be told why.
constexpr size_t kMaxConnections = 5120;

void remove_stale(const std::string& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) {
    throw abi::Error(EEXIST, path + " exists and is not a socket; choose another with --socket");
  }
  try {
    abi::connect_to(path);
  } catch (const abi::Error& error) {
    if (error.code() == ECONNREFUSED) ::unlink(path.c_str());
    return;
  }
  throw abi::Error(EADDRINUSE, "another daemon is serving " + path +
                                   "; stop it, or choose another with --socket");
}

}  // namespace

SocketFile::SocketFile(std::string path, const config::AccessSettings& access)
    : path_(std::move(path)),
      socket_(abi::checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                           "cannot create the control socket")) {
  const sockaddr_un address = abi::socket_address(path_);
  std::error_code folder_error;
  const std::filesystem::path folder = std::filesystem::path(path_).parent_path();
  if (!folder.empty()) std::filesystem::create_directories(folder, folder_error);
  remove_stale(path_);
  // The file takes its mode from the socket, so it is private until it has its group.
  ::fchmod(socket_.get(), S_IRUSR | S_IWUSR);
  if (::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      ::listen(socket_.get(), SOMAXCONN) != 0) {
    const int code = folder_error ? folder_error.value() : errno;
    throw abi::Error(code, abi::system_error("cannot listen on " + path_, code).what() +
                               std::string("; choose another path with --socket"));
  }
  if (::lchown(path_.c_str(), access.owner.value_or(-1), access.group.value_or(-1)) != 0 ||
      ::chmod(path_.c_str(), access.mode) != 0) {
    const abi::Error error = abi::system_error("cannot give " + path_ + " its owner and group");
    ::unlink(path_.c_str());
    throw abi::Error(error.code(),
                     error.what() + std::string("; start urnicd as root, or change [access]"));
  }
}

SocketFile::~SocketFile() { ::unlink(path_.c_str()); }

Listener::Listener(const SocketFile& socket, Serve serve, Refuse refuse)
    : socket_(socket),
      serve_(std::move(serve)),
      refuse_(std::move(refuse)),
      bell_(abi::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")),
      spare_(abi::checked(::fcntl(bell_.get(), F_DUPFD_CLOEXEC, 0), "cannot reserve a descriptor")),
      acceptor_([this] { accept_all(); }) {}

Listener::~Listener() {
  stopping_ = true;
  ::eventfd_write(bell_.get(), 1);
  acceptor_.join();
  for (const Connection& connection : connections_) ::shutdown(connection.socket.get(), SHUT_RDWR);
  connections_.clear();
}

void Listener::accept_all() {
  while (!stopping_) {
    std::array<pollfd, 2> watched{{{socket_.fd().get(), POLLIN}, {bell_.get(), POLLIN}}};
    ::poll(watched.data(), watched.size(), trimmer_.timeout_ms());
    eventfd_t rings = 0;
    ::eventfd_read(bell_.get(), &rings);
    reap_finished();
    trimmer_.trim_if_due();
    try {
      if (watched[0].revents != 0) accept_one();
    } catch (const std::exception& error) {
      spdlog::error("cannot take a new connection: {}", abi::text_with_limit(error));
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    if (!spare_) spare_ = abi::Fd(::fcntl(bell_.get(), F_DUPFD_CLOEXEC, 0));
  }
}

/// Joining a connection's thread frees its stack.
void Listener::reap_finished() {
  std::vector<std::list<Connection>::iterator> finished;
  {
    const std::scoped_lock lock(mutex_);
    finished.swap(finished_);
  }
  for (const auto& connection : finished) connections_.erase(connection);
  if (!finished.empty()) trimmer_.note_departure();
}

void Listener::accept_one() {
  const auto accept = [&] { return ::accept4(socket_.fd().get(), nullptr, nullptr, SOCK_CLOEXEC); };
  int number = accept();
  const bool has_room = number >= 0 || errno != EMFILE;
  if (!has_room) {
    // Left in the backlog, the client would wait without knowing why.
    spare_ = {};
    number = accept();
  }
  if (number < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
  abi::Fd socket(abi::checked(number, "accept"));
  const auto refuse = [&](const abi::Error& error) {
    try {
      refuse_(socket, error);
    } catch (const abi::Error& failure) {
      spdlog::debug("a refused connection ended: {}", failure.what());
    }
  };
  if (!has_room) return refuse(abi::limit_error("cannot take another connection", EMFILE));
  if (connections_.size() >= kMaxConnections) {
    return refuse({EMFILE, fmt::format("urnicd takes at most {} connections on one socket; close "
                                       "devices that are not in use",
                                       kMaxConnections)});
  }
  start(std::move(socket));
}

void Listener::start(abi::Fd socket) {
  // It joins the list only once its thread has started.
  std::list<Connection> fresh(1);
  const auto connection = fresh.begin();
  connection->socket = std::move(socket);
  connection->thread = std::jthread([this, connection] {
    try {
      serve_(connection->socket);
    } catch (const std::exception& error) {
      spdlog::debug("a connection ended: {}", error.what());
    }
    const std::scoped_lock lock(mutex_);
    finished_.push_back(connection);
    ::eventfd_write(bell_.get(), 1);
  });
  connections_.splice(connections_.end(), fresh);
}

}  // namespace urnic::ctrl
