// Moved pages when the program changes their mappings or closes the shim's file.

#include <sys/resource.h>
#include <sys/syscall.h>

#include "verbs/moving.h"

namespace urnic::verbs {
namespace {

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

}  // namespace
}  // namespace urnic::verbs
