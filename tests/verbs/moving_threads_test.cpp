// Moving pages while other threads, processes and signal handlers use them.

#include <sys/prctl.h>

#include <csignal>

#include "verbs/moving.h"

namespace urnic::verbs {
namespace {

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

}  // namespace
}  // namespace urnic::verbs
