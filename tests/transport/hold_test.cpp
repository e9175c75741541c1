// While a program's memory is held nothing touches it, and afterwards only the delay shows.

#include <list>

#include "transport/datagram.h"
#include "transport/harness.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using transport::MemoryHold;

/// The program that owns some endpoints.
class Holder {
 public:
  explicit Holder(Endpoint& end) : host_(end.host) { own(end); }

  void own(Endpoint& end) {
    end.qp->set_memory_hold(hold_);
    if (end.receives) own(*end.receives);
  }
  void own(Receives& receives) { receives.queue->set_memory_hold(hold_); }
  void hold() { hold_->begin(host_.engine); }
  void release() {
    hold_->end(host_.engine);
    host_.engine.deliver_kept_frames();
  }

 private:
  Host& host_;
  std::shared_ptr<MemoryHold> hold_ = std::make_shared<MemoryHold>();
};

/// While this lives the host has no memory, so any copy fails its work request.
class AbsentMemory {
 public:
  explicit AbsentMemory(Host& host) : memory_(*host.memory) { bytes_.swap(memory_.bytes); }
  AbsentMemory(const AbsentMemory&) = delete;
  AbsentMemory& operator=(const AbsentMemory&) = delete;
  ~AbsentMemory() { bytes_.swap(memory_.bytes); }

 private:
  Memory& memory_;
  Data bytes_;
};

struct HoldCase {
  ibv_qp_type type;
  bool uses_srq;
  double loss;
};

struct HoldsAtRandomMoments : testing::TestWithParam<HoldCase> {};

TEST_P(HoldsAtRandomMoments, ChangeNoResult) {
  constexpr uint32_t kBytes = 3 * kMtu + 5;
  constexpr uint32_t kRounds = 8;
  constexpr uint64_t kStride = 4 * kMtu;
  constexpr uint64_t kCounter = 3 * kRounds * kStride;
  const auto [type, uses_srq, loss] = GetParam();
  const bool is_reliable = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
  const uint32_t sent_bytes = type == IBV_QPT_UD ? kMtu : kBytes;
  const uint32_t skipped = type == IBV_QPT_UD ? transport::kGrhBytes : 0;

  for (uint32_t seed = 1; seed <= 4; ++seed) {
    Connection link({.type = type, .uses_srq = uses_srq}, {.seed = seed, .loss = loss});
    std::array holders{Holder(link.a), Holder(link.b)};
    const uint64_t first_count = link.b.memory().word(kCounter);
    std::mt19937 random(seed);
    size_t posted = 0;
    for (uint32_t round = 0; round < kRounds; ++round) {
      const uint64_t at = 3 * kStride * round;
      const auto post = [&](ibv_wr_opcode opcode, uint64_t address, uint32_t length) {
        link.a.post(
            {opcode, {link.first.sge(address, length)}, address, {}, IBV_SEND_SIGNALED, 0, 1});
        ++posted;
      };
      link.b.post_receive(at, kStride);
      post(IBV_WR_SEND, at, sent_bytes);
      if (type != IBV_QPT_UD) post(IBV_WR_RDMA_WRITE, at + kStride, kBytes);
      if (is_reliable) post(IBV_WR_RDMA_READ, at + 2 * kStride, kBytes);
      if (is_reliable) post(IBV_WR_ATOMIC_FETCH_AND_ADD, kCounter, 8);

      // By hand, so that a hold can begin between a READ and its answers.
      if (random() % 2 == 0) link.second.receive(link.first.transmit_burst(1 + random() % 10));
      link.run_for(1us * (random() % 30));
      const size_t side = random() % 2;
      holders.at(side).hold();
      {
        const AbsentMemory absent(side == 0 ? link.first : link.second);
        link.run_for(1us * (random() % 10000));
      }
      holders.at(side).release();
      if (!is_reliable) link.run_for(1ms);
    }
    link.run();

    EXPECT_EQ(link.a.send_cq.statuses(), Statuses(posted, kSuccess));
    EXPECT_EQ(link.b.receive_cq.statuses(), Statuses(kRounds, kSuccess));
    EXPECT_EQ(link.b.memory().word(kCounter), first_count + (is_reliable ? kRounds : 0));
    for (uint64_t at = 0; at < kCounter; at += kStride) {
      const uint64_t operation = at / kStride % 3;
      if ((operation == 1 && type == IBV_QPT_UD) || (operation == 2 && !is_reliable)) continue;
      EXPECT_TRUE(same_bytes(link.b.memory().read(at + skipped, sent_bytes),
                             link.a.memory().read(at, sent_bytes)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Transports, HoldsAtRandomMoments,
                         testing::Values(HoldCase{IBV_QPT_RC}, HoldCase{IBV_QPT_RC, true},
                                         HoldCase{IBV_QPT_RC, false, 0.05},
                                         HoldCase{IBV_QPT_XRC_SEND},
                                         HoldCase{IBV_QPT_XRC_SEND, false, 0.05},
                                         HoldCase{IBV_QPT_UC}, HoldCase{IBV_QPT_UD, true}));

TEST(Hold, LastsUntilEachBeginningHasHadItsEnd) {
  Connection link;
  Holder holder(link.a);
  holder.hold();
  holder.hold();
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 8)}});
  holder.release();
  EXPECT_THAT(link.first.transmit(), IsEmpty());
  holder.release();
  EXPECT_EQ(link.first.transmit().size(), 1);
}

