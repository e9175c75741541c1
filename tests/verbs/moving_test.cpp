// When a region's pages move to be shared with the daemon, and what that must not break.
// Copy mode runs these too, and moves nothing.

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>

#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

const size_t kPage = ::getpagesize();
const size_t kSpan = 16 * kPage;

struct MapsLine {
  uint64_t start;
  uint64_t end;
  std::string text;

  [[nodiscard]] bool is_moved() const {
    return text.find("s ") == text.find(' ') + 4 && text.find("urnic-pages") != std::string::npos;
  }
};

std::vector<MapsLine> maps_of(pid_t process = ::getpid()) {
  std::ifstream file("/proc/" + std::to_string(process) + "/maps");
  std::vector<MapsLine> lines;
  for (std::string text; std::getline(file, text);) {
    size_t dash = 0;
    const uint64_t start = std::stoull(text, &dash, 16);
    lines.push_back({start, std::stoull(text.substr(dash + 1), nullptr, 16), text});
  }
  return lines;
}

size_t moved_pages(const void* memory = nullptr, size_t size = SIZE_MAX, pid_t in = ::getpid()) {
  size_t bytes = 0;
  for (const MapsLine& line : maps_of(in)) {
    const uint64_t start = std::max(line.start, address_of(memory));
    const uint64_t end = std::min(line.end, address_of(memory) + size);
    if (line.is_moved() && start < end) bytes += end - start;
  }
  return bytes / kPage;
}

size_t if_mapped(size_t count) { return in_mapped_mode() ? count : 0; }

/// The shim's descriptor for the moved pages, or -1.
int page_file() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    if (read_symlink(entry, ignored).string().find("urnic-pages") != std::string::npos) {
      return std::stoi(entry.path().filename());
    }
  }
  return -1;
}

size_t pages_in_file() {
  struct stat status{};
  return ::fstat(page_file(), &status) == 0 ? status.st_blocks * 512 / kPage : 0;
}

bool exits_well(pid_t child) {
  int status = -1;
  return ::waitpid(child, &status, 0) == child && status == 0;
}

/// A thread lingers in the kernel for a moment after it has been joined.
void wait_until_alone() {
  EXPECT_TRUE(eventually([] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task")) == 1;
  }));
}

struct Moving : TwoDevices {
  Moving() {
    std::ranges::copy(before, pages.data());
    wait_until_alone();
  }

