#include "cli/check/listener.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "abi/process_limits.h"
#include "abi/socket.h"

namespace urnic::cli {
namespace {

/// How often the tallies are searched for peers' accesses.
constexpr std::chrono::milliseconds kPeerAccessInterval{100};

/// Each process takes a descriptor, and so does each of their modules.
void allow_most_descriptors() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

CheckListener::CheckListener(const std::filesystem::path& path, SightingSink sink)
    : sink_(std::move(sink)),
      socket_(abi::checked(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                           "--check: cannot create a socket")) {
  const sockaddr_un address = abi::socket_address(path);
  const char* failure = "--check: cannot listen in the temporary directory";
  abi::checked(::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
               failure);
  abi::checked(::chmod(path.c_str(), DEFFILEMODE), failure);
  abi::checked(::listen(socket_.get(), SOMAXCONN), failure);
}

void CheckListener::start() {
  allow_most_descriptors();
  thread_ = std::thread([this] { serve(); });
}

void CheckListener::stop() {
  if (!thread_.joinable()) return;
  abi::write_text(stop_.writer.get(), "\n");
  thread_.join();
}

void CheckListener::serve() {
  try {
    while (serve_once()) {
    }
  } catch (const std::exception& error) {
    sink_.add_gap(std::string("stopped checking: ") + error.what());
  }
  // A process that connects now is refused, and so does not wait for ever.
  socket_ = {};
  for (CheckedProcess& process : processes_) finish(process);
  processes_.clear();
}

bool CheckListener::serve_once() {
  std::vector<pollfd> events{{stop_.reader.get(), POLLIN}, {socket_.get(), POLLIN}};
  for (const CheckedProcess& process : processes_) events.push_back({process.fd(), POLLIN});
  const int timeout = processes_.empty() ? -1 : static_cast<int>(kPeerAccessInterval.count());
  abi::checked(TEMP_FAILURE_RETRY(::poll(events.data(), events.size(), timeout)),
               "cannot wait for the processes");

  const auto now = std::chrono::steady_clock::now();
  const bool is_time_to_look = now >= next_look_;
  if (is_time_to_look) next_look_ = now + kPeerAccessInterval;
  auto event = events.begin() + 2;
  for (auto process = processes_.begin(); process != processes_.end(); ++event) {
    if (event->revents != 0) process->receive();
    if (is_time_to_look) process->look_for_peer_accesses();
    if (process->has_ended()) {
      finish(*process);
      process = processes_.erase(process);
    } else {
      ++process;
    }
  }
  if (events[1].revents != 0) accept_waiting();
  return events[0].revents == 0;
}

void CheckListener::accept_waiting() {
  while (abi::Fd connection{::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    processes_.emplace_back(std::move(connection), modules_, sink_);
  }
  if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
    throw abi::limit_error("cannot accept another process");
  }
}

void CheckListener::finish(CheckedProcess& process) {
  process.finish();
  if (process.is_checked()) ++process_count_;
}

}  // namespace urnic::cli
