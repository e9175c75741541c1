// Packets from elsewhere: unreliable senders, a scripted peer, and captures of Linux's rxe.

#include <arpa/inet.h>

#include "harness.h"
#include "support/pcap.h"
#include "wire/checksum.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

TEST(Uc, ALostPacketCostsItsMessageAndTheNextOneGetsTheReceive) {
  for (const uint32_t lost : {1000, 1001, 1002}) {
    Connection link({.type = IBV_QPT_UC});
    link.drops = [&](const Frame& frame) { return frame.psn() == lost; };
    link.b.post_receive(0, 4096);
    link.b.post_receive(4096, 4096);
    link.a.post_send(3000);
    link.a.post({.list = {link.first.sge(8192, 2000)}});
    link.run();
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess, kSuccess));
    const Completions received = link.b.receive_cq.poll();
    ASSERT_EQ(received.size(), 1);
    EXPECT_EQ(received[0].wr_id, 0);
    EXPECT_EQ(received[0].byte_length, 2000);
    EXPECT_TRUE(same_bytes(link.b.memory().read(0, 2000), link.a.memory().read(8192, 2000)));
    EXPECT_THAT(link.second.sent, IsEmpty());
  }
}

TEST(Uc, AMessageWithNoReceiveOrABadKeyIsDroppedAndTheNextArrives) {
  Connection link({.type = IBV_QPT_UC});
  const ibv_sge data = link.first.sge(0, 3000);
  Memory expected = link.b.memory();
  expected.write(8192, link.a.memory().read(0, 3000));
  link.a.post_send(3000);
  link.a.post({.opcode = IBV_WR_RDMA_WRITE, .list = {data}, .rkey = 0});
  link.a.post({IBV_WR_RDMA_WRITE, {data}, 8192});
  link.run();
  EXPECT_TRUE(same_bytes(link.b.memory().bytes, expected.bytes));
  EXPECT_EQ(link.b.state(), IBV_QPS_RTS);
  EXPECT_THAT(link.second.sent, IsEmpty());
}

TEST(Ud, HeaderAndPayloadSpanTinyScatterEntriesForBothFamilies) {
  constexpr uint32_t kPayload = 20;
  for (const uint8_t is_ipv6 : {0, 1}) {
    for (const uint32_t piece : {2, 3, 5, 60}) {
      Connection link({.type = IBV_QPT_UD, .gid_index = is_ipv6});
      std::vector<ibv_sge> list;
      for (uint32_t i = 0; i < (40 + kPayload) / piece; ++i) {
        list.push_back(link.second.sge(1 + i * (piece + 1), piece));
      }
      link.b.post_receive(list);
      Memory expected = link.b.memory();
      link.a.post({.opcode = IBV_WR_SEND_WITH_IMM,
                   .list = {link.first.sge(0, kPayload)},
                   .operand = 0x01020304});
      link.run();

      const abi::Completion completion = link.b.receive_cq.poll().at(0);
      EXPECT_EQ(completion.byte_length, 40 + kPayload);
      EXPECT_EQ(completion.flags, IBV_WC_GRH | IBV_WC_WITH_IMM);
      EXPECT_EQ(completion.operand, 0x01020304);
      EXPECT_EQ(completion.source_qp, link.a.number());
      EXPECT_EQ(completion.service_level & 7, is_ipv6 != 0 ? 1 : 2);

      Data message(is_ipv6 != 0 ? 0 : 20);
      std::ranges::copy(link.first.sent.at(0).packet().datagram.first(40 - message.size()),
                        std::back_inserter(message));
      std::ranges::copy(link.a.memory().read(0, kPayload), std::back_inserter(message));
      for (size_t i = 0; i < list.size(); ++i) {
        expected.write(list[i].addr, std::span(message).subspan(i * piece, piece));
      }
      EXPECT_TRUE(same_bytes(link.b.memory().bytes, expected.bytes));
    }
  }
}