  [[nodiscard]] uint8_t* page(size_t index) const { return pages.data() + index * kPage; }
  [[nodiscard]] size_t moved() const { return moved_pages(pages.data(), kSpan); }
  [[nodiscard]] pid_t daemon() const {
    ucred peer{};
    socklen_t size = sizeof(peer);
    ::getsockopt(remote.context->cmd_fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer.pid;
  }
  [[nodiscard]] size_t mapped_by_daemon() const { return moved_pages(nullptr, SIZE_MAX, daemon()); }
  [[nodiscard]] ibv_wc_status fill(const Owned<ibv_mr>& mr) const {
    return connection.run(write(source.sge(0, mr->length)).at(address_of(mr->addr), mr->rkey));
  }
  /// The device and the program see each other's stores.
  void expect_live(const Owned<ibv_mr>& mr) {
    const std::span memory(static_cast<uint8_t*>(mr->addr), mr->length);
    std::ranges::fill(memory, 0x5a);
    EXPECT_EQ(fetch(mr), Bytes(memory.size(), 0x5a));
    ASSERT_EQ(fill(mr), IBV_WC_SUCCESS);
    EXPECT_EQ(Bytes(memory.begin(), memory.end()), source.slice(0, memory.size()));
  }
  Bytes fetch(const Owned<ibv_mr>& mr) {
    EXPECT_EQ(connection.run(read(sink.sge(0, mr->length)).at(address_of(mr->addr), mr->rkey)),
              IBV_WC_SUCCESS);
    return sink.slice(0, mr->length);
  }
  /// On demand, so that only the pages under test move.
  Buffer unmoved(Bytes bytes) const {
    return local.buffer(std::move(bytes), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND);
  }

  Connection connection{local, remote};
  Buffer source = unmoved(random_bytes(kSpan));
  Buffer sink = unmoved(Bytes(kSpan));
  Bytes before = random_bytes(kSpan, 2);
  Pages pages{kSpan};
};

TEST_F(Moving, WholePagesAreSharedWithTheDaemonUntilDeregistration) {
  auto mr = remote.region(page(0) + 1, kSpan - 2);
  EXPECT_EQ(moved(), if_mapped(14));
  EXPECT_EQ(mapped_by_daemon(), if_mapped(14));
  EXPECT_EQ(pages.bytes(), before);
  expect_live(mr);
  const Bytes last = pages.bytes();
  EXPECT_EQ(last.front(), before.front());
  EXPECT_EQ(last.back(), before.back());
  mr.reset();
  EXPECT_EQ(moved() + mapped_by_daemon(), 0);
  EXPECT_EQ(page_file(), -1);
  EXPECT_EQ(pages.bytes(), last);
  ASSERT_EQ(::madvise(page(0), kSpan, MADV_DONTNEED), 0);
  EXPECT_EQ(pages.bytes(), Bytes(kSpan));
}

TEST_F(Moving, AWindowReachesItsRegionsMappedPages) {
  const auto mr = remote.region(page(0), kSpan);
  const auto window = own(ibv_alloc_mw(remote.pd.get(), IBV_MW_TYPE_2));
  const uint32_t key = ibv_inc_rkey(window->rkey);
  Request bind(IBV_WR_BIND_MW);
  bind.wr.bind_mw = {
      window.get(),
      key,
      {mr.get(), address_of(page(3) + 5), 100, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED}};
  must(bind.post(connection.responder.get()));
  next_success(connection.responder_cq.get());
  ASSERT_EQ(connection.run(write(source.sge(0, 90)).at(10, key)), IBV_WC_SUCCESS);
  std::copy_n(source.bytes.begin(), 90, before.data() + 3 * kPage + 15);
  EXPECT_EQ(pages.bytes(), before);
}

TEST_F(Moving, PagesStayUntilTheirLastRegionOnAnyDeviceGoes) {
  auto inner = remote.region(page(4), 2 * kPage);
  auto elsewhere = local.region(page(5), 4 * kPage);
  auto outer = remote.region(page(0), kSpan);
  auto sliver = remote.region(page(15) + 8, 8);
  EXPECT_EQ(mapped_by_daemon(), if_mapped(2 + 4 + 16 + 1));
  EXPECT_EQ(fetch(outer), before);
  expect_live(outer);
  outer.reset();
  EXPECT_EQ(moved(), if_mapped(5 + 1));
  EXPECT_EQ(pages_in_file(), if_mapped(5 + 1));
  EXPECT_EQ(pages.bytes(), source.bytes);
  elsewhere.reset();
  EXPECT_EQ(moved(), if_mapped(2 + 1));
  expect_live(inner);
  expect_live(sliver);
  inner.reset();
  sliver.reset();
  EXPECT_EQ(moved(), 0);
}

TEST_F(Moving, RandomOverlapsKeepEveryByte) {
  std::minstd_rand random(3);  // NOLINT(cert-msc32-c,cert-msc51-cpp): repeatable
  std::array<Owned<ibv_mr>, 5> regions;
  for (int round = 0; round < 200; ++round) {
    const size_t grain = random() % 4 == 0 ? 1 : kPage;
    const size_t start = random() % kSpan / grain * grain;
    const size_t length = (random() % (kSpan - start) / grain + 1) * grain;
    regions.at(round < 5 ? round : random() % 5) = remote.region(page(0) + start, length);
    const auto& mr = regions.at(random() % std::min(round + 1, 5));
    ASSERT_EQ(fill(mr), IBV_WC_SUCCESS);
    std::memcpy(&before[address_of(mr->addr) - address_of(page(0))], source.bytes.data(),
                mr->length);
    ASSERT_EQ(std::memcmp(page(0), before.data(), kSpan), 0) << "round " << round;
  }
  regions = {};
  EXPECT_EQ(moved(), 0);
  EXPECT_EQ(pages.bytes(), before);
}

TEST_F(Moving, APageThatTheDaemonMayBeCopyingToStays) {
  const auto sliver = remote.region(page(2) + 8, 8);
  const auto whole = remote.region(page(0), kSpan);
  EXPECT_EQ(moved_pages(page(2), kPage), 0);
  EXPECT_EQ(moved(), if_mapped(15));
  expect_live(whole);
  expect_live(sliver);
}

TEST_F(Moving, ReregistrationTakesThePagesAlong) {
  const auto mr = remote.region(page(0), 8 * kPage);
  must(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION, {}, page(6), 4 * kPage, 0));
  EXPECT_NE(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_ACCESS, {},
                         page(0), kSpan, IBV_ACCESS_REMOTE_WRITE),
            0);
  EXPECT_EQ(moved(), if_mapped(4));
  EXPECT_EQ(mapped_by_daemon(), if_mapped(4));
  EXPECT_EQ(pages.bytes(), before);
  expect_live(mr);
}

