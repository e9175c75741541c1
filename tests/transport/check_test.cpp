// What the transport does for the checker: shadows, marks of freed memory, and late writes.

#include "abi/check_commands.h"
#include "abi/error.h"
#include "transport/harness.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using transport::LateWrite;

constexpr abi::ShadowPosition kShadow = abi::first_position_of(0) + 3;
constexpr uint64_t kBuffer = 0x8000;

/// A context's check, with its tally and its first segment.
struct CheckedProgram {
  explicit CheckedProgram(bool reorders_writes = false)
      : check(std::make_shared<transport::ContextCheck>(
            transport::ContextCheck::Memory{reinterpret_cast<uint8_t*>(tally.data())},
            reorders_writes)) {
    check->add_segment(0, {reinterpret_cast<uint8_t*>(segment.data())});
  }

  void adopt(Endpoint& end) const {
    end.qp->set_check(check);
    if (end.options.type == IBV_QPT_XRC_RECV) end.receives->queue->set_check(check);
  }
  abi::ShadowHeader& header(abi::ShadowPosition position = kShadow) {
    return segment.at(position - abi::first_position_of(0));
  }
  uint8_t* shadow() { return reinterpret_cast<uint8_t*>(&header() + 1); }
  Data shadow_bytes(size_t length) { return {shadow(), shadow() + length}; }
  void fill_shadow(const Memory& memory, const std::vector<ibv_sge>& list) {
    uint8_t* next = shadow();
    for (const ibv_sge& sge : list) {
      next = std::ranges::copy(memory.read(sge.addr, sge.length), next).out;
    }
  }
  static void post_receive(Endpoint& end, const std::vector<ibv_sge>& list,
                           abi::ShadowPosition position) {
    end.post_receive(list);
    uint8_t* entry = end.receives->ring.entry(end.receives->posted - 1);
    reinterpret_cast<abi::ReceiveHeader*>(entry)->shadow = position;
  }
  void post_receive(Endpoint& end, const std::vector<ibv_sge>& list) {
    fill_shadow(end.memory(), list);
    post_receive(end, list, kShadow);
  }

  std::vector<abi::FindingCount> tally = std::vector<abi::FindingCount>(abi::kMaxFindings);
  std::vector<abi::ShadowHeader> segment =
      std::vector<abi::ShadowHeader>(abi::first_position_of(0));
  std::shared_ptr<transport::ContextCheck> check;
};

/// Both ends are one checked program's.
struct CheckedLink : CheckedProgram, Connection {
  explicit CheckedLink(const Options& options, bool shares_memory, const Faults& faults = {},
                       bool reorders_writes = false)
      : CheckedProgram(reorders_writes), Connection(options, faults) {
    adopt(a);
    adopt(b);
    if (!shares_memory) return;
    first.share_memory();
    second.share_memory();
  }

  [[nodiscard]] testing::AssertionResult has_arrived(uint64_t address, size_t length,
                                                     uint64_t from = 0) const {
    return same_bytes(b.memory().read(address, length), a.memory().read(from, length));
  }
};

/// The parameter says whether memory is shared.
struct Shadows : testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Shared, Shadows, testing::Bool());

TEST_P(Shadows, EveryTypeOfReceiveIsComparedAndThenMirrored) {
  for (const Options& options : {Options{}, Options{.uses_srq = true}, Options{.type = IBV_QPT_UC},
                                 Options{.type = IBV_QPT_UD}, Options{.type = IBV_QPT_XRC_SEND}}) {
    CheckedLink link(options, GetParam());
    const uint32_t lead = options.type == IBV_QPT_UD ? transport::kGrhBytes : 0;
    const uint32_t length = lead != 0 ? 900 : 20 * kMtu + 5;
    link.post_receive(link.b, {link.second.sge(0, 100), link.second.sge(kBuffer, 30 * kMtu)});
    Data& memory = link.b.memory().bytes;
    const uint8_t old = memory[kBuffer + 7];
    memory[kBuffer + 7] ^= 0xff;
    memory[kBuffer + length - 101] ^= 1;
    memory[kBuffer + length + lead] ^= 1;  // past the message
    link.a.post_send(length);
    link.run();

    EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
    const abi::ShadowHeader& header = link.header();
    EXPECT_EQ(header.placed, lead + length);
    EXPECT_EQ(header.changed_bytes, 2);
    EXPECT_EQ(header.first_changed, 107);
    EXPECT_EQ(header.expected_byte, old);
    EXPECT_EQ(header.found_byte, old ^ 0xff);
    EXPECT_TRUE(link.has_arrived(kBuffer, length + lead - 100, 100 - lead));
    Data expected = link.b.memory().read(0, 100);
    std::ranges::copy(link.b.memory().read(kBuffer, length + lead - 100),
                      std::back_inserter(expected));
    EXPECT_TRUE(same_bytes(link.shadow_bytes(lead + length), expected));
    EXPECT_EQ(link.second.count(GetParam() ? Counter::kDmaWriteShared : Counter::kDmaWriteCopied),
              lead + length);
    EXPECT_EQ(
        link.second.count(Counter::kDmaReadCopied) + link.second.count(Counter::kDmaReadShared), 0);
  }
}