TEST(Ud, AnIpv4HeaderKeepsItsChecksumAndEndsWithTheDestination) {
  Connection link({.type = IBV_QPT_UD});
  link.b.post_receive(64, 1024);
  link.a.post_send(512);
  link.run();
  EXPECT_EQ(wire::Checksum().add(link.b.memory().read(64 + 20, 20)).finish(), 0);
  EXPECT_THAT(link.b.memory().read(64 + 36, 4), ElementsAre(192, 0, 2, 2));
}

TEST(Ud, ADroppedDatagramSucceedsAndLeavesTheReceivePosted) {
  Connection link({.type = IBV_QPT_UD});
  link.a.post_send(8);
  link.run();
  link.b.post_receive(0, 48);
  link.a.post({.qkey = kQkey + 1});
  link.a.post({.tamper = [](abi::SendHeader& entry) { ++entry.datagram.qp_number; }});
  link.a.post_send(9);
  link.run();
  EXPECT_EQ(link.a.send_cq.statuses(), Statuses(4, kSuccess));
  EXPECT_THAT(link.b.receive_cq.poll(), IsEmpty());
  for (const Counter reason : {Counter::kOutOfBuffer, Counter::kDropBadQkey,
                               Counter::kDropUnknownQp, Counter::kDropReceiveTooSmall}) {
    EXPECT_EQ(link.second.count(reason), 1);
  }

  // With its top bit set, a Q_Key stands for the sender's own.
  link.a.post({.qkey = 0x80000000});
  link.run();
  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(kSuccess));
}

TEST(Ud, OnlySendsOfUpToOneMtuLeave) {
  const std::vector<std::tuple<ibv_wr_opcode, uint32_t, ibv_wc_status>> cases = {
      {IBV_WR_SEND, kMtu, kSuccess},
      {IBV_WR_SEND, kMtu + 1, IBV_WC_LOC_LEN_ERR},
      {IBV_WR_RDMA_READ, 8, IBV_WC_LOC_QP_OP_ERR},
      {IBV_WR_RDMA_WRITE, 8, IBV_WC_LOC_QP_OP_ERR},
      {IBV_WR_ATOMIC_FETCH_AND_ADD, 8, IBV_WC_LOC_QP_OP_ERR},
  };
  for (const auto& [opcode, length, status] : cases) {
    Connection link({.type = IBV_QPT_UD});
    link.a.post({opcode, {link.first.sge(0, length)}});
    EXPECT_EQ(link.first.transmit().size(), status == kSuccess ? 1 : 0);
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(status));
  }
}

using Change = std::function<void(const wire::RocePacket&)>;

/// Whether a SEND that asks for an ACK is still received after the change.
bool is_received(ibv_qp_type type, const Change& change) {
  Connection link({.type = type});
  link.b.post_receive(0, 64);
  Frame frame = link.a.craft({Code::kSendOnly});
  frame.patch(change);
  const Frames answers = link.second.answer({frame});
  const bool received = link.b.receive_cq.statuses() == Statuses{kSuccess};
  EXPECT_EQ(answers.size(), received && type == IBV_QPT_RC ? 1 : 0);
  return received;
}

TEST(ScriptedPeer, FieldsThatDevicesFillDifferentlyAreAllAccepted) {
  const std::vector<Change> changes = {
      [](const auto& packet) { writable(*packet.bth).flags = 0; },
      [](const auto& packet) { writable(*packet.bth).flags = wire::Bth::kMigrated; },
      [](const auto& packet) { writable(packet.ipv4()).id.set(0x718c); },
      [](const auto& packet) { writable(packet.datagram[20]) = writable(packet.datagram[21]) = 0; },
      [](const auto& packet) { writable(*packet.bth).pkey.set(0x7fff); },
  };
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
    for (const Change& change : changes) EXPECT_TRUE(is_received(type, change));
  }
}