TEST_F(Moving, AChangeOfAccessKeepsTheOldPages) {
  const auto mr = remote.region(page(0) + 1, kSpan - 1, IBV_ACCESS_REMOTE_READ);
  pages.discard();
  pages.protect(PROT_READ | PROT_WRITE);
  must(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_ACCESS, {}, {}, 0,
                    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND));
  EXPECT_NE(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_ACCESS, {}, {}, 0, kFullAccess), 0);
  EXPECT_EQ(errno, EFAULT);
  EXPECT_EQ(fetch(mr), Bytes(before.begin() + 1, before.end()));
}

TEST_F(Moving, ClosingTheDeviceGivesThePagesBack) {
  auto context = open_device("urnic0");
  ASSERT_NE(ibv_reg_mr(ibv_alloc_pd(context.get()), page(0), kSpan, 0), nullptr);
  EXPECT_EQ(moved(), if_mapped(16));
  context.reset();
  EXPECT_EQ(moved(), 0);
  EXPECT_EQ(pages.bytes(), before);
}

TEST_F(Moving, OnlyPlainPrivateMemoryMoves) {
  const auto expect_stays = [&](void* memory, const char* kind, unsigned access = 0) {
    const auto mr = remote.region(memory, kSpan, access | IBV_ACCESS_REMOTE_READ);
    EXPECT_EQ(moved_pages(), 0) << kind;
    EXPECT_EQ(std::memcmp(fetch(mr).data(), memory, kSpan), 0) << kind;
  };
  expect_stays(page(0), "on demand", IBV_ACCESS_ON_DEMAND);
  expect_stays(std::memset(::alloca(kSpan), 1, kSpan), "the stack");
  ASSERT_EQ(::mlock(page(0), kSpan), 0);
  expect_stays(page(0), "locked");
  ::munlock(page(0), kSpan);
  pages.protect(PROT_READ);
  expect_stays(page(0), "read-only");
  pages.protect(PROT_READ | PROT_WRITE | PROT_EXEC);
  expect_stays(page(0), "executable");
  for (const int advice : {MADV_DONTFORK, MADV_WIPEONFORK, MADV_DONTDUMP}) {
    const Pages advised;
    ASSERT_EQ(::madvise(advised.data(), kSpan, advice), 0);
    expect_stays(advised.data(), "advised");
  }
  const int file = ::memfd_create("file", 0);
  ASSERT_EQ(::ftruncate(file, static_cast<off_t>(kSpan)), 0);
  for (const int flags : {MAP_SHARED | MAP_ANONYMOUS, MAP_SHARED, MAP_PRIVATE}) {
    expect_stays(::mmap(page(0), kSpan, PROT_READ | PROT_WRITE, flags | MAP_FIXED, file, 0),
                 "shared, or a file");
  }
  ::close(file);
}