TEST_P(Shadows, AWriteBetweenTwoPacketsIsFound) {
  CheckedLink link({}, GetParam());
  link.post_receive(link.b, {link.second.sge(0, 4 * kMtu)});
  link.a.post_send(4 * kMtu);
  const Frames frames = link.first.transmit();
  link.second.receive({frames[0]});
  link.b.memory().bytes[kMtu + 1] ^= 1;
  link.second.receive({frames.begin() + 1, frames.end()});
  EXPECT_EQ(link.header().changed_bytes, 1);
  EXPECT_EQ(link.header().first_changed, kMtu + 1);
}

TEST_P(Shadows, ReadsAndAtomicsAreComparedAndMirrored) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    CheckedLink link({}, GetParam(), {.seed = 1, .loss = 0.1, .duplication = 0.2});
    const uint32_t length = opcode == IBV_WR_RDMA_READ ? 40 * kMtu : 8;
    const Data source = link.b.memory().read(0, length);
    link.fill_shadow(link.a.memory(), {link.first.sge(kBuffer, length)});
    link.a.memory().bytes[kBuffer + length / 2] ^= 1;
    link.a.post({.opcode = opcode, .list = {link.first.sge(kBuffer, length)}, .operand = kShadow});
    link.run();

    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
    EXPECT_EQ(link.header().changed_bytes, 1);
    EXPECT_EQ(link.header().first_changed, length / 2);
    EXPECT_TRUE(same_bytes(link.shadow_bytes(length), source));
    EXPECT_TRUE(same_bytes(link.a.memory().read(kBuffer, length), source));
  }
}

TEST_P(Shadows, AUcMessageThatStartsAgainMakesNoDifference) {
  CheckedLink link({.type = IBV_QPT_UC}, GetParam());
  link.post_receive(link.b, {link.second.sge(0, 4 * kMtu)});
  link.a.post_send(4 * kMtu);
  link.a.post({.list = {link.first.sge(kBuffer, 2 * kMtu)}});
  Frames frames = link.first.transmit();
  frames.erase(frames.begin() + 3);
  link.second.receive(frames);

  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_EQ(link.header().changed_bytes, 0);
  EXPECT_EQ(link.header().placed, 3 * kMtu);
  EXPECT_TRUE(link.has_arrived(0, 2 * kMtu, kBuffer));
  EXPECT_TRUE(same_bytes(link.shadow_bytes(4 * kMtu), link.b.memory().read(0, 4 * kMtu)));
}

TEST_P(Shadows, ADivertedBufferIsNeitherComparedNorWritten) {
  CheckedLink link({}, GetParam());
  link.post_receive(link.b, {link.second.sge(0, 2 * kMtu)});
  link.header().is_diverted = 1;
  link.b.memory().write(0, Data(kMtu, 0xdb));
  link.a.post_send(2 * kMtu);
  const Frames frames = link.first.transmit();
  link.second.receive({frames[0]});
  EXPECT_EQ(link.header().placed, kMtu);
  link.header().is_diverted = 0;
  link.second.receive({frames[1]});

  EXPECT_EQ(link.header().changed_bytes, 0);
  EXPECT_EQ(link.b.memory().read(0, kMtu), Data(kMtu, 0xdb));
  EXPECT_TRUE(link.has_arrived(kMtu, kMtu, kMtu));
  EXPECT_TRUE(same_bytes(link.shadow_bytes(2 * kMtu), link.a.memory().read(0, 2 * kMtu)));
  EXPECT_EQ(link.second.count(GetParam() ? Counter::kDmaWriteShared : Counter::kDmaWriteCopied),
            2 * kMtu);
}