TEST(ScriptedPeer, PacketsOfAnotherPartitionTransportOrHostAreDroppedInSilence) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
    for (const uint16_t pkey : {0, 0x8000, 0x8001}) {
      EXPECT_FALSE(is_received(type, [&](const auto& p) { writable(*p.bth).pkey.set(pkey); }));
    }
    EXPECT_FALSE(is_received(type, [&](const auto& packet) {
      writable(*packet.bth).opcode = type == IBV_QPT_RC ? 0x24 : 0x04;
    }));
    EXPECT_EQ(is_received(type, [](const auto& p) { writable(p.ipv4()).source[3] = 9; }),
              type == IBV_QPT_UD);
  }
}

TEST(ScriptedPeer, AnAckCountsWhateverItsCreditCode) {
  for (const uint8_t credits : {0, 5, 31}) {
    Connection link;
    link.a.post_send(8);
    link.first.transmit();
    link.first.receive({link.b.craft({.code = Code::kAck, .syndrome = credits})});
    EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(kSuccess));
  }
}

TEST(ScriptedPeer, AFlushForVisibilityGetsAnEmptyReadResponseEachTimeItIsSent) {
  for (const uint64_t feth : {0x01, 0x11}) {
    Connection link;
    const Frame flush = link.a.craft({.code = Code::kFlush, .length = 4096, .operand = feth});
    for (int attempt = 0; attempt < 2; ++attempt) {
      const Frames answers = link.second.answer({flush});
      ASSERT_EQ(answers.size(), 1);
      EXPECT_EQ(answers[0].code(), Code::kReadResponseOnly);
      EXPECT_EQ(answers[0].psn(), 1000);
      EXPECT_TRUE(answers[0].packet().payload.empty());
      EXPECT_EQ(link.b.qp->query().rq_psn, 1001);
    }
  }
}

TEST(ScriptedPeer, AFlushNeedsItsOwnRightOrTheRightToWrite) {
  constexpr uint32_t kFlush = transport::kAccessFlushGlobal;
  constexpr uint32_t kRead = IBV_ACCESS_REMOTE_READ;
  const auto naks_with = [](uint32_t qp_access, uint32_t region_access) {
    Connection link({.access = qp_access});
    link.second.key = link.second.add_region(0, 4096, region_access);
    const Frames answers =
        link.second.answer({link.a.craft({.code = Code::kFlush, .length = 8, .operand = 1})});
    EXPECT_EQ(answers.size(), 1);
    return naks_in(answers);
  };
  EXPECT_EQ(naks_with(kFlush, kFlush), std::vector<int>{});
  EXPECT_EQ(naks_with(kRead, kFlush), std::vector{0x61});
  EXPECT_EQ(naks_with(kFlush, kRead), std::vector{0x62});
}

TEST(ScriptedPeer, AFlushForPersistenceOrOutOfRangeIsRefused) {
  for (const auto& [feth, address] : {std::pair<uint64_t, uint64_t>(2, 0), {1, 2 * kUnmapped}}) {
    Connection link;
    const Frame flush =
        link.a.craft({.code = Code::kFlush, .address = address, .length = 8, .operand = feth});
    EXPECT_EQ(acks_in(link.second.answer({flush})), (Acks{{1000, 0x62}}));
  }
}

/// What devices must agree on: the opcode, PSN and SE bit, the extension headers and the payload.
using Essence = std::tuple<int, uint32_t, bool, Data>;

std::vector<Essence> essence_of(const Frames& frames) {
  std::vector<Essence> result;
  for (const Frame& frame : frames) {
    const wire::RocePacket packet = frame.packet();
    const auto* start = reinterpret_cast<const uint8_t*>(packet.bth + 1);
    result.emplace_back(packet.bth->opcode, frame.psn(), packet.bth->solicited(),
                        Data(start, packet.payload.data() + packet.payload.size()));
  }
  return result;
}

/// A capture of two rxe hosts, and a connection that is set up as theirs was.
struct Replay {
  static constexpr uint32_t kBufferBytes = 16384;
  static constexpr uint64_t kBuffer = 4096;

