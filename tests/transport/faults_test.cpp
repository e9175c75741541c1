// What each side is told when a request, a program's memory or a send entry is at fault.

#include "harness.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// What the responder does. With no NAK it is unaffected.
struct Refusal {
  std::optional<int> nak;
  std::optional<ibv_event_type> event;
  ibv_wc_status receive = kFlushed;
};

constexpr Refusal kUnaffected{};
constexpr Refusal kAccessError{0x62, IBV_EVENT_QP_ACCESS_ERR};
constexpr Refusal kInvalidRequest{0x61, IBV_EVENT_QP_REQ_ERR};
constexpr Refusal kBadReceive{0x63, {}, IBV_WC_LOC_PROT_ERR};
constexpr uint32_t kUcxFenceKey = 0xff;

/// Expects two receives to have been posted.
void expect_refusal(Connection& link, const Refusal& refusal) {
  const std::vector<int> naks = naks_in(link.second.sent);
  EXPECT_EQ(naks, refusal.nak ? std::vector{*refusal.nak} : std::vector<int>{});
  EXPECT_EQ(link.b.events->types,
            refusal.event ? std::vector{*refusal.event} : std::vector<ibv_event_type>{});
  EXPECT_EQ(link.b.state(), refusal.nak ? IBV_QPS_ERR : IBV_QPS_RTS);
  EXPECT_EQ(link.b.receive_cq.statuses(),
            refusal.nak ? (Statuses{refusal.receive, kFlushed}) : Statuses{});
}

/// A request of 8 bytes, and the receive that awaits it. Both are good until a row spoils one.
struct Attempt {
  Host& requester;
  Host& responder;
  Work work;
  ibv_sge receive;
};

struct Row {
  std::string name;
  std::vector<ibv_wr_opcode> opcodes;
  void (*spoil)(Attempt&);
  ibv_wc_status status;
  Refusal responder;
  Options options;
};

void PrintTo(const Row& row, std::ostream* out) { *out << row.name; }