TEST_P(Shadows, ABadPositionIsNoShadow) {
  const abi::ShadowPosition last = abi::first_position_of(1) - 1;
  for (const abi::ShadowPosition position : {1U, last - 1, last, last + 1, UINT32_MAX}) {
    CheckedLink link({}, GetParam());
    CheckedProgram::post_receive(link.b, {link.second.sge(0, 65)}, position);
    link.a.post_send(65);
    link.run();
    EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
    EXPECT_TRUE(link.has_arrived(0, 65));
    EXPECT_EQ(link.header(last - 1).placed + link.header(last).placed, 0);
  }
}

TEST(Shadow, IsOfTheXrcSrqsContextAndIgnoredInAnUncheckedOne) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_XRC_SEND}) {
    CheckedProgram program;
    Connection link({.type = type});
    if (type == IBV_QPT_XRC_SEND) link.b.qp->set_check(program.check);
    program.post_receive(link.b, {link.second.sge(0, 8)});
    link.a.post_send(8);
    link.a.post({.opcode = IBV_WR_RDMA_READ, .list = {link.first.sge(8, 8)}, .operand = kShadow});
    link.run();
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess, kSuccess));
    EXPECT_EQ(program.header().placed, 0);
  }
}

TEST(Shadow, MemoryThatCannotBeReachedFailsAsUsual) {
  for (const bool is_lost : {false, true}) {
    CheckedLink link({}, false);
    CheckedProgram::post_receive(link.b, {link.second.sge(kUnmapped, 3 * kMtu)}, kShadow);
    link.header().is_diverted = is_lost ? 1 : 0;
    if (is_lost) link.second.keys.front()->lose();
    link.a.post_send(3 * kMtu);
    link.run();
    EXPECT_THAT(link.b.receive_cq.statuses(),
                ElementsAre(transport::info_of(transport::Fault::kReceiveMemory).status));
    EXPECT_EQ(link.header().changed_bytes, 0);
  }
}

TEST(Shadow, AComparisonMayStall) {
  CheckedLink link({}, false);
  link.b.qp->set_memory_hold(std::make_shared<transport::MemoryHold>());
  link.post_receive(link.b, {link.second.sge(0, 3 * kMtu)});
  link.b.memory().bytes[5] ^= 1;
  link.a.post_send(3 * kMtu);
  link.b.memory().before_next_copy = [&] {
    transport::Engine::Burst burst = link.second.engine.suspend_burst();
    link.run_for(1ms);
    EXPECT_THAT(link.a.send_cq.statuses(), IsEmpty());
    link.second.engine.resume_burst(std::move(burst));
  };
  link.second.receive(link.first.transmit());
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_EQ(link.header().changed_bytes, 1);
  EXPECT_TRUE(link.has_arrived(0, 3 * kMtu));
}

TEST(Shadow, LearnsWhereAWriteWithImmediateDataWent) {
  CheckedLink link({}, false);
  const uint32_t key = link.second.add_key({link.second.pd, kBuffer, kBuffer, 0, kAllAccess});
  link.post_receive(link.b, {});
  link.a.post({IBV_WR_RDMA_WRITE_WITH_IMM, {link.first.sge(0, 2 * kMtu + 1)}, 24, key});
  link.run();
  EXPECT_EQ(link.header().written_address, kBuffer + 24);
  EXPECT_EQ(link.header().placed, 0);
}

uint32_t bind_window_on(CheckedLink& link, uint32_t region, uint32_t access = kRemoteAccess) {
  const uint32_t key = link.second.add_key({link.second.pd}, MemoryKey::Kind::kWindowType2);
  EXPECT_TRUE(link.second.engine.keys().bind({link.second.pd.get(), link.b.qp->number()},
                                             {kBuffer, kBuffer, key, region, access}));
  return key;
}

