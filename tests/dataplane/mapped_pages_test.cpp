// Which of a program's files the daemon agrees to map.

#include "dataplane/mapped_pages.h"

#include <fcntl.h>
#include <gtest/gtest.h>

namespace urnic::dataplane {
namespace {

const uint64_t kPage = ::getpagesize();

abi::Fd memory_file(uint64_t bytes, int seals = F_SEAL_SHRINK) {
  abi::Fd file(::memfd_create("test", MFD_ALLOW_SEALING));
  EXPECT_EQ(::ftruncate(file.get(), static_cast<off_t>(bytes)), 0);
  EXPECT_EQ(::fcntl(file.get(), F_ADD_SEALS, seals), 0);
  return file;
}

abi::MovedPages one_run(uint64_t offset, uint64_t length) { return {0, 1, {{{offset, length}}}}; }

TEST(MappedPages, RunsAreJoinedInOrder) {
  const abi::Fd file = memory_file(4 * kPage);
  ASSERT_EQ(::pwrite(file.get(), "a", 1, static_cast<off_t>(3 * kPage)), 1);
  ASSERT_EQ(::pwrite(file.get(), "b", 1, 0), 1);
  const auto pages = MappedPages::map(file, {kPage, 2, {{{3 * kPage, kPage}, {0, kPage}}}});
  EXPECT_EQ(*pages->range().find(kPage, 1), 'a');
  EXPECT_EQ(*pages->range().find(2 * kPage, 1), 'b');
  EXPECT_EQ(pages->range().find(3 * kPage - 1, 2), nullptr);
}

TEST(MappedPages, WhatCouldFaultIsRefused) {
  EXPECT_THROW(MappedPages::map(memory_file(kPage, F_SEAL_GROW), one_run(0, kPage)), abi::Error);
  EXPECT_THROW(MappedPages::map(abi::Fd(::open("/dev/zero", O_RDWR)), one_run(0, kPage)),
               abi::Error);
  const abi::Fd file = memory_file(2 * kPage);
  for (const abi::MovedPages& pages :
       {one_run(kPage, 2 * kPage), one_run(-kPage, 2 * kPage), one_run(kPage, -kPage),
        one_run(1, kPage), one_run(0, 0), abi::MovedPages{},
        abi::MovedPages{.count = abi::kMaxPageRuns + 1}}) {
    EXPECT_THROW(MappedPages::map(file, pages), abi::Error);
  }
}

TEST(MappedPages, WhatCannotBeMappedIsLeftToCopying) {
  EXPECT_EQ(MappedPages::map(memory_file(kPage, F_SEAL_SHRINK | F_SEAL_WRITE), one_run(0, kPage)),
            nullptr);
  const abi::Fd file = memory_file(kPage);
  std::vector<std::unique_ptr<MappedPages>> all(MappedPages::kMaxMappings);
  for (auto& pages : all) ASSERT_NE(pages = MappedPages::map(file, one_run(0, kPage)), nullptr);
  EXPECT_EQ(MappedPages::map(file, one_run(0, kPage)), nullptr);
  all.pop_back();
  EXPECT_NE(MappedPages::map(file, one_run(0, kPage)), nullptr);
}

}  // namespace
}  // namespace urnic::dataplane