std::vector<Row> error_table() {
  constexpr auto kSend = IBV_WR_SEND;
  constexpr auto kWrite = IBV_WR_RDMA_WRITE;
  constexpr auto kRead = IBV_WR_RDMA_READ;
  constexpr auto kAdd = IBV_WR_ATOMIC_FETCH_AND_ADD;
  constexpr auto kSwap = IBV_WR_ATOMIC_CMP_AND_SWP;
  constexpr auto kStore = IBV_WR_ATOMIC_WRITE;
  constexpr auto kLocal = IBV_WC_LOC_PROT_ERR;
  constexpr auto kAccess = IBV_WC_REM_ACCESS_ERR;
  constexpr auto kInvalid = IBV_WC_REM_INV_REQ_ERR;
  constexpr auto kOperation = IBV_WC_REM_OP_ERR;
  const std::vector remote = {kWrite, kRead, kAdd, kSwap, kStore};
  const std::vector any = {kSend, kWrite, kRead, kAdd, kSwap, kStore};
  const auto nothing = [](Attempt&) {};
  const auto without = [](uint32_t right) { return Options{.access = kRemoteAccess & ~right}; };
  // clang-format off
  return {
    {"BadLocalKey", any, [](Attempt& t) { t.work.list[0].lkey ^= 1; }, kLocal, kUnaffected},
    {"BadLocalRange", any,
     [](Attempt& t) { t.work.list[0].lkey = t.requester.add_region(0, 7, kAllAccess); },
     kLocal, kUnaffected},
    {"ReadOnlyResult", {kRead, kAdd, kSwap},
     [](Attempt& t) { t.work.list[0].lkey = t.requester.add_region(0, 8, 0); },
     kLocal, kUnaffected},
    {"UnmappedLocalBuffer", any, [](Attempt& t) { t.work.list[0].addr = kUnmapped; },
     kLocal, kUnaffected},
    {"BadRemoteKey", remote, [](Attempt& t) { t.work.rkey = t.responder.key ^ 1; },
     kAccess, kAccessError},
    {"UcxFenceKeyToChangeMemory", {kWrite, kAdd, kSwap, kStore},
     [](Attempt& t) { t.work.rkey = kUcxFenceKey; }, kAccess, kAccessError},
    {"UcxFenceKeyElsewhere", {kRead},
     [](Attempt& t) { t.work.rkey = kUcxFenceKey, t.work.remote = 8; }, kAccess, kAccessError},
    {"UcxFenceKeyForMore", {kRead},
     [](Attempt& t) { t.work.rkey = kUcxFenceKey, t.work.list[0].length = 9; },
     kAccess, kAccessError},
    {"BadRemoteRange", remote,
     [](Attempt& t) { t.work.rkey = t.responder.add_region(0, 7, kAllAccess); },
     kAccess, kAccessError},
    {"OtherDomain", remote,
     [](Attempt& t) {
       auto other = std::make_shared<transport::ProtectionDomain>(*t.responder.pd);
       t.work.rkey = t.responder.add_key({other, 0, 8, 0, kAllAccess});
     },
     kAccess, kAccessError},
    {"RegionLacksTheRight", remote,
     [](Attempt& t) { t.work.rkey = t.responder.add_region(0, 8, IBV_ACCESS_LOCAL_WRITE); },
     kAccess, kAccessError},
    {"UnmappedTarget", remote, [](Attempt& t) { t.work.remote = kUnmapped; },
     kAccess, kAccessError},
    {"BadRemoteKeyWithImmediate", {IBV_WR_RDMA_WRITE_WITH_IMM},
     [](Attempt& t) { t.work.rkey = 0; }, kAccess, {0x62, {}, IBV_WC_LOC_ACCESS_ERR}},
    {"ReadsDisabled", {kRead}, nothing, kInvalid, kInvalidRequest, without(IBV_ACCESS_REMOTE_READ)},
    {"AtomicsDisabled", {kAdd, kSwap}, nothing, kInvalid, kInvalidRequest,
     without(IBV_ACCESS_REMOTE_ATOMIC)},
    {"MisalignedAtomicWithBadKey", {kAdd, kSwap, kStore},
     [](Attempt& t) { t.work.remote = 4, t.work.rkey = 0; }, kInvalid, kInvalidRequest},
    {"NoResponderResources", {kRead, kAdd}, nothing, kInvalid, kInvalidRequest,
     {.max_dest_rd_atomic = 0}},
    {"ReceiveTooSmall", {kSend}, [](Attempt& t) { t.receive.length = 7; },
     kInvalid, {0x61, {}, IBV_WC_LOC_LEN_ERR}},
    {"BadReceiveKey", {kSend}, [](Attempt& t) { t.receive.lkey ^= 1; }, kOperation, kBadReceive},
    {"BadReceiveRange", {kSend},
     [](Attempt& t) { t.receive.lkey = t.responder.add_region(0, 7, kAllAccess); },
     kOperation, kBadReceive},
    {"ReadOnlyReceive", {kSend},
     [](Attempt& t) { t.receive.lkey = t.responder.add_region(0, 8, 0); }, kOperation, kBadReceive},
    {"UnmappedReceive", {kSend},
     [](Attempt& t) { t.work.list[0].length = 3000, t.receive = t.responder.sge(kUnmapped, 3000); },
     kOperation, kBadReceive},
    {"InvalidatingARegion", {IBV_WR_SEND_WITH_INV},
     [](Attempt& t) { t.work.operand = t.responder.key; },
     kAccess, {0x62, {}, IBV_WC_LOC_ACCESS_ERR}},
    {"BadWindow", {IBV_WR_BIND_MW, IBV_WR_LOCAL_INV}, [](Attempt& t) { t.work.list.clear(); },
     IBV_WC_MW_BIND_ERR, kUnaffected},
    {"MessageAbove2GiB", {kSend, kWrite, kRead},
     [](Attempt& t) { t.work.list[0].length = (1U << 31) + 1; }, IBV_WC_LOC_LEN_ERR, kUnaffected},
    {"UnknownOpcode", {IBV_WR_TSO}, nothing, IBV_WC_LOC_QP_OP_ERR, kUnaffected},
  };
  // clang-format on
}