TEST(Freed, EachAccessThatOverlapsAMarkIsCountedOnceAndSucceeds) {
  const std::map<ibv_wr_opcode, uint32_t> rights{
      {IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE},
      {IBV_WR_ATOMIC_WRITE, IBV_ACCESS_REMOTE_WRITE},
      {IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ},
      {IBV_WR_ATOMIC_CMP_AND_SWP, IBV_ACCESS_REMOTE_ATOMIC}};
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_XRC_SEND}) {
    for (const auto& [opcode, right] : rights) {
      if (type == IBV_QPT_UC && opcode != IBV_WR_RDMA_WRITE) continue;
      CheckedLink link({.type = type}, true);
      const uint32_t length = transport::kind_of(opcode).moves_one_word() ? 8 : 5 * kMtu;
      const uint32_t window =
          bind_window_on(link, link.second.key, kRemoteAccess | IBV_ACCESS_ZERO_BASED);
      link.second.keys.front()->watch(link.check).set(kBuffer + 4, 8 * kMtu - 4, 7);
      const std::vector list{link.first.sge(0, length)};
      link.a.post({opcode, list, kBuffer - length});
      link.a.post({opcode, list, kBuffer + 8 * kMtu});
      link.a.post({opcode, list, 0, window});
      link.a.post({opcode, list, kBuffer + 8});
      link.run();

      EXPECT_EQ(link.a.send_cq.statuses(), Statuses(4, kSuccess));
      const abi::FindingCount& count = link.tally[7];
      EXPECT_EQ(count.count, 2);
      EXPECT_EQ(count.address, kBuffer + 4);
      EXPECT_EQ(count.length, length - 4);
      EXPECT_EQ(count.qp_number, link.b.number());
      EXPECT_EQ(count.access, right);
    }
  }
}

TEST(Freed, NoWriteOfARunIsMissed) {
  CheckedLink link({}, true);
  link.second.keys.front()->watch(link.check).set(80, 16, 0);
  for (uint64_t i = 0; i < 20; ++i) link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 8)}, 8 * i});
  link.run();
  EXPECT_EQ(link.tally[0].count, 2);
}

TEST(Freed, MarksAgreeWithAByteMap) {
  CheckedProgram program;
  transport::FreedMarks marks(program.check);
  std::vector<uint32_t> model(64, abi::Finding::kNone);
  std::mt19937 random(1);
  for (int step = 0; step < 500; ++step) {
    const uint32_t start = random() % model.size();
    const uint32_t length = random() % (model.size() - start + 1) / 2;
    const uint32_t finding = random() % 3 == 0 ? abi::Finding::kNone : random() % 4;
    marks.set(start, length, finding);
    std::fill_n(model.begin() + start, length, finding);
    for (uint64_t byte = 0; byte < model.size(); ++byte) {
      const bool is_marked = model[byte] != abi::Finding::kNone;
      ASSERT_EQ(marks.count({byte, 1}), is_marked);
      ASSERT_TRUE(!is_marked || program.tally[model[byte]].count.exchange(0) == 1);
    }
  }
}

TEST(Freed, AContextsMarksAreLimitedAndGoWithTheRegionsMemory) {
  CheckedLink link({}, false);
  MemoryKey& region = *link.second.keys.front();
  transport::FreedMarks& marks = region.watch(link.check);
  transport::FreedMarks others(link.check);
  for (uint64_t i = 0; i < abi::MarkFreed::kMaxMarks; ++i) marks.set(8 * i, 8, 0);
  EXPECT_THROW(others.set(0, 8, 0), abi::Error);
  marks.set(3, 1, abi::Finding::kNone);
  EXPECT_FALSE(marks.count({3, 1}));
  EXPECT_TRUE(marks.count({4, 1}));

  region.reregister(region.grant());
  EXPECT_FALSE(marks.count({0, 4096}));
  EXPECT_NO_THROW(others.set(0, 8, 0));
}

/// The second host's region has relaxed ordering.
struct RelaxedLink : CheckedLink {
  explicit RelaxedLink(bool shares_memory, const Options& options = {}, const Faults& faults = {})
      : CheckedLink(options, shares_memory, faults, /*reorders_writes=*/true) {
    transport::Grant grant = second.keys.front()->grant();
    grant.access |= IBV_ACCESS_RELAXED_ORDERING;
    second.keys.front()->change_access(grant);
    second.keys.front()->watch(check);
  }

  /// Sends a WRITE, and runs until it has arrived.
  void write(uint32_t length, std::optional<uint32_t> key = {}) {
    before = b.memory().read(kBuffer, std::min(length - 8, kMtu));
    a.post({IBV_WR_RDMA_WRITE, {first.sge(0, length)}, kBuffer, key});
    run_for(50us);
  }
  [[nodiscard]] bool is_stale() const { return b.memory().read(kBuffer, before.size()) == before; }

  Data before;
};

/// The parameter says whether memory is shared.
struct LateWrites : testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Shared, LateWrites, testing::Bool());

