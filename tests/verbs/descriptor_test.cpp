// The descriptors that stand in for the kernel's files, under the calls that event loops and
// runtimes make on any descriptor.

#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/umad.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <functional>

#include "fixture.h"

namespace urnic::verbs {
namespace {

/// Something that gives events through a descriptor.
struct EventSource {
  virtual ~EventSource() = default;
  /// The library's own copy of the number, which it uses for its calls.
  virtual int& fd() = 0;
  virtual void raise() = 0;
  /// Takes and acknowledges one event. Returns 0 or an errno.
  virtual int take() = 0;
};

struct CompletionSource final : EventSource {
  int& fd() override { return channel->fd; }
  void raise() override { raise_on(pair); }
  int take() override {
    void* unused = nullptr;
    if (ibv_get_cq_event(channel.get(), &last, &unused) != 0) return errno;
    ibv_ack_cq_events(last, 1);
    return 0;
  }

  Connection new_pair() const { return {local, remote, remote.cq(64, channel.get())}; }
  static void raise_on(const Connection& on) {
    must(ibv_req_notify_cq(on.responder_cq.get(), 0));
    post_receive(on.responder.get());
    must(on.run(send()));
    next_success(on.responder_cq.get());
  }

  Device local{device_name(0)};
  Device remote{device_name(1)};
  Owned<ibv_comp_channel> channel = own(ibv_create_comp_channel(remote.context.get()));
  Connection pair = new_pair();
  ibv_cq* last = nullptr;
};

struct AsyncSource final : EventSource {
  int& fd() override { return remote.context->async_fd; }
  void raise() override {
    post_receive(srq.get());
    ibv_srq_attr limit{.srq_limit = 1};
    must(ibv_modify_srq(srq.get(), &limit, IBV_SRQ_LIMIT));
    must(pair->run(send()));
  }
  int take() override {
    ibv_async_event event{};
    if (ibv_get_async_event(remote.context.get(), &event) != 0) return errno;
    ibv_ack_async_event(&event);
    return 0;
  }

  Device local{device_name(0)};
  Device remote{device_name(1)};
  Owned<ibv_srq> srq = remote.srq(16);
  std::optional<Connection> pair{std::in_place, local, remote, remote.cq(), kDefaultCap, srq.get()};
};

struct CmSource final : EventSource {
  CmSource() { must(channel != nullptr ? 0 : errno); }
  ~CmSource() override {
    for (rdma_cm_id* id : ids) rdma_destroy_id(id);
    rdma_destroy_event_channel(channel);
  }

  int& fd() override { return channel->fd; }
  void raise() override {
    sockaddr_in own{AF_INET, 0, {::inet_addr(ip_address(0))}};
    must(rdma_resolve_addr(new_id(), nullptr, reinterpret_cast<sockaddr*>(&own), 2000) == 0
             ? 0
             : errno);
  }
  int take() override {
    rdma_cm_event* event = nullptr;
    return rdma_get_cm_event(channel, &event) == 0 ? rdma_ack_cm_event(event) : errno;
  }

  rdma_cm_id* new_id() {
    must(rdma_create_id(channel, &ids.emplace_back(), nullptr, RDMA_PS_TCP) == 0 ? 0 : errno);
    return ids.back();
  }
  /// Port 0 is any port. Returns the port, or 0 if it is taken.
  uint16_t bind(uint16_t port) {
    sockaddr_in own{AF_INET, port, {::inet_addr(ip_address(0))}};
    rdma_cm_id* id = new_id();
    return rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&own)) == 0 ? rdma_get_src_port(id) : 0;
  }

  rdma_event_channel* channel = rdma_create_event_channel();
  std::vector<rdma_cm_id*> ids;
};

void set_status_flag(int fd, int flag) {
  must(::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | flag) == 0 ? 0 : errno);
}

int errno_if_failed(long result) { return result < 0 ? errno : 0; }

int status_of_child(const std::function<int()>& body) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(body());
  int status = -1;
  ::waitpid(child, &status, 0);
  return status;
}

std::atomic<int> signals_caught;

/// Counts a signal for as long as it exists.
struct SignalCounter {
  SignalCounter(int number, int flags) : number(number) {
    signals_caught = 0;
    struct sigaction counting{};
    counting.sa_handler = [](int) { ++signals_caught; };
    counting.sa_flags = flags;
    ::sigaction(number, &counting, &before);
  }
  ~SignalCounter() { ::sigaction(number, &before, nullptr); }