class ErrorTable : public testing::TestWithParam<Row> {};

TEST_P(ErrorTable, EndsTheUnsignalledRequestAndFlushesThoseAfterIt) {
  const Row& row = GetParam();
  for (const ibv_wr_opcode opcode : row.opcodes) {
    SCOPED_TRACE(opcode);
    Connection link(row.options);
    Attempt attempt{link.first,
                    link.second,
                    {.opcode = opcode, .list = {link.first.sge(0, 8)}, .flags = 0},
                    link.second.sge(0, 8)};
    row.spoil(attempt);
    link.b.post_receive({attempt.receive});
    link.b.post_receive(0, 8);
    link.a.post_receive(0, 8);
    link.a.post({IBV_WR_RDMA_WRITE});
    link.a.post(attempt.work);
    link.a.post({.opcode = IBV_WR_RDMA_WRITE, .flags = 0});
    link.a.post({IBV_WR_RDMA_WRITE});
    link.run();

    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess, row.status, kFlushed, kFlushed));
    EXPECT_THAT(link.a.receive_cq.statuses(), ElementsAre(kFlushed));
    EXPECT_EQ(link.a.state(), IBV_QPS_ERR);
    EXPECT_THAT(link.a.events->types, IsEmpty());
    expect_refusal(link, row.responder);
  }
}

INSTANTIATE_TEST_SUITE_P(Faults, ErrorTable, testing::ValuesIn(error_table()),
                         testing::PrintToStringParamName());

TEST(Faults, UcxsFenceReadsZerosAndNoMemory) {
  Connection link;
  std::ranges::fill(link.first.memory->bytes, 0xee);
  std::ranges::fill(link.second.memory->bytes, 0xdd);
  link.a.post({.opcode = IBV_WR_RDMA_READ, .list = {link.first.sge(0, 8)}, .rkey = kUcxFenceKey});
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  const Data& bytes = link.first.memory->bytes;
  EXPECT_EQ(Data(bytes.begin(), bytes.begin() + 9), (Data{0, 0, 0, 0, 0, 0, 0, 0, 0xee}));
}

TEST(Faults, MalformedRequestsAreInvalid) {
  using Script = Endpoint::Script;
  const Data full(kMtu);
  const std::vector<std::vector<Script>> cases = {
      {{Code::kSendMiddle, 1000, full}},
      {{Code::kWriteLast, 1000, Data(4)}},
      {{Code::kSendFirst, 1000, full}, {Code::kSendOnly, 1001}},
      {{Code::kSendFirst, 1000, full}, {Code::kWriteLast, 1001, Data(4)}},
      {{Code::kSendFirst, 1000, full}, {Code::kReadRequest, 1001}},
      {{Code::kSendFirst, 1000, full}, {Code::kSendLast, 1001}},
      {{Code::kSendFirst, 1000, Data(kMtu - 4)}},
      {{Code::kSendOnly, 1000, Data(kMtu + 4)}},
      {{Code::kWriteOnly, 1000, Data(8), 0, 4}},
      {{Code::kWriteOnly, 1000, Data(8), 0, 12}},
      {{Code::kWriteFirst, 1000, full, 0, kMtu}},
      {{Code::kReadRequest, 1000, Data(4), 0, 4}},
      {{Code::kReadRequest, 1000, {}, 0, (1U << 31) + 1}},
      {{Code::kAtomicWrite, 1000, Data(4), 0, 8}},
  };
  for (const std::vector<Script>& scripts : cases) {
    SCOPED_TRACE(&scripts - cases.data());
    Connection link;
    link.b.post_receive(0, 4096);
    link.b.post_receive(0, 4096);
    for (const Script& script : scripts) link.second.answer({link.a.craft(script)});
    expect_refusal(link, kInvalidRequest);
    EXPECT_EQ(link.second.sent.back().psn(), scripts.back().psn);
  }
}

