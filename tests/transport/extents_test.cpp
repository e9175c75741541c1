// Regions that are lists of extents: the map against a list of single bytes, and traffic across the
// ends of extents.

#include "abi/error.h"
#include "harness.h"

namespace urnic::test {
namespace {

using abi::CopyReason;
using transport::ExtentKind;
using transport::ExtentMap;
using transport::KeyTable;

/// What the map should say of one byte.
struct ModelByte {
  ExtentKind kind;
  uint64_t source;
  CopyReason reason;
};

TEST(ExtentMap, AgreesWithAListOfSingleBytes) {
  constexpr uint64_t kStart = 1000;
  constexpr uint32_t kBytes = 48;
  Memory program(8, 0);
  for (uint32_t seed = 1; seed <= 40; ++seed) {
    std::mt19937 random(seed);
    ExtentMap map(kStart, kBytes, CopyReason::kStack);
    std::vector<ModelByte> model;
    for (uint64_t i = 0; i < kBytes; ++i) {
      model.push_back({ExtentKind::kCopied, kStart + i, CopyReason::kStack});
    }
    for (int step = 0; step < 50; ++step) {
      const uint64_t start = random() % kBytes;
      const uint64_t length = random() % (kBytes - start + 1) >> random() % 3;
      // There are few sources and reasons, so that neighbours often continue each other.
      const ExtentMap::Entry entry{kStart + start, length, kStart + start + random() % 2 * 5000,
                                   static_cast<ExtentKind>(random() % 3),
                                   random() % 2 == 0 ? CopyReason::kStack : CopyReason::kLocked};
      map.set(entry);
      for (uint64_t i = 0; i < length; ++i) {
        model[start + i] = {entry.kind, entry.source + i, entry.reason};
      }

      SCOPED_TRACE(testing::Message() << "seed " << seed << ", step " << step);
      transport::RegionBytes bytes;
      size_t extents = 0;
      uint32_t run = 0;  // from this byte to the end of its extent
      for (uint32_t i = kBytes; i-- != 0;) {
        const ModelByte& byte = model[i];
        const bool is_lost = byte.kind == ExtentKind::kLost;
        const bool is_shared = byte.kind == ExtentKind::kShared;
        const bool goes_on = i + 1 < kBytes && model[i + 1].kind == byte.kind &&
                             (is_lost || (model[i + 1].source == byte.source + 1 &&
                                          model[i + 1].reason == byte.reason));
        run = goes_on ? run + 1 : 1;
        if (!goes_on && !is_lost) ++extents;
        ++(is_lost     ? bytes.lost
           : is_shared ? bytes.shared
                       : bytes.copied_because[static_cast<size_t>(byte.reason)]);

        const uint32_t wanted = 1 + random() % (kBytes - i);
        const ExtentMap::Piece piece = map.first_piece(program, kStart + i, wanted);
        ASSERT_EQ(piece.kind, byte.kind);
        ASSERT_EQ(piece.length, std::min(run, wanted));
        ASSERT_EQ(piece.is_direct(), is_shared);
        ASSERT_EQ(piece.space == &program, byte.kind == ExtentKind::kCopied);
        ASSERT_TRUE(is_lost || piece.source == byte.source);
        ASSERT_EQ(reinterpret_cast<uint64_t>(map.find_direct(kStart + i, wanted)),
                  is_shared && wanted <= run ? byte.source : 0);
      }
      ASSERT_EQ(map.size(), extents);
      ASSERT_TRUE(map.bytes() == bytes);
    }
  }
}

TEST(ExtentMap, AMappingLastsUntilItsLastByteIsReplaced) {
  ExtentMap map(0, 100, CopyReason::kStack);
  auto mapping = std::make_shared<int>();
  map.set({.length = 100, .source = 5000, .kind = ExtentKind::kShared, .mapping = mapping});
  map.set({.address = 1, .length = 98, .kind = ExtentKind::kLost});
  map.set({.length = 1});
  EXPECT_GT(mapping.use_count(), 1);
  map.set({.address = 99, .length = 1});
  EXPECT_EQ(mapping.use_count(), 1);
}

TEST(ExtentMap, TheWholeAddressSpaceIsNotCounted) {
  EXPECT_EQ(ExtentMap(0, UINT64_MAX, CopyReason::kOnDemand).bytes().copied(), 0);
}

/// A region of `b`'s whose extents a test chooses. What is at the region's own address is not the
/// region's, and must never change.
struct Pieces : testing::Test {
  static constexpr uint64_t kAddress = 0x8000;
  static constexpr uint32_t kBytes = 8 * kMtu;
  static constexpr uint64_t kKeptAt = 0x20000;