  int number;
  struct sigaction before{};
};

struct AnyDescriptor : testing::TestWithParam<std::string> {
  std::unique_ptr<EventSource> source = []() -> std::unique_ptr<EventSource> {
    if (GetParam() == "completions") return std::make_unique<CompletionSource>();
    if (GetParam() == "async") return std::make_unique<AsyncSource>();
    return std::make_unique<CmSource>();
  }();
  int& fd = source->fd();
};

INSTANTIATE_TEST_SUITE_P(, AnyDescriptor, testing::Values("completions", "async", "cm"),
                         [](const auto& info) { return info.param; });

TEST_P(AnyDescriptor, IsReadableExactlyWhileAnEventWaitsAndIsNeverWritable) {
  const auto readiness = [&] {
    pollfd watched{fd, POLLIN | POLLOUT | POLLPRI};
    ::poll(&watched, 1, 0);
    return watched.revents;
  };
  EXPECT_EQ(readiness(), 0);
  source->raise();
  ASSERT_TRUE(is_readable(fd));
  EXPECT_EQ(readiness(), POLLIN);
  EXPECT_EQ(source->take(), 0);
  EXPECT_EQ(readiness(), 0);
}

TEST_P(AnyDescriptor, GivesAnEdgeForEachEventThoughTheLastIsUnread) {
  const int loop = ::epoll_create1(EPOLL_CLOEXEC);
  epoll_event watch{EPOLLIN | EPOLLOUT | EPOLLET};
  ASSERT_EQ(::epoll_ctl(loop, EPOLL_CTL_ADD, fd, &watch), 0);
  EXPECT_EQ(::epoll_wait(loop, &watch, 1, 0), 0);
  for (int event = 0; event < 3; ++event) {
    source->raise();
    EXPECT_EQ(::epoll_wait(loop, &watch, 1, kPatience.count()), 1);
    EXPECT_EQ(::epoll_wait(loop, &watch, 1, 0), 0);
  }
  ::close(loop);
}

TEST_P(AnyDescriptor, WorksThroughEveryKindOfCopyOnceTheOriginalIsClosed) {
  constexpr int kFree = 700;
  const std::function<int(int)> copiers[] = {
      [](int from) { return ::dup(from); }, [](int from) { return ::dup2(from, kFree); },
      [](int from) { return ::dup3(from, kFree + 1, O_CLOEXEC); },
      [](int from) { return ::fcntl(from, F_DUPFD, kFree); },
      [](int from) { return ::fcntl(from, F_DUPFD_CLOEXEC, 0); }};
  for (const auto& copy : copiers) {
    ASSERT_EQ(::close(std::exchange(fd, copy(fd))), 0);
    source->raise();
    EXPECT_EQ(source->take(), 0);
  }
  const int last = fd;
  source.reset();
  EXPECT_EQ(errno_if_failed(::fcntl(last, F_GETFD)), EBADF);
}

TEST_P(AnyDescriptor, SharesItsBlockingModeWithItsCopies) {
  const int copy = ::dup(fd);
  int on = 1;
  ASSERT_EQ(::ioctl(copy, FIONBIO, &on), 0);
  ::close(copy);
  EXPECT_EQ(source->take(), EAGAIN);
  EXPECT_EQ(::fcntl(fd, F_GETFD), FD_CLOEXEC);
}

TEST_P(AnyDescriptor, IsNoSocketPipeOrTerminal) {
  struct stat status{};
  ASSERT_EQ(::fstat(fd, &status), 0);
  EXPECT_EQ(status.st_mode & S_IFMT, GetParam() == "cm" ? S_IFCHR : 0);
  int value = 0;
  socklen_t size = sizeof(value);
  EXPECT_EQ(errno_if_failed(::getsockopt(fd, SOL_SOCKET, SO_TYPE, &value, &size)), ENOTSOCK);
  EXPECT_EQ(errno_if_failed(::recv(fd, &value, size, MSG_DONTWAIT)), ENOTSOCK);
  EXPECT_EQ(errno_if_failed(::send(fd, &value, size, MSG_DONTWAIT)), ENOTSOCK);
  EXPECT_EQ(errno_if_failed(::shutdown(fd, SHUT_RDWR)), ENOTSOCK);
  EXPECT_EQ(errno_if_failed(::ioctl(fd, FIONREAD, &value)), ENOTTY);
  EXPECT_EQ(errno_if_failed(::lseek(fd, 0, SEEK_SET)), ESPIPE);
  EXPECT_EQ(::isatty(fd), 0);
}

