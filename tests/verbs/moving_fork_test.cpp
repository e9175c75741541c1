// Moved pages in a forked child, and beside other programs that are started.

#include <spawn.h>

#include "verbs/moving.h"

namespace urnic::verbs {
namespace {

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

}  // namespace
}  // namespace urnic::verbs