TEST(Faults, AnEmptyTransferNeedsTheRightButNoKey) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    for (const uint32_t access : {kRemoteAccess, 0U}) {
      Connection link({.access = access});
      link.a.post({opcode, {{UINT64_MAX, 0, 0}}, UINT64_MAX, 0});
      link.run();
      EXPECT_THAT(link.a.send_cq.statuses(),
                  ElementsAre(access != 0 ? kSuccess : IBV_WC_REM_INV_REQ_ERR));
    }
  }
}

TEST(Faults, AResponseThatDoesNotFitItsRequestIsBad) {
  const std::vector<std::pair<ibv_wr_opcode, Endpoint::Script>> cases = {
      {IBV_WR_RDMA_READ, {Code::kReadResponseOnly, 1000, Data(12)}},
      {IBV_WR_RDMA_READ, {Code::kAtomicAck}},
      {IBV_WR_ATOMIC_FETCH_AND_ADD, {Code::kReadResponseOnly, 1000, Data(8)}},
      {IBV_WR_SEND, {Code::kReadResponseOnly, 1000, Data(8)}},
  };
  for (const auto& [opcode, response] : cases) {
    Connection link;
    const Data before = link.a.memory().bytes;
    link.a.post({opcode, {link.first.sge(0, 8)}});
    link.first.transmit();
    link.first.receive({link.b.craft(response)});
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_BAD_RESP_ERR));
    EXPECT_TRUE(same_bytes(link.a.memory().bytes, before));
  }
}

TEST(Faults, RnrRetriesRunOutAndLeaveTheResponderAlone) {
  for (const uint8_t retries : {0, 1, 6}) {
    Connection link({.retry_cnt = 0, .rnr_retry = retries});
    link.a.post_send(8);
    link.a.post_send(8);
    link.run();
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_RNR_RETRY_EXC_ERR, kFlushed));
    EXPECT_EQ(naks_in(link.second.sent), std::vector(retries + 1, 0x21));
    EXPECT_EQ(link.a.state(), IBV_QPS_ERR);
    EXPECT_EQ(link.b.state(), IBV_QPS_RTS);
    EXPECT_THAT(link.b.events->types, IsEmpty());
  }
}

TEST(Faults, ASilentPeerGetsSevenRetriesAndNoMore) {
  const std::vector<std::function<void(Endpoint&)>> silencers = {
      [](Endpoint& peer) { peer.qp.reset(); },
      [](Endpoint& peer) { peer.move_to(IBV_QPS_RESET); },
      [](Endpoint& peer) { peer.move_to(IBV_QPS_ERR); },
      [](Endpoint& peer) {
        peer.move_to(IBV_QPS_RESET);
        peer.move_to(IBV_QPS_INIT, {.port_num = 1},
                     IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
      },
  };
  for (const auto& silence : silencers) {
    Connection link;
    link.a.post_send(8);
    link.a.post_send(8);
    silence(link.b);
    link.run_for(1s);
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_RETRY_EXC_ERR, kFlushed));
    EXPECT_EQ(link.first.sent.size(), 2 * 8);
    EXPECT_THAT(link.second.sent, IsEmpty());
  }
}

TEST(FailedCopy, NothingAfterAFailedWriteRunsOrIsAcknowledged) {
  Connection link;
  const Data before = link.b.memory().bytes;
  const ibv_sge data = link.first.sge(0, 8);
  link.a.post({IBV_WR_RDMA_WRITE, {data}, kUnmapped});
  link.a.post({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .list = {data}, .swap_or_add = 1});
  link.a.post({IBV_WR_RDMA_WRITE, {data}, 64});
  link.a.post({IBV_WR_RDMA_WRITE, {data}, kUnmapped});
  link.run();
  EXPECT_EQ(acks_in(link.second.sent), (Acks{{1000, 0x62}}));
  EXPECT_THAT(link.a.send_cq.statuses(),
              ElementsAre(IBV_WC_REM_ACCESS_ERR, kFlushed, kFlushed, kFlushed));
  EXPECT_TRUE(same_bytes(link.b.memory().bytes, before));
}