TEST_F(Moving, RegionsPastTheLimitAreCopied) {
  const size_t count = in_mapped_mode() ? 5000 : 50;
  const Pages many(2 * count * kPage);
  std::vector<Owned<ibv_mr>> regions(count);
  for (size_t i = 0; i < count; ++i) regions[i] = remote.region(many.data() + 2 * i * kPage, kPage);
  EXPECT_EQ(moved_pages(), if_mapped(4096));
  EXPECT_EQ(mapped_by_daemon(), if_mapped(4096));
  expect_live(regions.front());
  expect_live(regions.back());
  regions.clear();
  EXPECT_EQ(moved_pages(), 0);
  // Room is found again.
  EXPECT_TRUE(eventually([&] {
    const auto mr = remote.region(page(0), kSpan);
    return pages_in_file() == if_mapped(16);
  }));
}

TEST_F(Moving, AChildHasThePagesAsTheyWereAtTheFork) {
  const auto mr = remote.region(page(0), kSpan);
  std::array<int, 2> go{};
  ASSERT_EQ(::pipe(go.data()), 0);
  const pid_t child = ::fork();
  if (child == 0) {
    char unused = 0;
    ::close(go[1]);
    const bool kept = ::read(go[0], &unused, 1) == 0 && pages.bytes() == before;
    const bool detached = moved_pages() == 0 && page_file() == -1;
    // It can move them for regions of its own.
    const Device own_device("urnic0");
    const auto own_region = own_device.region(page(0), kSpan);
    std::memset(page(0), 7, kSpan);
    ::_exit(kept && detached && moved() == if_mapped(16) && ibv_dereg_mr(mr.get()) == 0 ? 0 : 1);
  }
  expect_live(mr);
  for (const int end : go) ::close(end);
  EXPECT_TRUE(exits_well(child));
  EXPECT_EQ(pages.bytes(), source.bytes);
  expect_live(mr);
}

TEST_F(Moving, OtherProgramsCanBeStarted) {
  const auto mr = remote.region(page(0), kSpan);
  EXPECT_EQ(std::system("exit 0"), 0);  // NOLINT(cert-env33-c)
  std::string name = "true";
  const std::array<char*, 2> arguments{name.data()};
  pid_t child = 0;
  must(::posix_spawnp(&child, name.c_str(), nullptr, nullptr, arguments.data(), environ));
  EXPECT_TRUE(exits_well(child));
  child = ::vfork();  // NOLINT(clang-analyzer-security.insecureAPI.vfork)
  if (child == 0) ::_exit(0);
  EXPECT_TRUE(exits_well(child));
  expect_live(mr);
}

TEST_F(Moving, LateDeregistrationLeavesWhatIsMappedThereNow) {
  auto stale = remote.region(page(0), kSpan);
  pages.discard();
  pages.protect(PROT_READ | PROT_WRITE);
  const auto fresh = remote.region(page(0), 4 * kPage);
  std::memset(page(0), 9, kSpan);
  EXPECT_EQ(fetch(stale), before);
  ASSERT_EQ(::munmap(page(8), kPage), 0);
  stale.reset();
  EXPECT_EQ(::madvise(page(8), kPage, MADV_NORMAL), -1) << "it is mapped again";
  EXPECT_EQ(Bytes(page(0), page(8)), Bytes(8 * kPage, 9));
  EXPECT_EQ(pages_in_file(), if_mapped(4));
  expect_live(fresh);
}

TEST_F(Moving, PagesKeepTheirContentsWhenRemappedAndGrown) {
  const Pages elsewhere(2 * kSpan);
  auto mr = remote.region(page(0), 8 * kPage);
  const auto neighbour = remote.region(page(8), 8 * kPage);
  ASSERT_EQ(
      ::mremap(page(0), 8 * kPage, 2 * kSpan, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere.data()),
      elsewhere.data());
  Bytes expected(before.data(), before.data() + 8 * kPage);
  expected.resize(2 * kSpan);
  expected.back() = elsewhere.data()[2 * kSpan - 1] = 1;
  EXPECT_EQ(elsewhere.bytes(), expected);
  mr.reset();
  EXPECT_EQ(elsewhere.bytes(), expected);
  EXPECT_EQ(moved_pages(), if_mapped(8));
  expect_live(neighbour);
}