TEST_P(LateWrites, TheFrontLandsAfterTheEndAndBeforeTheAck) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_XRC_SEND}) {
    for (const uint32_t length : {9U, kMtu, kMtu + 3, 40 * kMtu}) {
      RelaxedLink link(GetParam(), {.type = type, .timeout = 1, .retry_cnt = 0});
      link.write(length);
      link.run_for(LateWrite::kFirstDelay - 100us);
      const size_t kept = link.before.size();
      EXPECT_TRUE(link.is_stale());
      EXPECT_TRUE(link.has_arrived(kBuffer + kept, length - kept, kept));
      if (type != IBV_QPT_UC) {
        EXPECT_THAT(link.a.send_cq.statuses(), IsEmpty());
      }
      // The program answers in the bytes that it has seen, which must not be stored again.
      const uint8_t answer = link.b.memory().bytes[kBuffer + length - 1] ^= 0xff;
      link.run_for(200us);

      EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
      EXPECT_TRUE(link.has_arrived(kBuffer, length - 1));
      EXPECT_EQ(link.b.memory().bytes[kBuffer + length - 1], answer);
      EXPECT_EQ(link.second.count(GetParam() ? Counter::kDmaWriteShared : Counter::kDmaWriteCopied),
                length);
    }
  }
}

TEST_P(LateWrites, OtherWritesLandAtOnce) {
  RelaxedLink link(GetParam());
  const uint32_t strict = link.second.add_region(0, 2 * kBuffer, kAllAccess);
  link.second.keys.back()->watch(link.check);
  uint64_t address = 0;
  for (Work work : {Work{IBV_WR_RDMA_WRITE, {link.first.sge(0, 8)}},
                    Work{IBV_WR_RDMA_WRITE, {link.first.sge(0, 64)}, 0, strict},
                    Work{IBV_WR_RDMA_WRITE_WITH_IMM, {link.first.sge(0, 64)}},
                    Work{IBV_WR_RDMA_WRITE_WITH_IMM, {link.first.sge(0, 3 * kMtu)}}}) {
    work.remote = address += 4 * kMtu;
    link.b.post_receive({});
    link.a.post(work);
    link.run_for(50us);
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
    EXPECT_TRUE(link.has_arrived(address, work.list[0].length));
  }
}

TEST_P(LateWrites, ALaterRequestFindsTheWholeMessageAndEarlierOnesAreAcknowledged) {
  RelaxedLink link(GetParam());
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 64)}, 0});
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(64, 64)}, 64});
  link.write(64);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess, kSuccess));
  EXPECT_TRUE(link.has_arrived(0, 128));
  EXPECT_TRUE(link.is_stale());

  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(kBuffer, 64)}, kBuffer});
  link.run_for(50us);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  link.run_for(LateWrite::kFirstDelay);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_EQ(link.a.memory().read(kBuffer, 64), link.a.memory().read(0, 64));
}

TEST_P(LateWrites, AReadIsAnsweredAfterALaterSendIsReceivedAndWithinTheShortestTimeout) {
  RelaxedLink link(GetParam(), {.timeout = 1, .retry_cnt = 0});
  link.b.post_receive(0, 8);
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(kBuffer, 3 * kMtu)}, kBuffer});
  link.a.post({IBV_WR_SEND, {link.first.sge(0, 8)}});
  link.run_for(LateWrite::kFirstDelay - 100us);
  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_THAT(link.a.send_cq.statuses(), IsEmpty());
  link.b.memory().bytes[kBuffer] ^= 0xff;
  link.run_for(200us);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess, kSuccess));
  EXPECT_EQ(link.a.memory().read(kBuffer, 3 * kMtu), link.b.memory().read(kBuffer, 3 * kMtu));
}

TEST_P(LateWrites, LateReadsAllCompleteOnAFaultyLink) {
  for (uint32_t seed = 0; seed < 4; ++seed) {
    RelaxedLink link(GetParam(), {}, {seed, 0.05, 0.1, 0.1});
    constexpr uint32_t kReads = 20;
    constexpr uint32_t kBytes = 3 * kMtu;
    for (uint32_t done = 0, posted = 0, steps = 0; done != kReads; ++steps) {
      ASSERT_LT(steps, 100000);
      for (; posted != kReads && posted - done <= seed; ++posted)
        link.a.post({IBV_WR_RDMA_READ, {link.first.sge(posted * kBytes, kBytes)}, posted * kBytes});
      link.run_for(100us);
      for (const ibv_wc_status status : link.a.send_cq.statuses()) {
        ASSERT_EQ(status, kSuccess);
        ASSERT_TRUE(link.has_arrived(0, ++done * kBytes));
      }
    }
  }
}

