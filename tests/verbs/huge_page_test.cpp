// Regions of huge pages. It runs in the guest, as it needs a pool of 2 MiB pages to itself and a
// hugetlbfs at $URNIC_TEST_HUGETLBFS.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "verbs/fixture.h"

namespace urnic::verbs {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kHugeBytes = 2 * kHugePage;
/// The bytes that the tests move lie across the boundary of the two pages.
constexpr size_t kUsedOffset = kHugePage - 5000;
constexpr size_t kUsedBytes = 10000;

enum class HugeKind : uint8_t { kPrivate, kShared, kFile, kPrivateFile, kTransparent };

long free_huge_pages() {
  long count = -1;
  std::ifstream("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages") >> count;
  return count;
}

int open_huge_file() {
  const char* folder = std::getenv("URNIC_TEST_HUGETLBFS");
  const int file = ::open(folder != nullptr ? folder : "", O_TMPFILE | O_RDWR, 0600);
  if (file < 0 || ::ftruncate(file, kHugeBytes) != 0) must(errno);
  return file;
}

struct HugePages : TwoDevices, testing::WithParamInterface<HugeKind> {
  void SetUp() override {
    const HugeKind kind = GetParam();
    const bool is_shared = kind == HugeKind::kShared || kind == HugeKind::kFile;
    if (kind == HugeKind::kFile || kind == HugeKind::kPrivateFile) file = open_huge_file();
    // The first mapping only finds an address that is aligned.
    void* room =
        ::mmap(nullptr, kHugeBytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    start = static_cast<uint8_t*>(room) + -address_of(room) % kHugePage;
    const int backing = file >= 0                        ? 0
                        : kind == HugeKind::kTransparent ? MAP_ANONYMOUS
                                                         : MAP_ANONYMOUS | MAP_HUGETLB;
    ASSERT_EQ(::mmap(start, kHugeBytes, PROT_READ | PROT_WRITE,
                     MAP_FIXED | (is_shared ? MAP_SHARED : MAP_PRIVATE) | backing, file, 0),
              start);
    if (kind == HugeKind::kTransparent) must(::madvise(start, kHugeBytes, MADV_HUGEPAGE));
    std::ranges::copy(random_bytes(kUsedBytes), start + kUsedOffset);
    ASSERT_EQ(free_at_start - free_huge_pages(), kind == HugeKind::kTransparent ? 0 : 2);
  }
  void TearDown() override {
    ::munmap(start, kHugeBytes);
    ::close(file);
    EXPECT_EQ(free_huge_pages(), free_at_start) << "the pages go back to the pool";
  }

  [[nodiscard]] Bytes used_bytes() const {
    return {start + kUsedOffset, start + kUsedOffset + kUsedBytes};
  }
  [[nodiscard]] Bytes read_through(uint32_t rkey) const {
    const Buffer copy = local.buffer(Bytes(kUsedBytes));
    EXPECT_EQ(connection.run(read(copy.sge()).at(address_of(start + kUsedOffset), rkey)),
              IBV_WC_SUCCESS);
    return copy.bytes;
  }
  void write_through(uint32_t rkey, const Bytes& bytes) const {
    const Buffer source = local.buffer(bytes);
    EXPECT_EQ(connection.run(write(source.sge()).at(address_of(start + kUsedOffset), rkey)),
              IBV_WC_SUCCESS);
  }
  void expect_reached(uint32_t rkey, unsigned seed) const {
    EXPECT_EQ(read_through(rkey), used_bytes());
    write_through(rkey, random_bytes(kUsedBytes, seed));
    EXPECT_EQ(used_bytes(), random_bytes(kUsedBytes, seed));
  }
  /// Puts fresh pages at the address. The key must reach the old ones, and not those.
  void expect_pinned(uint32_t rkey) {
    ASSERT_EQ(::munmap(start, kHugeBytes), 0);
    ::close(std::exchange(file, -1));
    ASSERT_EQ(::mmap(start, kHugeBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
              start);
    EXPECT_EQ(read_through(rkey), random_bytes(kUsedBytes));
    write_through(rkey, random_bytes(kUsedBytes, 2));
    EXPECT_EQ(read_through(rkey), random_bytes(kUsedBytes, 2));
    EXPECT_EQ(used_bytes(), Bytes(kUsedBytes));
  }

  const long free_at_start = free_huge_pages();
  uint8_t* start = nullptr;
  int file = -1;
  Connection connection{local, remote};
};

const char* name_of_huge_kind(const testing::TestParamInfo<HugeKind>& test) {
  return std::array{"Private", "Shared", "File", "PrivateFile", "Transparent"}.at(test.index);
}

INSTANTIATE_TEST_SUITE_P(, HugePages,
                         testing::Values(HugeKind::kPrivate, HugeKind::kShared, HugeKind::kFile,
                                         HugeKind::kPrivateFile, HugeKind::kTransparent),
                         name_of_huge_kind);

TEST_P(HugePages, AreReachedAndKeepTheirBytes) {
  unsigned seed = 1;
  for (const unsigned flags :
       {0, int{IBV_ACCESS_HUGETLB}, IBV_ACCESS_HUGETLB | IBV_ACCESS_ON_DEMAND}) {
    expect_reached(remote.region(start, kHugeBytes, kFullAccess | flags)->rkey, ++seed);
    EXPECT_EQ(used_bytes(), random_bytes(kUsedBytes, seed));
  }
  expect_reached(remote.region(start + kUsedOffset, kUsedBytes)->rkey, ++seed);
}

TEST_P(HugePages, StayWithTheKeyWhenTheyAreUnmapped) {
  expect_pinned(remote.region(start, kHugeBytes)->rkey);
}

TEST_P(HugePages, StayUntilTheLastKeyInThemGoes) {
  auto first = remote.region(start + 100, 100);
  const auto second = remote.region(start + kUsedOffset, kUsedBytes);
  expect_pinned(second->rkey);
  first.reset();
  EXPECT_EQ(read_through(second->rkey), random_bytes(kUsedBytes, 2));
}

TEST_P(HugePages, StayInPlaceIfTheCallFails) {
  const auto mr = remote.region(start + kUsedOffset, kUsedBytes);
  ASSERT_EQ(::mmap(start, kHugeBytes, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0), MAP_FAILED);
  EXPECT_EQ(used_bytes(), random_bytes(kUsedBytes));
  expect_reached(mr->rkey, 2);
}

TEST_P(HugePages, StayWithTheKeyWhenOneIsReplaced) {
  const auto mr = remote.region(start, kHugeBytes);
  ASSERT_EQ(::mmap(start, kHugePage, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            start);
  EXPECT_EQ(read_through(mr->rkey), random_bytes(kUsedBytes));
  Bytes expected = random_bytes(kUsedBytes, 2);
  write_through(mr->rkey, expected);
  std::fill_n(expected.begin(), kHugePage - kUsedOffset, 0);
  EXPECT_EQ(used_bytes(), expected);
}

TEST_P(HugePages, StayTheParentsAfterAFork) {
  const auto mr = remote.region(start, kHugeBytes);
  const bool is_shared = GetParam() == HugeKind::kShared || GetParam() == HugeKind::kFile;
  const pid_t child = ::fork();
  if (child == 0) {
    ::raise(SIGSTOP);
    ::_exit(used_bytes() == random_bytes(kUsedBytes, is_shared ? 2 : 1) ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, WUNTRACED);
  expect_reached(mr->rkey, 2);
  ::kill(child, SIGCONT);
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

using HugeFile = TwoDevices;

TEST_F(HugeFile, IsRegisteredByDescriptor) {
  const long free_at_start = free_huge_pages();
  {
    const int file = open_huge_file();
    const auto mr = own(ibv_reg_dmabuf_mr(remote.pd.get(), kUsedOffset, kUsedBytes, kUsedOffset,
                                          file, IBV_ACCESS_LOCAL_WRITE | kRemoteAccess));
    const Buffer source = local.buffer(random_bytes(kUsedBytes));
    EXPECT_EQ(Connection(local, remote).run(write(source.sge()).at(kUsedOffset, mr->rkey)),
              IBV_WC_SUCCESS);
    Bytes stored(kUsedBytes);
    EXPECT_EQ(::pread(file, stored.data(), kUsedBytes, kUsedOffset), kUsedBytes);
    EXPECT_EQ(stored, source.bytes);
    ::close(file);
  }
  EXPECT_EQ(free_huge_pages(), free_at_start);
}

}  // namespace
}  // namespace urnic::verbs