TEST_F(Moving, DeregistrationKeepsTheProtectionThatTheProgramSet) {
  auto mr = remote.region(page(0), kSpan);
  pages.protect(PROT_NONE);
  mr.reset();
  EXPECT_EQ(refusal(ibv_reg_mr(remote.pd.get(), page(0), kSpan, 0)), EFAULT);
  pages.protect(PROT_READ);
  EXPECT_EQ(pages.bytes(), before);
}

/// Counts in each of the first `count` pages, and has the kernel store to them too.
class Counter {
 public:
  Counter(uint8_t* pages, size_t count) : pages_(pages), count_(count) {
    std::memset(pages, 0, count * kPage);
  }
  ~Counter() { stop(); }

  /// It sleeps for `nap` after each lap.
  void start(std::chrono::microseconds nap = {}) {
    thread_ = std::jthread([this, nap](const std::stop_token& stop) {
      const int zero = ::open("/dev/zero", O_RDONLY);
      for (; !stop.stop_requested(); ++laps) {
        for (size_t i = 0; i < count_; ++i) ++at(i);
        failed_reads_ += ::read(zero, pages_ + laps % count_ * kPage + 8, 8) != 8 ? 1 : 0;
        if (nap.count() != 0) ::usleep(nap.count());
      }
      ::close(zero);
    });
    ASSERT_TRUE(eventually([&] { return laps != 0; }));
  }
  void stop() {
    thread_ = {};
    wait_until_alone();
    for (size_t i = 0; i < count_; ++i) EXPECT_EQ(at(i), laps);
    EXPECT_EQ(failed_reads_, 0);
    count_ = 0;
  }
  [[nodiscard]] std::atomic_ref<uint64_t> at(size_t page) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(pages_ + page * kPage));
  }

  std::atomic<uint64_t> laps = 0;

 private:
  uint8_t* pages_;
  size_t count_;
  int failed_reads_ = 0;
  std::jthread thread_;
};

TEST_F(Moving, NoStoreIsLostWhileRegionsComeAndGo) {
  for (const auto nap : {0us, 1us, 200us}) {
    const Pages many(256 * kPage);
    Counter counter(many.data(), 256);
    counter.start(nap);
    for (int round = 0; round < 50; ++round) (void)remote.region(many.data(), 256 * kPage);
  }
}

// As when the memory has been freed, and the allocator has given it to another thread.
TEST_F(Moving, PagesWaitToMoveBackWhileAThreadRuns) {
  Counter counter(page(0), 16);
  auto mr = remote.region(page(0), kSpan);
  counter.start();
  mr.reset();
  EXPECT_EQ(moved(), if_mapped(16));
  mr = remote.region(page(0), kSpan);
  EXPECT_EQ(mapped_by_daemon(), if_mapped(16));
  mr.reset();
  counter.stop();

  ASSERT_EQ(::madvise(page(0), 4 * kPage, MADV_DONTNEED), 0);
  EXPECT_EQ(Bytes(page(0), page(4)), Bytes(4 * kPage));
  ASSERT_EQ(::munmap(page(4), 4 * kPage), 0);
  EXPECT_EQ(pages_in_file(), if_mapped(8));
  (void)remote.region(page(0), 1);
  EXPECT_EQ(moved(), 0);
  EXPECT_EQ(page_file(), -1);
  EXPECT_EQ(counter.at(15), counter.laps);
}

