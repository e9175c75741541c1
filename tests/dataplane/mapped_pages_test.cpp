// Which of a program's files the daemon agrees to map, and what becomes of one that shrinks.

#include "dataplane/memory/mapped_pages.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <csignal>

#include "dataplane/memory/guarded_memory.h"

namespace urnic::dataplane {
namespace {

using transport::Direction;

const uint64_t kPage = ::getpagesize();

abi::Fd memory_file(uint64_t bytes, int seals = F_SEAL_SHRINK) {
  abi::Fd file(::memfd_create("test", MFD_ALLOW_SEALING));
  EXPECT_EQ(::ftruncate(file.get(), static_cast<off_t>(bytes)), 0);
  EXPECT_EQ(::fcntl(file.get(), F_ADD_SEALS, seals), 0);
  return file;
}

std::shared_ptr<const MappedPages> map_bytes(const abi::Fd& file, uint64_t offset,
                                             uint64_t length) {
  return MappedPages::map(file, MemoryFile::examine(file).value(), offset, length);
}

bool is_mapped(uint8_t* page) {
  unsigned char is_resident = 0;
  return ::mincore(page, 1, &is_resident) == 0;
}

TEST(MemoryFile, OnlyASealedMemfdIsDependable) {
  EXPECT_EQ(dependable_size(memory_file(kPage)), kPage);
  EXPECT_EQ(dependable_size(memory_file(kPage, F_SEAL_GROW)), 0);
  const abi::Fd in_shm(::open("/dev/shm", O_TMPFILE | O_RDWR, 0600));
  EXPECT_FALSE(MemoryFile::examine(in_shm).value().is_dependable);
}

TEST(MemoryFile, OtherFilesAreRefused) {
  for (const char* path : {"/dev/zero", "/dev/shm", "/proc/self/maps"}) {
    const abi::Fd file(::open(path, O_RDONLY));
    ASSERT_TRUE(file) << path;
    EXPECT_FALSE(MemoryFile::examine(file)) << path;
  }
  EXPECT_FALSE(MemoryFile::examine(abi::Fd()));
}

TEST(MemoryFile, HoldsItsLastPageWholeAndNoMore) {
  const MemoryFile file = MemoryFile::examine(memory_file(kPage + 1)).value();
  EXPECT_TRUE(file.holds(0, 2 * kPage));
  EXPECT_FALSE(file.holds(1, 2 * kPage));
  EXPECT_FALSE(file.holds(-kPage, 2 * kPage));
  EXPECT_FALSE(file.holds(kPage, -kPage));
}

TEST(MappedPages, BytesNeedNotBeAligned) {
  const abi::Fd file = memory_file(4 * kPage);
  ASSERT_EQ(::pwrite(file.get(), "ab", 2, static_cast<off_t>(3 * kPage - 1)), 2);
  const auto pages = map_bytes(file, 3 * kPage - 1, 2);
  EXPECT_EQ(std::string(pages->memory(), pages->memory() + 2), "ab");
  EXPECT_TRUE(pages->is_writable());
  EXPECT_EQ(pages->guard(), nullptr);
}

TEST(MappedPages, AFileThatCannotBeWrittenIsMappedForReading) {
  const abi::Fd file = memory_file(kPage);
  const abi::Fd read_only(::open(fmt::format("/proc/self/fd/{}", file.get()).c_str(), O_RDONLY));
  EXPECT_FALSE(map_bytes(read_only, 0, kPage)->is_writable());
  const abi::Fd write_only(::open(fmt::format("/proc/self/fd/{}", file.get()).c_str(), O_WRONLY));
  EXPECT_EQ(map_bytes(write_only, 0, kPage), nullptr);
}

TEST(MappedPages, TheLastReferenceDoesNotUnmap) {
  uint8_t* const page = map_bytes(memory_file(kPage), 0, kPage)->memory();
  EXPECT_TRUE(is_mapped(page));
  MappedPages::unmap_released();
  EXPECT_FALSE(is_mapped(page));
}

TEST(MappedPages, TheirNumberAndSizeAreLimited) {
  MappedPages::unmap_released();
  const abi::Fd file = memory_file(2 * MappedPages::kMaxBytes);
  EXPECT_EQ(map_bytes(file, 0, MappedPages::kMaxBytes + 1), nullptr);
  std::vector<std::shared_ptr<const MappedPages>> all(MappedPages::kMaxMappings);
  for (auto& pages : all) ASSERT_NE(pages = map_bytes(file, 0, kPage), nullptr);
  EXPECT_EQ(map_bytes(file, 0, kPage), nullptr);
  EXPECT_EQ(errno, ENOMEM);
  all.pop_back();
  MappedPages::unmap_released();
  EXPECT_NE(map_bytes(file, 0, kPage), nullptr);
  all.clear();
  MappedPages::unmap_released();
}

TEST(GuardedMemory, ACopyEndsWhereTheFileNowDoes) {
  const abi::Fd file = memory_file(2 * kPage, 0);
  const auto pages = map_bytes(file, 0, 2 * kPage);
  std::vector<uint8_t> bytes(2 * kPage, 'x');
  const iovec local[] = {{bytes.data(), kPage}, {&bytes[kPage], kPage}};
  const iovec program[] = {{pages->memory(), 2 * kPage}};
  EXPECT_EQ(pages->guard()->copy(Direction::kToProgram, local, program), 2 * kPage);
  EXPECT_EQ(pages->memory()[2 * kPage - 1], 'x');

  ASSERT_EQ(::ftruncate(file.get(), static_cast<off_t>(kPage)), 0);
  EXPECT_EQ(pages->guard()->copy(Direction::kToProgram, local, program), kPage);
  EXPECT_EQ(pages->guard()->copy(Direction::kFromProgram, local, program), kPage);
}

TEST(GuardedMemoryDeathTest, AnyOtherBusErrorIsStillFatal) {
  const abi::Fd file = memory_file(kPage, 0);
  const auto pages = map_bytes(file, 0, kPage);
  ASSERT_EQ(::ftruncate(file.get(), 0), 0);
  EXPECT_DEATH(*static_cast<volatile uint8_t*>(pages->memory()) = 1, "");
  EXPECT_DEATH(::raise(SIGBUS), "");
}

}  // namespace
}  // namespace urnic::dataplane