TEST(FailedCopy, AReceiveBeforeAnAtomicTakesTheBlame) {
  Connection link;
  link.b.post_receive(kUnmapped, 512);
  link.b.post_receive(0, 512);
  link.a.post_send(512);
  link.a.post({IBV_WR_ATOMIC_FETCH_AND_ADD, {link.first.sge(0, 8)}});
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_REM_OP_ERR, kFlushed));
  expect_refusal(link, kBadReceive);
}

TEST(FailedCopy, WhatThePeerIsToldArrivedDidArrive) {
  Connection link;
  link.a.post_receive(4096, 512);
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(kUnmapped, 8)}});
  link.second.receive(link.first.transmit());
  link.b.post({IBV_WR_RDMA_WRITE, {link.second.sge(0, 512)}, 0});
  link.b.post_send(512);
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_LOC_PROT_ERR));
  EXPECT_THAT(link.b.send_cq.statuses(), ElementsAre(kSuccess, kSuccess));
  EXPECT_THAT(link.a.receive_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_TRUE(same_bytes(link.a.memory().read(0, 512), link.b.memory().read(0, 512)));
  EXPECT_TRUE(same_bytes(link.a.memory().read(4096, 512), link.b.memory().read(0, 512)));
}

TEST(FailedCopy, AFailedReceiveLeavesTheResultOfAReadAlone) {
  Connection link;
  link.a.post_receive(kUnmapped, 512);
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(0, 512)}});
  link.b.post_send(512);
  const Frame send = link.second.transmit().at(0);
  link.first.receive({send, link.second.answer(link.first.transmit()).at(0)});
  EXPECT_THAT(link.a.receive_cq.statuses(), ElementsAre(IBV_WC_LOC_PROT_ERR));
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_TRUE(same_bytes(link.a.memory().read(0, 512), link.b.memory().read(0, 512)));
}

TEST(FailedCopy, AQueuePairThatFailsTwiceInABurstReachesItsLastEntryOnce) {
  Connection link({.uses_srq = true});
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(kUnmapped, 8)}});
  link.a.post({.opcode = IBV_WR_RDMA_READ, .list = {link.first.sge(0, 8)}, .rkey = 0});
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_LOC_PROT_ERR, kFlushed));
  EXPECT_THAT(link.a.events->types, ElementsAre(IBV_EVENT_QP_LAST_WQE_REACHED));
}

TEST(FailedCopy, OtherQueuePairsInTheBurstAreUnharmed) {
  Connection link;
  Endpoint c(link.first, {});
  Endpoint d(link.second, {});
  c.connect(d);
  d.connect(c);
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 512)}, kUnmapped});
  c.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 512)}, 0});
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_REM_ACCESS_ERR));
  EXPECT_THAT(c.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_TRUE(same_bytes(d.memory().read(0, 512), c.memory().read(0, 512)));
}

TEST(FailedCopy, AReadThatRunsOffItsMemorySendsOnlyWhatWasThere) {
  Connection link;
  const uint64_t start = link.b.memory().bytes.size() - 2 * kMtu;
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(0, 4 * kMtu)}, start});
  link.run();
  EXPECT_EQ(link.second.sent.size(), 3);
  EXPECT_EQ(acks_in(link.second.sent), (Acks{{1002, 0x62}}));
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_REM_ACCESS_ERR));
}

TEST(FailedCopy, AnUnreliableSendIsWithdrawnWithThoseAfterIt) {
  for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
    Connection link({.type = type});
    link.a.post_send(8);
    link.a.post({.list = {link.first.sge(kUnmapped, 8)}, .flags = 0});
    link.a.post_send(8);
    EXPECT_EQ(link.first.transmit().size(), 1);
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess, IBV_WC_LOC_PROT_ERR, kFlushed));
    EXPECT_EQ(link.a.state(), IBV_QPS_SQE);
  }
}