TEST(Hold, StopsTheRepliesToARead) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_XRC_SEND}) {
    Connection link({.type = type});
    Holder holder(link.b);
    link.a.post({IBV_WR_RDMA_READ, {link.first.sge(0, 4 * kMtu)}});
    link.second.receive(link.first.transmit());
    link.first.receive(link.second.transmit_burst(1));
    holder.hold();
    EXPECT_THAT(link.second.transmit(), IsEmpty());
    holder.release();
    link.first.receive(link.second.transmit());
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  }
}

TEST(Hold, StopsTheClockOfItsQpsAndLeavesTheEngineIdle) {
  const Time timeout = transport::ack_timeout(14);
  Connection link({.timeout = 14, .retry_cnt = 0});
  Holder holder(link.a);
  link.a.post_send(8);
  link.first.transmit();
  link.first.advance_to(timeout / 2);
  holder.hold();
  link.a.post_send(8);
  link.first.advance_to(1h);
  EXPECT_THAT(link.first.transmit(), IsEmpty());
  EXPECT_EQ(link.first.engine.next_deadline(), transport::kNever);

  holder.release();
  link.first.advance_to(1h + timeout / 2 - 1us);
  EXPECT_THAT(link.a.send_cq.statuses(), IsEmpty());
  link.first.advance_to(1h + timeout / 2);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_RETRY_EXC_ERR, kFlushed));
}

TEST(Hold, LeavesTheSharedWindowToOtherPrograms) {
  Connection link;
  Holder holder(link.a);
  // Four fill the window, and the rest wait in its line.
  std::list<Endpoint> ends;
  for (int i = 0; i < 6; ++i) {
    Endpoint& sender = ends.emplace_back(link.first, link.a.options);
    Endpoint& target = ends.emplace_back(link.second, link.a.options);
    sender.connect(target);
    target.connect(sender);
    holder.own(sender);
    sender.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 128 * kMtu)}});
  }
  const Frames in_flight = link.first.transmit();
  ASSERT_EQ(in_flight.size(), transport::SendWindow::kMaxPackets);
  holder.hold();
  link.first.receive(link.second.answer(in_flight));

  Endpoint bystander(link.first, link.a.options);
  bystander.connect(link.b);
  bystander.post_send(8);
  EXPECT_EQ(link.first.transmit().size(), 1);
}

TEST(Hold, FramesForAQpThatIsDestroyedOrResetAreDropped) {
  for (const bool destroys : {true, false}) {
    Connection link;
    Holder holder(link.b);
    const Data before = link.b.memory().bytes;
    holder.hold();
    link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 8)}});
    link.second.receive(link.first.transmit());
    if (destroys) {
      link.b.qp.reset();
    } else {
      link.b.move_to(IBV_QPS_RESET);
      link.b.connect(link.a);
      link.second.transmit();
    }
    holder.release();
    EXPECT_THAT(link.second.transmit(), IsEmpty());
    EXPECT_TRUE(same_bytes(link.b.memory().bytes, before));
    EXPECT_EQ(link.second.count(destroys ? Counter::kDropUnknownQp : Counter::kDropQpNotReady), 1);
  }
}