TEST_P(LateWrites, NoCompletionIsEarlyOnAFaultyLink) {
  for (uint32_t seed = 0; seed < 4; ++seed) {
    RelaxedLink link(GetParam(), {}, {seed, 0.05, 0.1, 0.1});
    constexpr uint32_t kMessages = 40;
    constexpr uint32_t kBytes = 3 * kMtu;
    uint32_t posted = 0;
    for (uint32_t done = 0, steps = 0; done != kMessages; ++steps) {
      ASSERT_LT(steps, 100000);
      for (; posted != kMessages && posted - done <= seed; ++posted) {
        link.a.post(
            {IBV_WR_RDMA_WRITE, {link.first.sge(posted * kBytes, kBytes)}, posted * kBytes});
      }
      link.run_for(100us);
      for (const ibv_wc_status status : link.a.send_cq.statuses()) {
        ASSERT_EQ(status, kSuccess);
        ASSERT_TRUE(link.has_arrived(0, ++done * kBytes));
      }
    }
  }
}

TEST_P(LateWrites, AHoldKeepsTheBytesAndTheAckBack) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_XRC_SEND}) {
    RelaxedLink link(GetParam(), {.type = type});
    const auto hold = std::make_shared<transport::MemoryHold>();
    link.b.qp->set_memory_hold(hold);
    link.b.receives->queue->set_memory_hold(hold);
    link.write(64);
    hold->begin(link.second.engine);
    link.run_for(20ms);
    EXPECT_TRUE(link.is_stale());
    EXPECT_THAT(link.a.send_cq.statuses(), IsEmpty());
    hold->end(link.second.engine);
    link.run_for(50us);
    EXPECT_TRUE(link.has_arrived(kBuffer, 64));
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  }
}

TEST_P(LateWrites, TheyLandBeforeAWindowsInvalidationCompletes) {
  RelaxedLink link(GetParam());
  const uint32_t window = bind_window_on(link, link.second.key);
  link.write(64, window);
  EXPECT_TRUE(link.is_stale());
  link.b.post({.opcode = IBV_WR_LOCAL_INV, .operand = window});
  link.first.receive(link.second.transmit());
  EXPECT_THAT(link.b.send_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_TRUE(link.has_arrived(kBuffer, 64));
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
}

TEST_P(LateWrites, TheyLandWhenTheQpStopsOrACommandAsks) {
  for (const bool stops : {false, true}) {
    RelaxedLink link(GetParam());
    link.write(64);
    EXPECT_FALSE(link.second.engine.hasten_late_writes(*CheckedProgram().check));
    if (stops) {
      link.b.move_to(IBV_QPS_ERR);
    } else {
      EXPECT_TRUE(link.second.engine.hasten_late_writes(*link.check));
    }
    link.run_for(50us);
    EXPECT_TRUE(link.has_arrived(kBuffer, 64));
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  }
}

TEST(LateWrite, AQpThatIsClosedStillAcknowledges) {
  RelaxedLink link(true);
  link.write(64);
  link.b.qp.reset();
  link.run_for(50us);
  EXPECT_TRUE(link.has_arrived(kBuffer, 64));
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
}

TEST(LateWrite, BytesThatCannotLandFailTheRequest) {
  for (const bool is_revoked : {false, true}) {
    RelaxedLink link(false);
    link.write(40 * kMtu);
    MemoryKey& region = *link.second.keys.front();
    is_revoked ? region.revoke() : region.lose();
    link.run_for(10ms);
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(testing::Ne(kSuccess)));
    EXPECT_TRUE(link.is_stale());
  }
}

TEST(LateWrite, TheDelayShrinks) {
  RelaxedLink link(true);
  for (uint32_t i = 0; i < 5 * LateWrite::kDelaysPerHalving; ++i) {
    link.write(64);
    link.run_for(LateWrite::kFirstDelay);
  }
  link.a.send_cq.poll();
  link.write(64);
  EXPECT_THAT(link.a.send_cq.statuses(), IsEmpty());
  link.run_for(LateWrite::kShortestDelay);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
}

}  // namespace
}  // namespace urnic::test