TEST_F(Moving, NoStoreOfAnotherProcessIsLost) {
  constexpr size_t kWords = 4096;
  const Pages many(kWords * 512);
  std::memset(many.data(), 0, kWords * 512);
  const pid_t parent = ::getpid();
  ::prctl(PR_SET_PTRACER, parent);
  const pid_t child = ::fork();
  if (child == 0) {
    uint8_t one = 1;
    const iovec from{&one, 1};
    for (size_t i = 0; i < kWords; ++i) {
      const iovec to{many.data() + i * 512, 1};
      if (::process_vm_writev(parent, &from, 1, &to, 1, 0) != 1) ::_exit(1);
      if (i % 32 == 0) ::usleep(500);
    }
    ::_exit(0);
  }
  int status = -1;
  while (::waitpid(child, &status, WNOHANG) == 0) (void)remote.region(many.data(), kWords * 512);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(std::ranges::count(many.bytes(), 1), kWords);
}

TEST_F(Moving, ASignalHandlerMayUnmapRegisteredPagesDuringAVerb) {
  static constexpr int kRegions = 100;
  static uint8_t* first = nullptr;
  static std::atomic<int> unmapped;
  const Pages many(kRegions * kPage);
  std::vector<Owned<ibv_mr>> regions(kRegions);
  for (int i = 0; i < kRegions; ++i) regions[i] = remote.region(many.data() + i * kPage, 64);
  first = many.data();
  unmapped = 0;
  const auto usual = std::signal(SIGALRM, [](int) {
    if (unmapped < kRegions) ::madvise(first + unmapped++ * kPage, kPage, MADV_DONTNEED);
  });
  ::ualarm(1000, 1000);
  while (unmapped < kRegions) (void)own(ibv_alloc_pd(remote.context.get()));
  ::ualarm(0, 0);
  (void)std::signal(SIGALRM, usual);
  EXPECT_EQ(fill(regions.back()), IBV_WC_SUCCESS);
  EXPECT_EQ(many.bytes(), Bytes(kRegions * kPage));
}

TEST_F(Moving, RemappingWorksAtTheLimitOnOpenFiles) {
  const Pages elsewhere(2 * kSpan);
  const auto mr = remote.region(page(8), 8 * kPage);
  rlimit usual{};
  ::getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit none{0, usual.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &none);
  void* grown =
      ::mremap(page(0), kSpan, 2 * kSpan, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere.data());
  ::setrlimit(RLIMIT_NOFILE, &usual);
  ASSERT_EQ(grown, elsewhere.data());
  EXPECT_EQ(moved_pages(), if_mapped(8));
  before.resize(2 * kSpan);
  EXPECT_EQ(elsewhere.bytes(), before);
}

TEST_F(Moving, PagesMoveBesideAThreadThatWaits) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe(ends.data()), 0);
  std::jthread waiter([&] { EXPECT_TRUE(is_readable(ends[0], 60s)); });
  EXPECT_TRUE(eventually([&] {
    const auto mr = remote.region(page(0), kSpan);
    return moved() == if_mapped(16);
  }));
  EXPECT_EQ(::write(ends[1], "", 1), 1);
  waiter.join();
  for (const int end : ends) ::close(end);
}

TEST_F(Moving, AForkBesideARunningThreadIsATrueSnapshot) {
  for (int round = 0; round < 10; ++round) {
    const Pages many(256 * kPage);
    Counter counter(many.data(), 256);
    auto mr = remote.region(many.data(), 255 * kPage);
    ASSERT_EQ(moved_pages(), if_mapped(255));
    counter.start();
    const pid_t child = ::fork();
    if (child == 0) {
      const uint64_t first = counter.at(0);
      ::usleep(1000);
      ::_exit(counter.at(0) == first && first - counter.at(255) <= 1 ? 0 : 1);
    }
    EXPECT_TRUE(exits_well(child));
    counter.stop();
    ASSERT_EQ(connection.run(write(source.sge()).at(address_of(many.data()), mr->rkey)),
              IBV_WC_SUCCESS);
    EXPECT_EQ(Bytes(many.data(), many.data() + kSpan), source.bytes);
    // To the program they are anonymous pages still.
    mr.reset();
    EXPECT_EQ(::madvise(many.data() + kSpan, kSpan, MADV_FREE), 0);
    EXPECT_EQ(::madvise(many.data(), kSpan, MADV_WIPEONFORK), 0);
    EXPECT_EQ(Bytes(many.data(), many.data() + kSpan), source.bytes);
    EXPECT_EQ(::madvise(many.data(), kSpan, MADV_DONTNEED), 0);
    EXPECT_EQ(Bytes(many.data(), many.data() + kSpan), Bytes(kSpan));
  }
}