  explicit Replay(const std::string& name, Options options = {})
      : frames(load(name)), link(like_rxe(options, frames.at(0).psn())) {
    for (const Frame& frame : frames) {
      (frame.packet().info->is_response() ? responses : requests).push_back(frame);
    }
    for (uint32_t i = 0; i < kBufferBytes; ++i) {
      link.a.memory().bytes[kBuffer + i] = i;
      link.b.memory().bytes[kBuffer + i] = ~i;
    }
    const auto target = std::ranges::find_if(
        requests, [](const Frame& request) { return target_of(request).has_value(); });
    if (target == requests.end()) return;
    rxe = *target_of(*target);
    key = link.second.add_key({link.second.pd, kBuffer, kBufferBytes, rxe.address, kAllAccess});
  }

  static Frames load(const std::string& name) {
    Frames result;
    for (Data& bytes : read_capture(name)) result.push_back({std::move(bytes)});
    return result;
  }

  static Options like_rxe(Options options, uint32_t psn) {
    options.psn = psn;
    options.timeout = 16;
    options.min_rnr_timer = 24;
    return options;
  }

  static std::optional<abi::RdmaSegment> target_of(const Frame& frame) {
    const wire::RocePacket p = frame.packet();
    if (p.info->reth != 0) return {{p.reth().address.get(), p.reth().rkey.get()}};
    if (p.info->atomic_eth != 0) return {{p.atomic_eth().address.get(), p.atomic_eth().rkey.get()}};
    return std::nullopt;
  }

  /// Hands one of rxe's frames to our end. A key that was wrong there is as wrong here.
  void deliver(Frame frame, Endpoint& to) const {
    frame.patch([&](const wire::RocePacket& packet) {
      const auto translate = [&](const wire::Be32& rkey) {
        writable(rkey).set(rkey.get() ^ rxe.rkey ^ key);
      };
      writable(*packet.bth).destination_qp.set(to.number());
      if (packet.info->reth != 0) translate(packet.reth().rkey);
      if (packet.info->atomic_eth != 0) translate(packet.atomic_eth().rkey);
    });
    to.host.answer({frame});
  }

  std::vector<Essence> answers() {
    for (const Frame& request : requests) deliver(request, link.b);
    return essence_of(link.second.sent);
  }

  /// Posts the requests one after another, and plays rxe's responses at their places in the
  /// capture. Our requester must send just what rxe's did.
  Statuses ask(const std::vector<Work>& works) {
    Statuses statuses;
    size_t posted = 0;
    size_t awaited = 0;
    for (const Frame& frame : frames) {
      if (frame.packet().info->is_response()) {
        deliver(frame, link.a);
        std::ranges::copy(link.a.send_cq.statuses(), std::back_inserter(statuses));
      } else if (++awaited > link.first.sent.size()) {
        if (statuses.size() == posted) {
          link.a.post(works.at(posted++));
        } else {
          await_resend();
        }
        link.first.transmit();
      }
    }
    EXPECT_EQ(essence_of(link.first.sent), essence_of(requests));
    return statuses;
  }

  void await_resend() {
    const transport::Engine& engine = link.first.engine;
    while (!engine.has_work() && engine.next_deadline() != transport::kNever) {
      link.first.advance_to(engine.next_deadline());
    }
  }

  [[nodiscard]] Work work(ibv_wr_opcode opcode, uint32_t length, unsigned flags = 0) const {
    return {.opcode = opcode,
            .list = {link.first.sge(kBuffer, length)},
            .remote = rxe.address,
            .rkey = rxe.rkey,
            .flags = flags | IBV_SEND_SIGNALED,
            .operand = htonl(0x11223344),
            .swap_or_add = 1};
  }

  Frames frames;
  Frames requests;
  Frames responses;
  Connection link;
  abi::RdmaSegment rxe{};
  uint32_t key = 0;
};