TEST(Hold, AnXrcQpWaitsOnlyForTheSrqsThatItsFramesNameAndKeepsTheirOrder) {
  Connection link({.type = IBV_QPT_XRC_SEND});
  Endpoint neighbour(link.second, {});
  Cq other_cq(link.second, 16);
  Receives other_srq(link.second,
                     {.shared = true, .xrcd = link.b.qp->setup().xrcd, .cq = other_cq.queue});
  Holder creator(link.b);
  Holder other(neighbour);
  other.own(other_srq);
  const auto send_to = [&](Receives& srq) {
    srq.post({link.second.sge(0, 8)});
    link.a.post({.list = {link.first.sge(0, 8)}, .tamper = [&](abi::SendHeader& header) {
                   header.control.srq_number = srq.queue->number();
                 }});
    link.second.receive(link.first.transmit());
  };

  creator.hold();
  send_to(other_srq);
  EXPECT_THAT(other_cq.statuses(), ElementsAre(kSuccess));

  other.hold();
  send_to(*link.b.receives);
  send_to(other_srq);
  send_to(*link.b.receives);
  EXPECT_THAT(link.b.receive_cq.statuses(), IsEmpty());
  creator.release();
  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_THAT(other_cq.statuses(), IsEmpty());
  other.release();
  EXPECT_THAT(other_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
  EXPECT_EQ(link.second.count(Counter::kOutOfSequence), 0);
}

/// A held raw packet QP.
struct HeldRawQp {
  explicit HeldRawQp(Host& host) : end(host, {.type = IBV_QPT_RAW_PACKET}), holder(end) {
    end.connect(end);
    holder.hold();
  }
  void receive(size_t frames, size_t bytes) const {
    const Data frame(bytes);
    for (size_t i = 0; i < frames; ++i) transport::receive_frame(*end.qp, {frame});
  }

  Endpoint end;
  Holder holder;
};

TEST(Hold, ARawFrameKeepsItsTagAndItsChecksumVerdict) {
  Host host(1, 4096);
  HeldRawQp raw(host);
  raw.end.post_receive(0, 64);
  Data frame(64, 0x5a);
  transport::receive_frame(*raw.end.qp, {frame, 77, true});
  std::ranges::fill(frame, 0);
  raw.holder.release();
  const Completions completions = raw.end.receive_cq.poll();
  ASSERT_EQ(completions.size(), 1);
  EXPECT_EQ(completions[0].flow_tag, 77);
  EXPECT_EQ(completions[0].flags, IBV_WC_IP_CSUM_OK);
  EXPECT_EQ(host.memory->read(0, 64), Data(64, 0x5a));
}

TEST(Hold, FramesPastItsBoundsAreCountedAsDropped) {
  constexpr size_t kLongFrame = 4096;
  for (const auto& [room, bytes] : {std::pair(MemoryHold::kMaxFrames, size_t{64}),
                                    {MemoryHold::kMaxBytes / kLongFrame, kLongFrame}}) {
    Host host(1, 4096);
    HeldRawQp raw(host);
    raw.receive(room + 3, bytes);
    EXPECT_EQ(host.count(Counter::kDropHoldOverflow), 3);
    raw.holder.release();
    EXPECT_EQ(host.count(Counter::kOutOfBuffer), room);
  }
}

TEST(Hold, TheHoldsOfADeviceShareABoundWhichAReleaseReplenishes) {
  constexpr size_t kLongFrame = 8192;
  Host host(1, 4096);
  std::list<HeldRawQp> full;
  for (size_t i = 0; i < MemoryHold::kMaxBytesOnDevice / MemoryHold::kMaxBytes; ++i) {
    full.emplace_back(host).receive(MemoryHold::kMaxBytes / kLongFrame, kLongFrame);
  }
  const HeldRawQp last(host);
  last.receive(1, 64);
  EXPECT_EQ(host.count(Counter::kDropHoldOverflow), 1);
  full.back().holder.release();
  last.receive(1, 64);
  EXPECT_EQ(host.count(Counter::kDropHoldOverflow), 1);
}

}  // namespace
}  // namespace urnic::test
