// The columns of the tables of counters, faults and opcodes.
#include <gmock/gmock.h>

#include <bit>
#include <set>

#include "transport/queues/send_queue.h"

namespace urnic::transport {
namespace {

TEST(CounterTable, NamesAndMarksAreUniqueAndDamagedFramesAreDropped) {
  std::set<std::string_view> names;
  unsigned marks = 0;
  for (const CounterInfo& info : kCounterInfo) {
    SCOPED_TRACE(info.name);
    EXPECT_TRUE(names.insert(info.name).second);
    EXPECT_TRUE(info.is_drop || !(info.is_damage || info.name.starts_with("drop_")));
    EXPECT_EQ(std::popcount(info.mark), info.name.starts_with("fault_") ? 1 : 0);
    EXPECT_EQ(marks & info.mark, 0U);
    marks |= info.mark;
  }
  EXPECT_TRUE(is_damage(Counter::kDropBadIcrc));
  EXPECT_FALSE(is_damage(Counter::kDropOtherMac));
  EXPECT_TRUE(is_drop(Counter::kOutOfBuffer));
  EXPECT_FALSE(is_drop(Counter::kLossProbe));
}

TEST(FaultTable, VendorErrorNumbersKeepTheirMeanings) {
  std::vector<int> involve_peer;
  std::vector<int> peers_naks;
  for (uint8_t number = 0; number < kFaultCount; ++number) {
    const FaultInfo& info = info_of(Fault{number});
    EXPECT_EQ(info.fault, Fault{number});
    if (info.involves_peer) involve_peer.push_back(number);
    if (info.is_peers_nak) peers_naks.push_back(number);
  }
  EXPECT_THAT(involve_peer, testing::ElementsAre(6, 7, 8, 9, 10, 11));
  EXPECT_THAT(peers_naks, testing::ElementsAre(9, 10, 11));
  EXPECT_EQ(Fault{18}, Fault::kRemoteKey);
  EXPECT_EQ(Fault{32}, Fault::kDeviceFatal);
}

TEST(OpcodeTables, EachWorkRequestNamesARequestPacket) {
  for (const abi::WorkOpcode& work : abi::kWorkOpcodes) {
    if (work.bth_code == abi::WorkOpcode::kNoPacket) continue;
    SCOPED_TRACE(work.name);
    const wire::OpcodeInfo& packet = wire::opcode_info(work.bth_code);
    EXPECT_TRUE(packet.first && packet.last);
    EXPECT_NE(packet.answer, wire::Answer::kNone);
    EXPECT_EQ(packet.reth != 0, work.segment == abi::WorkOpcode::Segment::kRdma);
    EXPECT_EQ(packet.atomic_eth != 0, work.segment == abi::WorkOpcode::Segment::kAtomic);
    EXPECT_EQ(packet.payload != wire::Payload::kNone,
              work.buffers == abi::WorkOpcode::Buffers::kSource);
  }
}

TEST(OpcodeTables, TheCodesOfALongMessageFollowFromItsOnlyPacket) {
  using enum wire::Code;
  const auto codes = [](ibv_wr_opcode opcode) {
    const WorkKind& kind = kind_of(opcode);
    return std::array{kind.first, kind.middle, kind.last};
  };
  EXPECT_EQ(codes(IBV_WR_SEND), (std::array{kSendFirst, kSendMiddle, kSendLast}));
  EXPECT_EQ(codes(IBV_WR_SEND_WITH_INV),
            (std::array{kSendFirst, kSendMiddle, kSendLastInvalidate}));
  EXPECT_EQ(codes(IBV_WR_RDMA_WRITE_WITH_IMM),
            (std::array{kWriteFirst, kWriteMiddle, kWriteLastImmediate}));
  EXPECT_EQ(kind_of(UINT8_MAX).qp_types, 0U);
}

}  // namespace
}  // namespace urnic::transport
