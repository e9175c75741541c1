// Which pages move as regions are registered, changed and deregistered.

#include <random>

#include "verbs/moving.h"

namespace urnic::verbs {
namespace {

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