TEST(RxeRequests, DrawTheAnswersThatRxeGave) {
  for (const char* name : {"immediate", "edge-cases", "nak-remote-access"}) {
    Replay replay(name);
    for (int i = 0; i < 4; ++i) replay.link.b.post_receive(Replay::kBuffer, 4096);
    EXPECT_EQ(replay.answers(), essence_of(replay.responses)) << name;
  }
  Replay no_reads("nak-invalid-request", {.access = IBV_ACCESS_REMOTE_WRITE});
  EXPECT_EQ(no_reads.answers(), essence_of(no_reads.responses));
  Replay no_receive("nak-rnr-exceeded");
  EXPECT_EQ(no_receive.answers(), essence_of(no_receive.responses));
}

TEST(RxeRequests, ImmediatesReachTheirCompletions) {
  Replay replay("immediate");
  for (int i = 0; i < 4; ++i) replay.link.b.post_receive(Replay::kBuffer, 4096);
  replay.answers();
  std::vector<uint32_t> lengths;
  for (const abi::Completion& completion : replay.link.b.receive_cq.poll()) {
    EXPECT_EQ(completion.operand, htonl(0x11223344));
    lengths.push_back(completion.byte_length);
  }
  EXPECT_THAT(lengths, ElementsAre(64, 2500, 64, 2500));
}

TEST(RxeRequests, AtomicsReturnAndChangeTheSameWords) {
  for (const auto& [name, added] : {std::pair("atomic-fetch-add", 1), {"atomic-cmp-swap", 0}}) {
    Replay replay(name);
    Memory& memory = replay.link.b.memory();
    Memory expected = memory;
    for (size_t i = 0; i < replay.responses.size(); ++i) {
      const uint64_t original = replay.responses[i].packet().atomic_ack_eth().original.get();
      memory.write(Replay::kBuffer + 64 * i, abi::bytes_of(original));
      expected.write(Replay::kBuffer + 64 * i, abi::bytes_of(original + added));
    }
    EXPECT_EQ(replay.answers(), essence_of(replay.responses));
    EXPECT_TRUE(same_bytes(memory.bytes, expected.bytes));
  }
}

TEST(RxeRequests, ASendIsRefusedUntilThereIsAReceive) {
  Replay replay("nak-rnr");
  for (const Frame& request : replay.requests) {
    if (&request == &replay.requests.back()) replay.link.b.post_receive(0, 4096);
    replay.deliver(request, replay.link.b);
  }
  EXPECT_EQ(essence_of(replay.link.second.sent), essence_of(replay.responses));
}

TEST(RxeRequests, ASendThatIsTooLongIsInvalidAsOnHardware) {
  Replay replay("nak-send-too-long");
  replay.link.b.post_receive(0, 32);
  replay.answers();
  EXPECT_EQ(acks_in(replay.link.second.sent), (Acks{{1000, 0x61}}));
}

TEST(RxeRequests, ALostRequestDrawsOneSequenceNak) {
  Replay replay("loss-sequence-nak");
  replay.requests.erase(replay.requests.begin() + 2);
  EXPECT_EQ(replay.answers(), essence_of(replay.responses));
  EXPECT_TRUE(same_bytes(replay.link.b.memory().read(Replay::kBuffer, 6144),
                         replay.link.a.memory().read(Replay::kBuffer, 6144)));
}

TEST(RxeRequests, DuplicatesGetTheAnswerThatWasLost) {
  for (const char* name : {"loss-ack", "loss-atomic-ack"}) {
    Replay replay(name);
    std::vector<Essence> expected = essence_of(replay.responses);
    expected.insert(expected.begin(), Essence(expected.front()));
    EXPECT_EQ(replay.answers(), expected) << name;
  }
}