TEST_P(AnyDescriptor, AWaitEndsOrGoesOnAfterASignalAsItsHandlerSays) {
  for (const int flags : {0, SA_RESTART}) {
    const SignalCounter counter(SIGUSR1, flags);
    std::atomic<int> result = -1;
    std::thread waiter([&] { result = source->take(); });
    EXPECT_TRUE(eventually([&] {
      ::pthread_kill(waiter.native_handle(), SIGUSR1);
      std::this_thread::sleep_for(1ms);
      return flags == 0 ? result != -1 : signals_caught > 20;
    }));
    if (result == -1) source->raise();
    waiter.join();
    EXPECT_EQ(result, flags == 0 ? EINTR : 0);
  }
}

TEST_P(AnyDescriptor, AChildCanWatchAndCloseItsCopy) {
  const auto watch_in_child = [&](int expected) {
    return status_of_child([&] {
      const int loop = ::epoll_create1(0);
      epoll_event watch{EPOLLIN | EPOLLOUT};
      if (::epoll_ctl(loop, EPOLL_CTL_ADD, fd, &watch) != 0) return 1;
      return ::epoll_wait(loop, &watch, 1, 0) == expected && ::close(fd) == 0 ? 0 : 2;
    });
  };
  EXPECT_EQ(watch_in_child(0), 0);
  source->raise();
  ASSERT_TRUE(is_readable(fd));
  EXPECT_EQ(watch_in_child(1), 0);
  EXPECT_EQ(source->take(), 0);
}

TEST_P(AnyDescriptor, AChildOfVforkClosesOnlyItsOwnCopy) {
  // As Python's subprocess module does.
  const pid_t child = ::vfork();  // NOLINT(bugprone-*)
  if (child == 0) {
    ::dup2(STDIN_FILENO, fd);
    ::close_range(3, ~0U, 0);
    ::_exit(0);
  }
  ::waitpid(child, nullptr, 0);
  source->raise();
  EXPECT_EQ(source->take(), 0);
}

TEST(CmDescriptor, EveryWayToCloseTheLastCopyDestroysTheIds) {
  const std::function<void(int)> closers[] = {
      [](int fd) { ::close(fd); }, [](int fd) { ::close_range(fd, fd, 0); },
      [](int fd) { ::closefrom(fd); }, [](int fd) { ::fclose(::fdopen(fd, "r")); },
      [](int fd) { ::dup2(STDERR_FILENO, fd); }};
  constexpr int kHighest = 900;
  for (const auto& close : closers) {
    CmSource holder;
    CmSource rival;
    const uint16_t port = holder.bind(0);
    ASSERT_EQ(::dup2(holder.fd(), kHighest), kHighest);
    ::close(std::exchange(holder.fd(), -1));
    EXPECT_EQ(rival.bind(port), 0);
    close(kHighest);
    EXPECT_EQ(rival.bind(port), port);
    ::close(kHighest);
  }
}

TEST(CmDescriptor, TakesItsFlagsFromOpenAndCommandsFromWritev) {
  const int fd = ::open("/dev/infiniband/rdma_cm", O_RDWR | O_NONBLOCK);
  ASSERT_GE(fd, 0);
  EXPECT_EQ(::fcntl(fd, F_GETFD), 0);
  EXPECT_EQ(::fcntl(fd, F_GETFL) & (O_ACCMODE | O_NONBLOCK), O_RDWR | O_NONBLOCK);
  std::array<uint8_t, 512> event{};
  struct {
    uint32_t command = 12;  // RDMA_USER_CM_CMD_GET_EVENT
    uint16_t in = sizeof(uint64_t);
    uint16_t out = 512;
    uint64_t response;
  } get_event{.response = address_of(event.data())};
  const iovec part{&get_event, sizeof(get_event)};
  EXPECT_EQ(errno_if_failed(::writev(fd, &part, 1)), EAGAIN);
  EXPECT_EQ(errno_if_failed(::read(fd, event.data(), event.size())), EINVAL);
  EXPECT_EQ(status_of_child([&] { return errno_if_failed(::writev(fd, &part, 1)); }), EACCES << 8);
  ::close(fd);
}