  Pieces() { set(0, kBytes, ExtentKind::kShared); }
  void TearDown() override {
    EXPECT_TRUE(same_bytes(link.b.memory().read(kAddress, kBytes), strangers));
  }

  void set(uint64_t offset, uint64_t length, ExtentKind kind) {
    const uint64_t source = kind == ExtentKind::kShared
                                ? reinterpret_cast<uint64_t>(&shared[offset])
                                : kKeptAt + offset;
    region.set_extents(std::array{ExtentMap::Entry{kAddress + offset, length, source, kind}});
    std::fill_n(&kinds[offset], length, kind);
  }
  [[nodiscard]] Data contents(size_t offset = 0, size_t length = kBytes) const {
    Data bytes = link.b.memory().read(kKeptAt + offset, length);
    for (size_t i = 0; i < length; ++i) {
      if (kinds[offset + i] == ExtentKind::kShared) bytes[i] = shared[offset + i];
    }
    return bytes;
  }
  [[nodiscard]] ibv_sge sge(uint64_t offset, uint32_t length) const {
    return {kAddress + offset, length, key};
  }
  Statuses run(Endpoint& requester, const Work& work) {
    requester.post(work);
    link.run();
    Statuses statuses;
    for (const abi::Completion& completion : requester.send_cq.poll()) {
      statuses.push_back(static_cast<ibv_wc_status>(completion.status));
    }
    return statuses;
  }
  Statuses ask(ibv_wr_opcode opcode, uint64_t offset, uint32_t length, uint64_t operand = 0) {
    return run(link.a, {.opcode = opcode,
                        .list = {link.first.sge(0, length)},
                        .remote = kAddress + offset,
                        .rkey = key,
                        .swap_or_add = operand});
  }
  ExtentKind blamed_kind() {
    std::vector<transport::Incident> incidents;
    link.second.engine.take_incidents(incidents);
    return incidents.at(0).evidence.extent_kind;
  }