TEST(RxeRequests, AResumedReadIsAnsweredFromWhereItResumes) {
  Replay replay("loss-read-response");
  replay.answers();
  std::vector<uint32_t> psns;
  for (const Frame& frame : replay.link.second.sent) {
    psns.push_back(frame.psn());
    EXPECT_TRUE(std::ranges::equal(frame.packet().payload, replay.responses[0].packet().payload));
  }
  EXPECT_THAT(psns, ElementsAre(1000, 1001, 1002, 1003, 1004, 1005, 1002, 1003, 1004, 1005));
}

TEST(RxeResponses, CompleteImmediatesAndEdgeCases) {
  Replay imm("immediate");
  EXPECT_EQ(imm.ask({imm.work(IBV_WR_SEND_WITH_IMM, 64), imm.work(IBV_WR_SEND_WITH_IMM, 2500),
                     imm.work(IBV_WR_RDMA_WRITE_WITH_IMM, 64),
                     imm.work(IBV_WR_RDMA_WRITE_WITH_IMM, 2500)}),
            Statuses(4, kSuccess));
  Replay edges("edge-cases");
  EXPECT_EQ(edges.ask({edges.work(IBV_WR_RDMA_WRITE, 3073), edges.work(IBV_WR_SEND, 0),
                       edges.work(IBV_WR_SEND, 1, IBV_SEND_SOLICITED),
                       edges.work(IBV_WR_RDMA_WRITE, 0), edges.work(IBV_WR_RDMA_WRITE, 2),
                       edges.work(IBV_WR_RDMA_READ, 3), edges.work(IBV_WR_RDMA_READ, 0)}),
            Statuses(7, kSuccess));
}

TEST(RxeResponses, LossesAndNaksDrawTheSameResendsAndTheRightStatus) {
  const std::vector<std::tuple<const char*, ibv_wr_opcode, uint32_t, ibv_wc_status>> cases = {
      {"loss-ack", IBV_WR_RDMA_WRITE, 6144, kSuccess},
      {"loss-sequence-nak", IBV_WR_RDMA_WRITE, 6144, kSuccess},
      {"loss-read-response", IBV_WR_RDMA_READ, 6144, kSuccess},
      {"nak-rnr", IBV_WR_SEND, 64, kSuccess},
      {"nak-rnr-exceeded", IBV_WR_SEND, 64, IBV_WC_RNR_RETRY_EXC_ERR},
      {"nak-invalid-request", IBV_WR_RDMA_READ, 64, IBV_WC_REM_INV_REQ_ERR},
      {"nak-send-too-long", IBV_WR_SEND, 64, IBV_WC_REM_OP_ERR},
  };
  for (const auto& [name, opcode, length, status] : cases) {
    SCOPED_TRACE(name);
    Replay replay(name, {.rnr_retry = static_cast<uint8_t>(status == kSuccess ? 7 : 2)});
    EXPECT_THAT(replay.ask({replay.work(opcode, length)}), ElementsAre(status));
    if (opcode != IBV_WR_RDMA_READ || status != kSuccess) continue;
    EXPECT_TRUE(same_bytes(replay.link.a.memory().read(Replay::kBuffer, length),
                           replay.link.b.memory().read(Replay::kBuffer, length)));
  }
}

TEST(RxeResponses, AnAccessNakEndsOnlyTheWriteWithTheWrongKey) {
  Replay replay("nak-remote-access");
  Work wrong = replay.work(IBV_WR_RDMA_WRITE, 64);
  *wrong.rkey ^= 0x55;
  EXPECT_THAT(replay.ask({replay.work(IBV_WR_RDMA_WRITE, 64), wrong}),
              ElementsAre(kSuccess, IBV_WC_REM_ACCESS_ERR));
}

TEST(RxeResponses, AnAtomicIsResentAndItsResultIsInHostOrder) {
  Replay replay("loss-atomic-ack");
  const Work add = replay.work(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
  EXPECT_THAT(replay.ask({add, add}), ElementsAre(kSuccess, kSuccess));
  EXPECT_EQ(replay.link.a.memory().word(Replay::kBuffer), 0xf8f9fafbfcfdfeff + 1);
}

}  // namespace
}  // namespace urnic::test
