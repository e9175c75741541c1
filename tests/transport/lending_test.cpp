// Which payloads the engine lends, and that none is read after its sender may have reused it.

#include <list>

#include "transport/harness.h"
#include "wire/icrc.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;
using transport::TxBatch;

/// Two hosts with shared memory, between which frames travel unfinished.
struct LendingLink : Connection {
  /// What a buffer holds before the engine builds a frame in it.
  static constexpr uint8_t kOldByte = 0xa5;

  struct Unfinished {
    Data bytes;
    const uint8_t* lent_payload;
  };

  explicit LendingLink(const Options& options = {}) : Connection(options) {
    for (Host* host : {&first, &second}) {
      host->share_memory();
      host->copy_lent_payloads = [this] {
        for (Unfinished& frame : waiting) copy_in(frame);
      };
    }
  }

  static void copy_in(Unfinished& frame) {
    if (frame.lent_payload == nullptr) return;
    const wire::Bytes room = wire::parse(frame.bytes).outer.roce.payload;
    std::copy_n(std::exchange(frame.lent_payload, nullptr), room.size(), &writable(room[0]));
  }

  /// Adds one burst to the frames that wait. Returns, for each new frame, whether it is lent.
  std::vector<bool> send(Host& host, TxBatch::Unfinished unfinished = TxBatch::Unfinished::kAll) {
    std::vector<Data> storage(TxBatch::kMaxFrames, Data(2 * kMtu, kOldByte));
    std::array<uint8_t*, TxBatch::kMaxFrames> buffers{};
    std::ranges::transform(storage, buffers.begin(), [](Data& buffer) { return buffer.data(); });
    TxBatch batch(buffers, unfinished);
    host.engine.poll_transmit(batch);
    std::vector<bool> lent;
    for (const TxBatch::Frame& frame : batch.frames()) {
      EXPECT_EQ(frame.lacks_icrc, unfinished == TxBatch::Unfinished::kAll);
      waiting.push_back({{frame.data, frame.data + frame.length}, frame.payload_source});
      lent.push_back(frame.payload_source != nullptr);
    }
    return lent;
  }

  /// Gives the waiting frames to the QP, in a burst that has yet to settle.
  void hand_to(Endpoint& end) {
    ASSERT_TRUE(end.host.engine.join_burst(*end.qp));
    while (!waiting.empty()) {
      delivered.splice(delivered.end(), waiting, waiting.begin());
      const Unfinished& frame = delivered.back();
      transport::PacketRun run;
      run.start(wire::parse(frame.bytes).outer.roce, frame.bytes.data());
      run.add({frame.bytes.data(), frame.lent_payload, /*lacks_icrc=*/true});
      end.host.engine.handle_run(*end.qp, run);
    }
  }
  void deliver_to(Endpoint& end) {
    hand_to(end);
    end.host.engine.settle();
  }

  std::list<Unfinished> waiting;
  std::list<Unfinished> delivered;
};

void reuse_memory_of(const Endpoint& end) { std::ranges::fill(end.memory().bytes, 0xee); }

TEST(Lending, ANewReliablePacketIsLentIfItsPayloadIsOneSharedPiece) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_XRC_SEND}) {
    LendingLink link({.type = type});
    const Host& host = link.first;
    const uint32_t copying_key = link.first.add_region(0, 1000, 0);
    link.a.post({IBV_WR_RDMA_WRITE, {host.sge(0, 1)}, 0});
    link.a.post({IBV_WR_RDMA_WRITE, {host.sge(1, 99)}, 1, {}, IBV_SEND_INLINE});
    link.a.post({IBV_WR_RDMA_WRITE, {{100, 100, copying_key}}, 100});
    link.a.post({IBV_WR_RDMA_WRITE, {host.sge(200, kMtu + 1), host.sge(201 + kMtu, kMtu)}, 200});
    EXPECT_THAT(link.send(link.first), ElementsAre(true, false, false, true, false, true));
    link.deliver_to(link.b);
    constexpr uint32_t kBytes = 201 + 2 * kMtu;
    EXPECT_TRUE(same_bytes(link.b.memory().read(0, kBytes), link.a.memory().read(0, kBytes)));
  }
}

TEST(Lending, AFrameForAnotherMacIsFinishedOnALinkThatTakesNoOthers) {
  for (const auto unfinished : {TxBatch::Unfinished::kNone, TxBatch::Unfinished::kToOwnMac}) {
    LendingLink link;
    link.a.post_send(kMtu);
    EXPECT_THAT(link.send(link.first, unfinished), ElementsAre(false));
    EXPECT_TRUE(wire::icrc_is_valid(wire::parse(link.waiting.front().bytes).outer.roce.datagram));
  }
}

// An unsignalled request is done once a later one completes, which can be in the very next burst.
TEST(Lending, AnUnreliableSendIsNeverLent) {
  for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
    LendingLink link({.type = type});
    link.a.post({.list = {link.first.sge(0, kMtu)}, .flags = 0});
    EXPECT_THAT(link.send(link.first), ElementsAre(false));
  }
}

TEST(Lending, AResentPacketIsNotLent) {
  LendingLink link;
  link.a.post_send(3 * kMtu);
  EXPECT_THAT(link.send(link.first), ElementsAre(true, true, true));
  link.first.receive({link.b.craft(
      {.code = Code::kAck, .syndrome = static_cast<uint8_t>(wire::Nak::kSequenceError)})});
  link.a.post_send(kMtu);
  EXPECT_THAT(link.send(link.first), ElementsAre(false, false, false, true));
}