TEST(FailedCopy, AnUnreliableReceiveEndsInAProtectionError) {
  for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
    Connection link({.type = type});
    for (const uint64_t address : {uint64_t{0}, kUnmapped, uint64_t{0}}) {
      link.b.post_receive(address, 1024);
      link.a.post_send(512);
    }
    link.run();
    EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess, IBV_WC_LOC_PROT_ERR, kFlushed));
    EXPECT_EQ(link.b.state(), IBV_QPS_ERR);
    EXPECT_THAT(link.second.sent, IsEmpty());
  }
}

TEST(Garbage, AnEntryWithImpossibleSizesFailsAndSendsNothing) {
  const std::vector<void (*)(abi::SendHeader&)> tamperings = {
      [](abi::SendHeader& entry) { entry.control.opcode = 0xff; },
      [](abi::SendHeader& entry) { entry.control.blocks = 0; },
      [](abi::SendHeader& entry) { entry.control.blocks = 0xff; },
      [](abi::SendHeader& entry) { entry.control.sge_count = 3; },
      [](abi::SendHeader& entry) { entry.control.sge_count = 0xff; },
      [](abi::SendHeader& entry) { entry.control.flags |= IBV_SEND_INLINE; },
  };
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC}) {
    for (const auto tamper : tamperings) {
      Connection link({.type = type});
      link.a.post({.list = {link.first.sge(0, 512)}, .tamper = tamper});
      EXPECT_THAT(link.first.transmit(), IsEmpty());
      EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_LOC_QP_OP_ERR));
    }
  }
}

TEST(Garbage, AnImpossibleCountOfEntriesIsIgnored) {
  Connection link;
  link.a.ring.record().posted = link.a.ring.depth() + 1;
  link.a.qp->ring_doorbell();
  EXPECT_THAT(link.first.transmit(), IsEmpty());
  EXPECT_THAT(link.a.send_cq.poll(), IsEmpty());
}

TEST(Garbage, AResponseIsNeverMatchedWithAnEntryThatWasNotPosted) {
  Connection link;
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(0, 2 * kMtu)}});
  link.first.transmit();
  // The ring holds a second READ that the count does not cover, and the first shrinks in flight.
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(0, kMtu)}});
  link.a.ring.record().posted = 1;
  reinterpret_cast<abi::ControlSegment*>(link.a.ring.block(0))->length = kMtu;
  EXPECT_THAT(link.first.answer({link.b.craft({Code::kReadResponseFirst, 1000, Data(kMtu)}),
                                 link.b.craft({Code::kReadResponseLast, 1001, Data(kMtu)})}),
              IsEmpty());
  EXPECT_EQ(link.a.send_cq.poll().size(), 1);
}

TEST(Garbage, EntriesScribbledOnInFlightAreEachRetiredOnce) {
  constexpr std::array kOpcodes = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND};
  constexpr size_t kEntries = 6;
  for (uint32_t seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Connection link({.rnr_retry = 3, .memory_bytes = 1U << 16}, {.seed = seed, .loss = 0.05});
    std::vector<abi::SendHeader*> entries;
    for (size_t i = 0; i < kEntries; ++i) {
      link.b.post_receive(0, 4096);
      entries.push_back(
          &link.a.post({kOpcodes[random() % 3], {link.first.sge(0, random() % 4096)}}));
    }
    link.run_for(1us * (random() % 12));
    for (int i = 0; i < 3; ++i) {
      auto* bytes = reinterpret_cast<uint8_t*>(entries[random() % kEntries]);
      bytes[random() % 6] = random() % (random() % 2 == 0 ? 16 : 256);
    }
    link.run();
    link.a.move_to(IBV_QPS_ERR);
    // An entry may have become unsignalled.
    EXPECT_LE(link.a.send_cq.poll().size(), kEntries);
    EXPECT_EQ(link.a.qp->send_queue().head().entry, kEntries);
  }
}

}  // namespace
}  // namespace urnic::test