TEST(UmadDescriptor, IsAlwaysWritableAndWorksThroughACopy) {
  const int original = umad_open_port(device_name(0).c_str(), kPort);
  ASSERT_GE(original, 0);
  const int port = ::dup(original);
  ::close(original);
  pollfd watched{port, POLLIN | POLLOUT};
  ::poll(&watched, 1, 0);
  EXPECT_EQ(watched.revents, POLLOUT);
  constexpr int kPerformanceClass = 4;
  EXPECT_EQ(umad_register(port, kPerformanceClass, 1, 0, nullptr), 0);
  set_status_flag(port, O_NONBLOCK);
  std::array<uint8_t, 512> message{};
  const iovec part{message.data(), message.size()};
  EXPECT_EQ(errno_if_failed(::readv(port, &part, 1)), EAGAIN);
  EXPECT_EQ(errno_if_failed(::read(port, message.data(), 8)), EINVAL);
  umad_close_port(port);
}

TEST(EventDescriptor, AReadGivesOneCompletionEventThatNamesItsCq) {
  CompletionSource source;
  source.raise();
  source.raise();
  std::array<ibv_cq*, 4> events{};
  EXPECT_EQ(errno_if_failed(::read(source.fd(), events.data(), 4)), EINVAL);
  EXPECT_EQ(errno_if_failed(::write(source.fd(), events.data(), 8)), EBADF);
  ASSERT_EQ(::read(source.fd(), events.data(), sizeof(events)), 8);
  EXPECT_EQ(events[0], source.pair.responder_cq.get());
  ibv_ack_cq_events(source.pair.responder_cq.get(), 1);
  EXPECT_EQ(source.take(), 0);
}

TEST(EventDescriptor, AReadGivesOneAsynchronousEventInTheKernelsForm) {
  AsyncSource source;
  source.raise();
  std::array<uint64_t, 8> words{};
  ASSERT_EQ(::read(source.fd(), words.data(), sizeof(words)), 16);
  EXPECT_EQ(words[0], address_of(source.srq.get()));
  EXPECT_EQ(words[1], IBV_EVENT_SRQ_LIMIT_REACHED);
  ibv_async_event event{{.srq = source.srq.get()}, IBV_EVENT_SRQ_LIMIT_REACHED};
  ibv_ack_async_event(&event);
}

TEST(EventDescriptor, SendsSigioIfAskedTo) {
  const SignalCounter counter(SIGIO, SA_RESTART);
  CompletionSource source;
  ASSERT_EQ(::fcntl(source.fd(), F_SETOWN, ::getpid()), 0);
  set_status_flag(source.fd(), O_ASYNC);
  source.raise();
  EXPECT_TRUE(eventually([] { return signals_caught > 0; }));
}

TEST(EventDescriptor, DestroyingAnObjectWithdrawsItsAsynchronousEvents) {
  AsyncSource source;
  source.raise();
  source.raise();
  ASSERT_TRUE(is_readable(source.fd()));
  source.pair.reset();
  source.srq.reset();
  EXPECT_FALSE(is_readable(source.fd(), 0ms));
}

TEST(EventDescriptor, IsReadableOnlyForTheEventsOfCqsThatAreLeft) {
  // Each bit says whether one of three CQs is destroyed once they have raised their events in turn.
  for (unsigned destroyed = 1; destroyed < 8; ++destroyed) {
    CompletionSource source;
    std::array<std::optional<Connection>, 3> pairs;
    for (auto& pair : pairs) CompletionSource::raise_on(pair.emplace(source.new_pair()));
    for (size_t i = 0; i < pairs.size(); ++i) {
      if ((destroyed >> i & 1) != 0) pairs[i].reset();
    }
    set_status_flag(source.fd(), O_NONBLOCK);
    for (const auto& pair : pairs) {
      if (!pair) continue;
      ASSERT_TRUE(is_readable(source.fd()));
      ASSERT_EQ(source.take(), 0);
      EXPECT_EQ(source.last, pair->responder_cq.get());
    }
    EXPECT_FALSE(is_readable(source.fd(), 0ms)) << destroyed;
  }
}

}  // namespace
}  // namespace urnic::verbs