TEST(Lending, NothingIsLentInABurstWithACompletion) {
  LendingLink link;
  Endpoint datagrams(link.first, {.type = IBV_QPT_UD});
  datagrams.connect(link.b);
  link.a.post_send(kMtu);
  datagrams.post_send(8);
  EXPECT_THAT(link.send(link.first), ElementsAre(false, false));
}

TEST(Lending, APayloadIsCopiedBeforeItsRequestIsFlushed) {
  LendingLink link;
  const Data message = link.a.memory().read(0, kMtu);
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, kMtu)}});
  EXPECT_THAT(link.send(link.first), ElementsAre(true));
  link.first.copy_lent_payloads = [&, copy = link.first.copy_lent_payloads] {
    EXPECT_THAT(link.a.send_cq.statuses(), testing::IsEmpty());
    copy();
  };
  link.a.move_to(IBV_QPS_ERR);
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kFlushed));
  reuse_memory_of(link.a);
  link.deliver_to(link.b);
  EXPECT_TRUE(same_bytes(link.b.memory().read(0, kMtu), message));
}

/// `b` owes the response to a READ through a window.
struct ReadThroughWindow : LendingLink {
  ReadThroughWindow() {
    EXPECT_TRUE(second.engine.keys().bind({second.pd.get(), b.qp->number()},
                                          {0, kMtu, window, second.key, IBV_ACCESS_REMOTE_READ}));
    a.post({IBV_WR_RDMA_READ, {first.sge(0, kMtu)}, 0, window});
    second.receive(first.transmit());
  }

  void expect_reuse_to_stay_private() {
    reuse_memory_of(b);
    deliver_to(a);
    EXPECT_THAT(a.send_cq.statuses(), ElementsAre(kSuccess));
    EXPECT_TRUE(same_bytes(a.memory().read(0, kMtu), granted));
  }

  const uint32_t window = second.add_key({second.pd}, MemoryKey::Kind::kWindowType2);
  const Data granted = b.memory().read(0, kMtu);
};

TEST(Lending, AReadResponseIsCopiedBeforeTheOwnerInvalidatesItsWindow) {
  ReadThroughWindow link;
  EXPECT_THAT(link.send(link.second), ElementsAre(true));
  link.b.post({.opcode = IBV_WR_LOCAL_INV, .operand = link.window});
  link.send(link.second);
  EXPECT_THAT(link.b.send_cq.statuses(), ElementsAre(kSuccess));
  link.expect_reuse_to_stay_private();
}

TEST(Lending, AReadResponseIsNotLentInTheBurstThatInvalidatesItsWindow) {
  ReadThroughWindow link;
  link.b.post({.opcode = IBV_WR_LOCAL_INV, .flags = 0, .operand = link.window});
  EXPECT_THAT(link.send(link.second), ElementsAre(false));
  link.expect_reuse_to_stay_private();
}

TEST(Lending, AReadResponseIsCopiedBeforeThePeerInvalidatesItsWindow) {
  ReadThroughWindow link;
  EXPECT_THAT(link.send(link.second), ElementsAre(true));
  link.b.post_receive(kMtu, 8);
  link.a.post({.opcode = IBV_WR_SEND_WITH_INV, .flags = 0, .operand = link.window});
  link.second.receive(link.first.transmit());
  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
  link.expect_reuse_to_stay_private();
}

TEST(Lending, NoPayloadIsReadAfterACopyThatMayWait) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ}) {
    LendingLink link;
    const bool reads = opcode == IBV_WR_RDMA_READ;
    Endpoint& source = reads ? link.b : link.a;
    Endpoint& target = reads ? link.a : link.b;
    constexpr uint32_t kBytes = 200;
    const Data messages = source.memory().read(0, 3 * kBytes);
    // The second message goes to copied memory, so the third is queued behind it.
    const uint32_t copying_key = target.host.add_region(0, kMtu, kAllAccess);
    for (uint32_t i = 0; i < 3; ++i) {
      const ibv_sge place{i * kBytes, kBytes, i == 1 ? copying_key : target.host.key};
      link.b.post_receive({place});
      link.a.post({opcode,
                   {reads ? place : link.first.sge(place.addr, kBytes)},
                   place.addr,
                   reads ? link.second.key : place.lkey});
    }
    if (reads) link.second.receive(link.first.transmit());
    EXPECT_THAT(link.send(source.host), ElementsAre(true, true, true));
    link.hand_to(target);
    target.memory().before_next_copy = [&] { reuse_memory_of(source); };
    target.host.engine.settle();
    EXPECT_FALSE(target.memory().before_next_copy);
    EXPECT_TRUE(same_bytes(target.memory().read(0, 3 * kBytes), messages)) << opcode;
  }
}

TEST(Lending, AHoldKeepsThePayloadOfAFrameThatItKeeps) {
  LendingLink link;
  const Data message = link.a.memory().read(0, 2 * kMtu + 1);
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, message.size())}});
  link.b.qp->memory_hold().begin(link.second.engine);
  EXPECT_THAT(link.send(link.first), ElementsAre(true, true, true));
  link.deliver_to(link.b);
  reuse_memory_of(link.a);
  link.b.qp->memory_hold().end(link.second.engine);
  link.second.engine.deliver_kept_frames();
  EXPECT_TRUE(same_bytes(link.b.memory().read(0, message.size()), message));
}

}  // namespace
}  // namespace urnic::test