  const Statuses success{IBV_WC_SUCCESS};
  Connection link;
  Data shared = Memory(kBytes, 7).bytes;
  std::vector<ExtentKind> kinds{kBytes};
  const Data strangers = link.b.memory().read(kAddress, kBytes);
  uint32_t key = link.second.add_region(kAddress, kBytes, kAllAccess);
  MemoryKey& region = *link.second.keys.back();
};

TEST_F(Pieces, EveryOperationFollowsTheExtents) {
  std::mt19937 random(1);
  for (uint32_t round = 0; round < 200; ++round) {
    SCOPED_TRACE(round);
    const uint64_t start = random() % kBytes;
    set(start, 1 + (random() % (kBytes - start) >> random() % 12),
        random() % 2 == 0 ? ExtentKind::kShared : ExtentKind::kCopied);
    const uint32_t offset = random() % kBytes;
    const uint32_t length = 1 + random() % (kBytes - offset);
    link.a.memory().write(0, Memory(kBytes, round).bytes);
    Data expected = contents();
    const bool fills_region = round % 5 < 3;
    if (fills_region) std::ranges::copy(link.a.memory().read(0, length), &expected[offset]);

    const auto own = [&](ibv_wr_opcode opcode) {
      return run(link.b, {.opcode = opcode, .list = {sge(offset, length)}});
    };
    switch (round % 5) {
      case 0: ASSERT_EQ(ask(IBV_WR_RDMA_WRITE, offset, length), success); break;
      case 1:
        link.b.post_receive({sge(offset, length)});
        ASSERT_EQ(ask(IBV_WR_SEND, 0, length), success);
        break;
      case 2: ASSERT_EQ(own(IBV_WR_RDMA_READ), success); break;
      case 3: ASSERT_EQ(own(IBV_WR_RDMA_WRITE), success); break;
      default: ASSERT_EQ(ask(IBV_WR_RDMA_READ, offset, length), success);
    }
    ASSERT_TRUE(same_bytes(contents(), expected));
    ASSERT_TRUE(same_bytes(link.a.memory().read(0, length), contents(offset, length)));
  }
}

TEST_F(Pieces, ABurstMayBeInMorePiecesThanOneCallTakes) {
  for (uint32_t offset = 0; offset < kBytes; offset += 3) set(offset, 1, ExtentKind::kCopied);
  const Data written = link.a.memory().read(0, kBytes);
  ASSERT_EQ(ask(IBV_WR_RDMA_WRITE, 0, kBytes), success);
  EXPECT_TRUE(same_bytes(contents(), written));
  link.a.memory().write(0, Data(kBytes));
  ASSERT_EQ(ask(IBV_WR_RDMA_READ, 0, kBytes), success);
  EXPECT_TRUE(same_bytes(link.a.memory().read(0, kBytes), written));
}

TEST_F(Pieces, AnAtomicsWordMayBeInSeveralExtents) {
  set(67, 2, ExtentKind::kCopied);
  const auto word = [&] {
    uint64_t value = 0;
    std::memcpy(&value, contents(64, 8).data(), 8);
    return value;
  };
  constexpr uint64_t kAddend = 0x0102030405060708;
  const uint64_t before = word();
  ASSERT_EQ(ask(IBV_WR_ATOMIC_FETCH_AND_ADD, 64, 8, kAddend), success);
  EXPECT_EQ(link.a.memory().word(0), before);
  EXPECT_EQ(word(), before + kAddend);
}

TEST_F(Pieces, AWindowSeesLaterChanges) {
  Host& host = link.second;
  const uint32_t window = host.add_key({host.pd}, MemoryKey::Kind::kWindowType1);
  ASSERT_TRUE(host.engine.keys().bind({host.pd.get(), link.b.qp->number()},
                                      {kAddress + 10, 100, window, key, IBV_ACCESS_REMOTE_READ}));
  key = window;
  set(50, 20, ExtentKind::kCopied);
  ASSERT_EQ(ask(IBV_WR_RDMA_READ, 10, 100), success);
  EXPECT_EQ(link.a.memory().read(0, 100), contents(10, 100));
  region.lose();
  EXPECT_EQ(ask(IBV_WR_RDMA_READ, 10, 100), Statuses{IBV_WC_REM_ACCESS_ERR});
}

TEST_F(Pieces, ARegionIsInItsOwnAddressSpaceAndNotInItsDomains) {
  const auto other = std::make_shared<Memory>(kAddress + kBytes, 9);
  key = link.second.add_key({link.second.pd, kAddress, kBytes, kAddress, kAllAccess, other});
  ASSERT_EQ(ask(IBV_WR_RDMA_WRITE, 0, kBytes), success);
  EXPECT_TRUE(same_bytes(other->read(kAddress, kBytes), link.a.memory().read(0, kBytes)));
}

TEST_F(Pieces, TheCountersTellTheTwoWaysApart) {
  set(0, 100, ExtentKind::kCopied);
  ASSERT_EQ(ask(IBV_WR_RDMA_WRITE, 0, kBytes), success);
  ASSERT_EQ(ask(IBV_WR_RDMA_READ, 40, kBytes - 40), success);
  EXPECT_EQ(link.second.count(Counter::kDmaWriteCopied), 100);
  EXPECT_EQ(link.second.count(Counter::kDmaWriteShared), kBytes - 100);
  EXPECT_EQ(link.second.count(Counter::kDmaReadCopied), 60);
  EXPECT_EQ(link.second.count(Counter::kDmaReadShared), kBytes - 100);
}

TEST_F(Pieces, AWriteStopsAtALostByte) {
  set(2000, 1, ExtentKind::kLost);
  const Data rest = contents(2001, kBytes - 2001);
  ASSERT_EQ(ask(IBV_WR_RDMA_WRITE, 0, 2000), success);
  EXPECT_EQ(ask(IBV_WR_RDMA_WRITE, 0, kBytes), Statuses{IBV_WC_REM_ACCESS_ERR});
  EXPECT_TRUE(same_bytes(contents(2001, kBytes - 2001), rest));
  EXPECT_EQ(blamed_kind(), ExtentKind::kLost);
}

TEST_F(Pieces, AReadOfALostByteFails) {
  set(2000, 1, ExtentKind::kLost);
  EXPECT_EQ(ask(IBV_WR_RDMA_READ, 0, kBytes), Statuses{IBV_WC_REM_ACCESS_ERR});
  EXPECT_EQ(blamed_kind(), ExtentKind::kLost);
}

TEST_F(Pieces, AnAtomicOnALostByteChangesNothing) {
  set(7, 1, ExtentKind::kLost);
  const Data before = contents();
  EXPECT_EQ(ask(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8, 1), Statuses{IBV_WC_REM_ACCESS_ERR});
  EXPECT_TRUE(same_bytes(contents(), before));
  EXPECT_EQ(blamed_kind(), ExtentKind::kLost);
}

TEST_F(Pieces, ASendFromALostByteFails) {
  set(5, 1, ExtentKind::kLost);
  link.a.post_receive(0, 100);
  EXPECT_EQ(run(link.b, {.list = {sge(0, 100)}}), Statuses{IBV_WC_LOC_PROT_ERR});
  EXPECT_EQ(link.a.receive_cq.statuses(), Statuses{});
  EXPECT_EQ(blamed_kind(), ExtentKind::kLost);
}

TEST_F(Pieces, AReceiveIntoALostByteFails) {
  set(5, 1, ExtentKind::kLost);
  link.b.post_receive({sge(0, 100)});
  EXPECT_NE(ask(IBV_WR_SEND, 0, 16), success);
  EXPECT_EQ(link.b.receive_cq.statuses(), Statuses{IBV_WC_LOC_PROT_ERR});
  EXPECT_EQ(blamed_kind(), ExtentKind::kLost);
}

TEST_F(Pieces, TheDevicesTotalsFollowItsRegions) {
  const KeyTable& table = link.second.engine.keys();
  transport::RegionBytes others = table.bytes();
  others -= region.bytes();
  set(0, 10, ExtentKind::kLost);
  EXPECT_EQ(table.bytes().lost, 10);
  EXPECT_EQ(table.bytes().shared, kBytes - 10);
  region.lose();
  EXPECT_EQ(table.bytes().lost, kBytes);
  region.reregister({link.second.pd, 0, 7, 0, 0, link.second.memory});
  EXPECT_EQ(table.bytes().copied(), others.copied() + 7);
  link.second.keys.pop_back();
  EXPECT_TRUE(table.bytes() == others);
}

/// Each of these adds one extent to a region at address 0.
std::vector<ExtentMap::Entry> holes(size_t count) {
  std::vector<ExtentMap::Entry> entries;
  for (uint64_t i = 1; i <= count; ++i) {
    entries.push_back({.address = 2 * i, .length = 1, .kind = ExtentKind::kLost});
  }
  return entries;
}

TEST(ExtentLimits, ARegionMayBeInOnlySoManyPieces) {
  Host host(1, 8);
  MemoryKey& region = *host.keys.front();
  const std::vector<ExtentMap::Entry> all = holes(KeyTable::kMaxRegionExtents);
  region.set_extents(std::span(all).first(all.size() - 1));
  EXPECT_THROW(region.set_extents(std::span(all).last(1)), abi::Error);
}

TEST(ExtentLimits, AFullDeviceSparesRegionsWithFewPieces) {
  Host host(1, 8);
  const std::vector<ExtentMap::Entry> most = holes(KeyTable::kMaxRegionExtents - 1);
  host.keys.clear();
  for (size_t count = 0; count < KeyTable::kMaxExtents; count += KeyTable::kMaxRegionExtents) {
    host.add_region(0, kUnmapped, 0);
    host.keys.back()->set_extents(most);
  }
  host.add_region(0, kUnmapped, 0);
  host.keys.back()->set_extents(holes(KeyTable::kFewExtents - 1));
  EXPECT_THROW(host.keys.back()->set_extents(holes(KeyTable::kFewExtents)), abi::Error);
  host.keys.front()->lose();
  host.keys.back()->set_extents(holes(2 * KeyTable::kFewExtents));
}

}  // namespace
}  // namespace urnic::test