TEST_F(Moving, AdviceAfterRegistrationIsTaken) {
  const auto mr = remote.region(page(0), kSpan);
  ASSERT_EQ(::madvise(page(0), kPage, MADV_WIPEONFORK), 0);
  ASSERT_EQ(::madvise(page(1), kPage, MADV_DONTFORK), 0);
  EXPECT_EQ(moved(), if_mapped(14));
  const pid_t child = ::fork();
  if (child == 0) {
    const bool is_wiped = Bytes(page(0), page(1)) == Bytes(kPage);
    const bool is_absent = ::madvise(page(1), kPage, MADV_NORMAL) != 0;
    ::_exit(is_wiped && is_absent && *page(2) == before[2 * kPage] ? 0 : 1);
  }
  EXPECT_TRUE(exits_well(child));
  EXPECT_EQ(pages.bytes(), before);
  expect_live(mr);
}

TEST_F(Moving, PagesAreWipedOnAForkBesideARunningThread) {
  const auto mr = remote.region(page(0), kSpan);
  const std::jthread runner([](const std::stop_token& stop) {
    while (!stop.stop_requested()) ::sched_yield();
  });
  ASSERT_EQ(::madvise(page(0), 3 * kPage, MADV_WIPEONFORK), 0);
  ASSERT_EQ(::madvise(page(1), kPage, MADV_KEEPONFORK), 0);
  Bytes expected = before;
  for (const size_t wiped : {0, 2}) std::memset(&expected[wiped * kPage], 0, kPage);
  const pid_t child = ::fork();
  if (child == 0) ::_exit(std::memcmp(page(0), expected.data(), kSpan) == 0 ? 0 : 1);
  EXPECT_TRUE(exits_well(child));
  EXPECT_EQ(pages.bytes(), before);
  expect_live(mr);
}

TEST_F(Moving, UntouchedPagesStayUntouched) {
  const Pages many(1024 * kPage);
  ASSERT_EQ(::madvise(many.data(), 1024 * kPage, MADV_NOHUGEPAGE), 0);
  many.data()[700 * kPage] = 1;
  auto mr = remote.region(many.data(), 1024 * kPage);
  EXPECT_EQ(pages_in_file(), if_mapped(1));
  mr.reset();
  Bytes is_resident(1024);
  ASSERT_EQ(::mincore(many.data(), 1024 * kPage, is_resident.data()), 0);
  EXPECT_EQ(std::ranges::count(is_resident, 1), 1);
  EXPECT_EQ(many.data()[700 * kPage], 1);
}

#ifdef __x86_64__
uint64_t bare_call(uint64_t number, uint64_t first, uint64_t second, uint64_t third,
                   uint64_t fourth, uint64_t fifth = 0) {
  __asm__ volatile("mov %4, %%r10; mov %5, %%r8; xor %%r9, %%r9; syscall"
                   : "+a"(number)
                   : "D"(first), "S"(second), "d"(third), "r"(fourth), "r"(fifth)
                   : "rcx", "r8", "r9", "r10", "r11", "memory");
  return number;
}

// The shim sees no system call that a program makes without the C library.
TEST_F(Moving, MovedPagesSurviveBareSystemCalls) {
  if (!in_mapped_mode()) return;
  const Pages elsewhere(2 * kSpan);
  auto mr = remote.region(page(0), kSpan);
  ASSERT_EQ(bare_call(SYS_mremap, address_of(page(4)), 4 * kPage, 4 * kPage,
                      MREMAP_MAYMOVE | MREMAP_FIXED, address_of(elsewhere.data())),
            address_of(elsewhere.data()));
  ASSERT_EQ(bare_call(SYS_mmap, address_of(page(0)), 8 * kPage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED),
            address_of(page(0)));
  const auto fresh = remote.region(page(0), kPage);
  expect_live(fresh);
  EXPECT_EQ(fetch(mr), before);
  mr.reset();
  EXPECT_EQ(moved_pages(), 1);
  EXPECT_EQ(pages_in_file(), 1);
  EXPECT_EQ(Bytes(page(1), page(8)), Bytes(7 * kPage));
  EXPECT_EQ(std::memcmp(elsewhere.data(), &before[4 * kPage], 4 * kPage), 0);
}
#endif

TEST_F(Moving, TheDaemonMapsASharedFileWhereItIs) {
  const std::string name = "/urnic-test-" + std::to_string(::getpid());
  const int file = ::shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  ASSERT_EQ(::ftruncate(file, static_cast<off_t>(kSpan)), 0);
  const Pages shared(kSpan, file);
  const auto count_mappings = [&] {
    return std::ranges::count_if(maps_of(daemon()), [&](const MapsLine& line) {
      return line.text.find(name) != std::string::npos;
    });
  };
  const auto by_descriptor = remote.region(shared.data() + 1, kSpan - 1);
  EXPECT_EQ(count_mappings(), if_mapped(1));
  ::close(file);
  const auto by_name = remote.region(shared.data() + kPage, 100);
  EXPECT_EQ(count_mappings(), if_mapped(2));
  ::shm_unlink(name.c_str());
  expect_live(by_descriptor);
  expect_live(by_name);
}

TEST_F(Moving, TheProgramCannotTakeThePagesFromUnderTheDaemon) {
  const auto mr = remote.region(page(0), kSpan);
  EXPECT_EQ(::ftruncate(page_file(), 0), -1);
  EXPECT_EQ(::madvise(page(0), kSpan, MADV_REMOVE), -1);
  EXPECT_EQ(fetch(mr), before);
  expect_live(mr);
}

TEST_F(Moving, TheProgramMayCloseTheShimsFile) {
  auto mr = remote.region(page(0), 8 * kPage);
  const int other = ::memfd_create("other", 0);
  const int taken = ::dup2(other, page_file());
  auto later = remote.region(page(8), 8 * kPage);
  const pid_t child = ::fork();
  if (child == 0) ::_exit(pages.bytes() == before && moved() == 0 ? 0 : 1);
  EXPECT_TRUE(exits_well(child));
  EXPECT_EQ(pages.bytes(), before);
  expect_live(mr);
  expect_live(later);
  mr.reset();
  EXPECT_EQ(moved(), 0);
  EXPECT_EQ(*page(0), source.bytes[0]);
  EXPECT_EQ(::lseek(other, 0, SEEK_END), 0);
  EXPECT_EQ(::close(taken), in_mapped_mode() ? 0 : -1);
  ::close(other);
}

// The first packet is copied by a system call, and the last is stored directly.
TEST_F(Moving, TheLastByteLandsLastThoughTheFirstPageIsCopied) {
  const auto mr = remote.region(page(0) + 1, kSpan - 1);
  const std::atomic_ref last(*(page(16) - 1));
  for (uint8_t round = 1; round <= 100; ++round) {
    last = 0;
    std::ranges::fill(source.bytes, round);
    must(write(source.sge(0, kSpan - 1))
             .at(address_of(mr->addr), mr->rkey)
             .post(connection.requester.get()));
    ASSERT_TRUE(eventually([&] { return last == round; }));
    ASSERT_EQ(std::memcmp(mr->addr, source.bytes.data(), kSpan - 1), 0);
    next_success(connection.requester_cq.get());
  }
}

}  // namespace
}  // namespace urnic::verbs
