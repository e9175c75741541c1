// A run of packets has the effects that the same packets have one at a time. Each test puts the
// same traffic through two connections, whose keys and memory start out equal.

#include "transport/harness.h"

namespace urnic::test {
namespace {

using transport::TxBatch;

using CompletionFields = std::vector<std::array<uint64_t, 7>>;

CompletionFields polled_fields(Cq& cq) {
  CompletionFields fields;
  for (const abi::Completion& done : cq.poll()) {
    fields.push_back({done.wr_id, done.status, done.opcode, done.byte_length, done.operand,
                      done.flags, done.vendor_error});
  }
  return fields;
}

/// Posts like requests, among which a few differ from their neighbours in one way.
class LikeRequests {
 public:
  LikeRequests(Connection& link, uint32_t seed) : link_(link), random_(seed) {}

  void post(uint32_t count) {
    constexpr std::array kOpcodes{IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE,
                                  IBV_WR_RDMA_WRITE_WITH_IMM};
    constexpr std::array<uint32_t, 9> kLengths{0,   1,    6,        64,           511,
                                               512, kMtu, 3 * kMtu, 40 * kMtu + 1};
    const ibv_wr_opcode opcode = kOpcodes[pick(kOpcodes.size())];
    const uint32_t length = kLengths[pick(kLengths.size())];
    const unsigned flags = length <= 512 && pick(3) == 0 ? IBV_SEND_INLINE : 0;
    if (length > kMtu) count /= 8;
    const uint32_t failing = pick(2 * count);
    for (uint32_t i = 0; i < count; ++i) {
      Work work{.opcode = opcode,
                .list = {link_.first.sge(pick(kStarts), length)},
                .remote = pick(kStarts),
                .flags = flags | (pick(2) == 0 ? IBV_SEND_SIGNALED : 0),
                .operand = pick(UINT32_MAX)};
      if (i == failing) {
        spoil(work);
      } else if (pick(6) == 0) {
        vary(work);
      }
      link_.b.post_receive(pick(kStarts), length + 1);
      link_.a.post(work);
    }
  }

 private:
  /// Messages start below this address. The READs have the memory from twice that.
  static constexpr uint32_t kStarts = 1U << 16;

  uint32_t pick(size_t choices) { return random_() % choices; }

  void vary(Work& work) {
    ibv_sge& sge = work.list.front();
    switch (pick(7)) {
      case 0: sge.length = sge.length != 0 ? sge.length - 1 : 1; break;
      case 1: sge.lkey = link_.first.add_region(sge.addr, sge.length + 1, 0); break;
      case 2: work.flags |= IBV_SEND_SOLICITED; break;
      case 3: work.opcode = work.opcode == IBV_WR_SEND ? IBV_WR_RDMA_WRITE : IBV_WR_SEND; break;
      case 4: work.rkey = link_.second.add_region(work.remote, sge.length + 1, kAllAccess); break;
      case 5:
        link_.a.post({IBV_WR_RDMA_READ, {link_.first.sge(2 * kStarts, 8)}, 2 * kStarts});
        work.flags |= IBV_SEND_FENCE;
        break;
      default:
        const uint32_t half = sge.length / 2;
        sge.length -= half;
        work.list.push_back(link_.first.sge(pick(kStarts), half));
    }
  }

  void spoil(Work& work) {
    ibv_sge& sge = work.list.front();
    const bool is_inline = (work.flags & IBV_SEND_INLINE) != 0;
    switch (is_inline ? pick(2) : pick(7)) {
      case 0: work.tamper = [](abi::SendHeader& header) { header.control.opcode = 0xee; }; break;
      case 1: work.tamper = [](abi::SendHeader& header) { header.control.sge_count = 99; }; break;
      case 2: sge.lkey ^= 1; break;
      case 3: sge.lkey = link_.first.add_region(sge.addr, sge.length / 2 + 1, 0); break;
      case 4: sge.addr = 2 * kUnmapped - sge.length / 2; break;
      case 5: sge.addr = link_.a.memory().bytes.size() - sge.length / 2; break;
      default:
        // The entry's buffer is shorter than its message.
        work.tamper = [length = sge.length](abi::SendHeader& header) {
          header.control.length = length;
        };
        sge.length /= 2;
    }
  }

  Connection& link_;
  std::mt19937 random_;
};

/// Has `a` send bursts of at most `limit` frames until it is done. Returns its packets by PSN.
std::map<uint32_t, Data> send_in_bursts(Connection& link, size_t limit) {
  std::map<uint32_t, Data> packets;
  while (link.first.engine.has_work()) {
    const Frames burst = link.first.transmit_burst(limit);
    for (Frame frame : burst) {
      EXPECT_TRUE(frame.packet().bth->ack_requested() || !frame.packet().info->last);
      // Within a message, it is the end of a turn that asks for an ACK.
      frame.patch([](const wire::RocePacket& packet) { writable(*packet.bth).ack_flags = 0; });
      packets[frame.psn()] = frame.bytes;
    }
    link.first.receive(link.second.answer(burst));
  }
  return packets;
}

TEST(SendRuns, MakeThePacketsAndCompletionsOfSingleRequests) {
  uint32_t failures = 0;
  constexpr uint32_t kSeeds = 200;
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const Options options{.type = seed % 5 == 0 ? IBV_QPT_XRC_SEND : IBV_QPT_RC,
                          .psn = seed % 3 == 0 ? 0xfffff0 : kFirstPsn,
                          .gid_index = static_cast<uint8_t>(seed / 2 % 2)};
    Connection runs(options);
    Connection singles(options);
    for (Connection* link : {&runs, &singles}) {
      if (seed % 2 == 0) link->first.share_memory();
      LikeRequests(*link, seed).post(48);
    }
    ASSERT_TRUE(send_in_bursts(runs, TxBatch::kMaxFrames) == send_in_bursts(singles, 1));
    ASSERT_EQ(polled_fields(runs.a.send_cq), polled_fields(singles.a.send_cq));
    ASSERT_EQ(polled_fields(runs.b.receive_cq), polled_fields(singles.b.receive_cq));
    ASSERT_TRUE(same_bytes(runs.b.memory().bytes, singles.b.memory().bytes));
    ASSERT_EQ(runs.a.state(), singles.a.state());
    ASSERT_EQ(runs.a.qp->activity().last_fault, singles.a.qp->activity().last_fault);
    ASSERT_EQ(runs.second.count(Counter::kOutOfSequence), 0);
    if (runs.a.state() == IBV_QPS_ERR) ++failures;
  }
  EXPECT_GT(failures, kSeeds / 4);
  EXPECT_LT(failures, kSeeds * 3 / 4);
}

TEST(SendRuns, AskForAnAckOnlyAtTheEndOfATurnOrAMessage) {
  Connection link;
  link.a.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 25 * kMtu)}});
  std::vector<uint32_t> asking;
  while (link.first.engine.has_work()) {
    for (const Frame& frame : link.first.transmit_burst(10)) {
      if (frame.packet().bth->ack_requested()) asking.push_back(frame.psn() - kFirstPsn);
    }
  }
  EXPECT_THAT(asking, testing::ElementsAre(9, 19, 24));
}

/// What befalls one packet of a run of WRITEs.
enum class RunMishap {
  kNone,
  kLost,
  kRepeated,
  kBadIcrc,
  kMarked,
  kHeld,
  kFailedCopy,
  // These are in the RETH, which only whole messages have.
  kOtherKey,
  kBadKey,
  kOutOfRange,
  kBadLength,
};

/// Twenty packets of WRITEs that are on their way to `b`.
struct ArrivingWrites : Connection {
  static constexpr uint32_t kPackets = 20;

  ArrivingWrites(const Options& options, uint32_t message_bytes, RunMishap mishap, uint32_t victim)
      : Connection(options), is_held(mishap == RunMishap::kHeld) {
    const uint32_t packet_bytes = std::min(message_bytes, kMtu);
    // The victim is the first packet that lies beyond the memory, if its copy is to fail.
    start = mishap == RunMishap::kFailedCopy ? options.memory_bytes - victim * packet_bytes : 100;
    for (uint32_t offset = 0; offset < kPackets * packet_bytes; offset += message_bytes) {
      a.post({IBV_WR_RDMA_WRITE, {first.sge(offset, message_bytes)}, start + offset});
    }
    frames = first.transmit();
    const auto patch_reth = [&](const std::function<void(wire::Reth&)>& change) {
      frames[victim].patch(
          [&](const wire::RocePacket& packet) { change(writable(packet.reth())); });
    };
    const uint32_t other_key = second.add_region(0, options.memory_bytes, kAllAccess);
    switch (mishap) {
      case RunMishap::kLost: frames.erase(frames.begin() + victim); break;
      case RunMishap::kRepeated: frames.insert(frames.begin() + victim, frames[victim - 1]); break;
      case RunMishap::kBadIcrc: frames[victim].bytes.back() ^= 1; break;
      case RunMishap::kMarked:
        for (Frame& frame : std::span(frames).subspan(victim)) frame.mark_congestion();
        break;
      case RunMishap::kOtherKey: patch_reth([&](auto& reth) { reth.rkey.set(other_key); }); break;
      case RunMishap::kBadKey:
        patch_reth([&](auto& reth) { reth.rkey.set(second.key ^ 1); });
        break;
      case RunMishap::kOutOfRange:
        patch_reth([](auto& reth) { reth.address.set(2 * kUnmapped - 1); });
        break;
      case RunMishap::kBadLength:
        patch_reth([&](auto& reth) { reth.length.set(message_bytes + 1); });
        break;
      default: break;
    }
  }

  /// Returns the bytes of the answers.
  std::vector<Data> arrive() {
    if (is_held) b.qp->memory_hold().begin(second.engine);
    second.receive(frames);
    if (is_held) b.qp->memory_hold().end(second.engine);
    std::vector<Data> answers;
    for (const Frame& frame : second.transmit()) answers.push_back(frame.bytes);
    return answers;
  }

  bool is_held;
  uint64_t start;
  Frames frames;
};

void expect_run_to_arrive_like_singles(const Options& options, uint32_t message_bytes,
                                       RunMishap mishap, uint32_t victim, bool is_shared) {
  ArrivingWrites runs(options, message_bytes, mishap, victim);
  ArrivingWrites singles(options, message_bytes, mishap, victim);
  singles.second.longest_run = 1;
  if (is_shared) {
    runs.second.share_memory();
    singles.second.share_memory();
  }
  EXPECT_EQ(runs.arrive(), singles.arrive());
  EXPECT_TRUE(same_bytes(runs.b.memory().bytes, singles.b.memory().bytes));
  EXPECT_EQ(runs.second.engine.counters().values, singles.second.engine.counters().values);
  EXPECT_EQ(runs.b.qp->activity().received.bytes, singles.b.qp->activity().received.bytes);
  EXPECT_EQ(runs.b.qp->activity().last_fault, singles.b.qp->activity().last_fault);
  EXPECT_EQ(runs.b.qp->query().rq_psn, singles.b.qp->query().rq_psn);
  EXPECT_EQ(runs.b.state(), singles.b.state());
  EXPECT_EQ(runs.b.events->types, singles.b.events->types);
  EXPECT_EQ(runs.second.incidents, singles.second.incidents);

  const uint32_t sound_bytes = victim * std::min(message_bytes, kMtu);
  EXPECT_TRUE(same_bytes(runs.b.memory().read(runs.start, sound_bytes),
                         runs.a.memory().read(0, sound_bytes)));
  if (options.type == IBV_QPT_UC) return;
  EXPECT_EQ(runs.b.state() == IBV_QPS_ERR,
            mishap == RunMishap::kFailedCopy || mishap >= RunMishap::kBadKey);
}

TEST(ReceivedRuns, HaveTheEffectsOfSinglePacketsWhateverBefallsOne) {
  std::mt19937 random(1);
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC}) {
    for (const uint32_t message_bytes : {2U, 64U, kMtu, ArrivingWrites::kPackets * kMtu}) {
      const RunMishap last = message_bytes > kMtu ? RunMishap::kFailedCopy : RunMishap::kBadLength;
      for (int mishap = 0; mishap <= static_cast<int>(last); ++mishap) {
        for (const bool is_shared : {false, true}) {
          const uint32_t victim = 2 + random() % (ArrivingWrites::kPackets - 3);
          SCOPED_TRACE(testing::Message() << "type " << type << ", " << message_bytes
                                          << " bytes, mishap " << mishap << " at " << victim);
          const Options options{.type = type,
                                .psn = random() % 2 == 0 ? 0xfffff8 : kFirstPsn,
                                .gid_index = static_cast<uint8_t>(random() % 2),
                                .memory_bytes = 1U << 15};
          expect_run_to_arrive_like_singles(options, message_bytes, static_cast<RunMishap>(mishap),
                                            victim, is_shared);
        }
      }
    }
  }
}

/// A READ whose responses are built in bursts of at most `limit`, and taken in runs as long.
struct AnsweredRead : Connection {
  static constexpr uint32_t kPackets = 20;

  AnsweredRead(uint32_t seed, RunMishap mishap, uint32_t limit)
      : Connection({.psn = seed % 3 == 0 ? 0xfffff8 : kFirstPsn, .memory_bytes = 1U << 15}) {
    std::mt19937 random(seed);
    if (random() % 2 == 0) first.share_memory();
    if (random() % 2 == 0) second.share_memory();
    first.longest_run = limit;
    const uint32_t victim = 2 + random() % (kPackets - 3);
    const uint32_t length = kPackets * kMtu - random() % kMtu;
    const uint32_t cut = random() % 2 == 0 ? length : random() % length;
    const uint64_t start =
        mishap == RunMishap::kFailedCopy ? a.options.memory_bytes - victim * kMtu : 100;
    a.post(
        {IBV_WR_RDMA_READ, {first.sge(start, cut), first.sge(start + cut + 1, length - cut)}, 7});
    second.receive(first.transmit());
    Frames frames;
    while (second.engine.has_work()) {
      std::ranges::move(second.transmit_burst(limit), std::back_inserter(frames));
    }
    for (const Frame& frame : frames) packets.push_back(frame.bytes);

    if (mishap == RunMishap::kLost) frames.erase(frames.begin() + victim);
    if (mishap == RunMishap::kRepeated) frames.insert(frames.begin() + victim, frames[victim - 1]);
    if (mishap == RunMishap::kBadIcrc) frames[victim].bytes.back() ^= 1;
    if (mishap == RunMishap::kHeld) a.qp->memory_hold().begin(first.engine);
    first.receive(frames);
    if (mishap == RunMishap::kHeld) a.qp->memory_hold().end(first.engine);
    for (const Frame& frame : first.transmit()) packets.push_back(frame.bytes);
  }

  std::vector<Data> packets;  ///< the responses, and then any request for the rest
};

TEST(ReadResponseRuns, HaveTheBytesAndEffectsOfSinglePackets) {
  using enum RunMishap;
  for (const RunMishap mishap : {kNone, kLost, kRepeated, kBadIcrc, kHeld, kFailedCopy}) {
    for (uint32_t seed = 0; seed < 12; ++seed) {
      SCOPED_TRACE(testing::Message()
                   << "mishap " << static_cast<int>(mishap) << ", seed " << seed);
      AnsweredRead runs(seed, mishap, TxBatch::kMaxFrames);
      AnsweredRead singles(seed, mishap, 1);
      ASSERT_TRUE(runs.packets == singles.packets);
      ASSERT_TRUE(same_bytes(runs.a.memory().bytes, singles.a.memory().bytes));
      ASSERT_EQ(runs.first.engine.counters().values, singles.first.engine.counters().values);
      ASSERT_EQ(runs.second.engine.counters().values, singles.second.engine.counters().values);
      const CompletionFields completions = polled_fields(runs.a.send_cq);
      ASSERT_EQ(completions, polled_fields(singles.a.send_cq));
      ASSERT_EQ(completions.empty(), mishap == kLost || mishap == kBadIcrc);
      ASSERT_EQ(runs.a.state() == IBV_QPS_ERR, mishap == kFailedCopy);
    }
  }
}

/// A long SEND whose packets are taken in runs of at most `limit`.
struct ArrivedSend : Connection {
  static constexpr uint32_t kPackets = 20;

  ArrivedSend(ibv_qp_type type, uint32_t seed, RunMishap mishap, uint32_t limit)
      : Connection(
            {.type = type, .psn = seed % 3 == 0 ? 0xfffff8 : kFirstPsn, .memory_bytes = 1U << 15}) {
    std::mt19937 random(seed);
    if (random() % 2 == 0) second.share_memory();
    second.longest_run = limit;
    const uint32_t victim = 2 + random() % (kPackets - 3);
    const uint32_t length = kPackets * kMtu - random() % kMtu;
    const uint32_t room = mishap == RunMishap::kOutOfRange ? victim * kMtu : length;
    const uint32_t cut = random() % 2 == 0 ? room : random() % room;
    const uint64_t start =
        mishap == RunMishap::kFailedCopy ? b.options.memory_bytes - victim * kMtu : 100;
    b.post_receive({second.sge(start, cut), second.sge(start + cut + 1, room - cut)});
    a.post({IBV_WR_SEND, {first.sge(0, length)}});
    Frames frames = first.transmit();

    if (mishap == RunMishap::kLost) frames.erase(frames.begin() + victim);
    if (mishap == RunMishap::kRepeated) frames.insert(frames.begin() + victim, frames[victim - 1]);
    if (mishap == RunMishap::kBadIcrc) frames[victim].bytes.back() ^= 1;
    if (mishap == RunMishap::kHeld) b.qp->memory_hold().begin(second.engine);
    second.receive(frames);
    if (mishap == RunMishap::kHeld) b.qp->memory_hold().end(second.engine);
    for (const Frame& frame : second.transmit()) answers.push_back(frame.bytes);
  }

  std::vector<Data> answers;
};

TEST(ReceivedRuns, OfASendHaveTheBytesAndEffectsOfSinglePackets) {
  using enum RunMishap;
  for (const RunMishap mishap :
       {kNone, kLost, kRepeated, kBadIcrc, kHeld, kFailedCopy, kOutOfRange}) {
    for (uint32_t seed = 0; seed < 16; ++seed) {
      SCOPED_TRACE(testing::Message()
                   << "mishap " << static_cast<int>(mishap) << ", seed " << seed);
      const ibv_qp_type type = seed % 4 == 3 ? IBV_QPT_UC : IBV_QPT_RC;
      ArrivedSend runs(type, seed, mishap, TxBatch::kMaxFrames);
      ArrivedSend singles(type, seed, mishap, 1);
      ASSERT_TRUE(runs.answers == singles.answers);
      ASSERT_TRUE(same_bytes(runs.b.memory().bytes, singles.b.memory().bytes));
      ASSERT_EQ(runs.second.engine.counters().values, singles.second.engine.counters().values);
      ASSERT_EQ(runs.b.qp->query().rq_psn, singles.b.qp->query().rq_psn);
      ASSERT_EQ(runs.b.state(), singles.b.state());
      const CompletionFields completions = polled_fields(runs.b.receive_cq);
      ASSERT_EQ(completions, polled_fields(singles.b.receive_cq));
      if (type == IBV_QPT_UC) continue;
      ASSERT_EQ(completions.empty(), mishap == kLost || mishap == kBadIcrc);
      ASSERT_EQ(runs.b.state() == IBV_QPS_ERR, mishap == kFailedCopy || mishap == kOutOfRange);
    }
  }
}

TEST(ReceivedRuns, ASendThatWasNotCarriedOutLendsNoChecksToTheNext) {
  for (const uint32_t first_psn : {kFirstPsn, kFirstPsn + 2}) {
    Connection link;
    link.b.post_receive({link.second.sge(0, 8 * kMtu)});
    link.second.receive({link.a.craft({.code = Code::kSendFirst, .payload = Data(kMtu)})});
    const auto too_short = [&](uint32_t psn) {
      return link.a.craft({.code = Code::kSendMiddle, .psn = psn, .payload = Data(8)});
    };
    link.second.receive({too_short(first_psn), too_short(kFirstPsn + 1)});
    EXPECT_EQ(link.b.state(), IBV_QPS_ERR);
  }
}

TEST(ReceivedRuns, APacketThatWasNotCarriedOutLendsNoRightsToTheNext) {
  for (const uint32_t first_psn : {kFirstPsn - 1, kFirstPsn + 1}) {
    Connection link({.access = IBV_ACCESS_REMOTE_READ});
    const Data before = link.b.memory().bytes;
    const auto write = [&](uint32_t psn) {
      return link.a.craft({.code = Code::kWriteOnly, .psn = psn, .payload = Data(8), .length = 8});
    };
    link.second.receive({write(first_psn), write(kFirstPsn)});
    EXPECT_EQ(link.b.state(), IBV_QPS_ERR);
    EXPECT_TRUE(same_bytes(link.b.memory().bytes, before));
  }
}

// Small receives are stored later than they are taken.
TEST(SmallReceives, KeepTheirOrderWithEveryOtherAccess) {
  constexpr uint32_t kSpan = 64;
  constexpr uint64_t kResults = 4096;
  for (uint32_t seed = 0; seed < 50; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    Connection link({.memory_bytes = 1U << 14});
    link.second.share_memory();
    const uint32_t copying_key = link.second.add_region(0, kSpan, kAllAccess);
    Memory model = link.b.memory();
    Data results;
    // The first seeds post more small receives in a row than are stored together.
    for (uint32_t i = 0; i < 100; ++i) {
      const uint32_t kind = seed < 2 ? 0 : random() % 12;
      const uint32_t offset = random() % kSpan;
      const ibv_sge source = link.first.sge(random() % 1000, 1 + random() % (kSpan - offset));
      const uint32_t key = seed % 2 == 1 && kind % 4 == 1 ? copying_key : link.second.key;
      if (kind == 11) {
        const uint64_t word = model.word(offset & ~7U);
        link.a.post({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                     .list = {link.first.sge(kResults + results.size(), 8)},
                     .remote = offset & ~7U,
                     .swap_or_add = 1});
        std::ranges::copy(wire::bytes_of(word), std::back_inserter(results));
        const uint64_t sum = word + 1;
        model.write(offset & ~7U, wire::bytes_of(sum));
        continue;
      }
      if (kind < 8) link.b.post_receive({{offset, source.length, key}});
      link.a.post({kind < 8 ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, {source}, offset, key});
      model.write(offset, link.a.memory().read(source.addr, source.length));
    }
    link.a.post({IBV_WR_RDMA_READ, {link.first.sge(kResults + results.size(), kSpan)}});
    std::ranges::copy(model.read(0, kSpan), std::back_inserter(results));
    link.run_for(10ms);

    ASSERT_EQ(link.a.send_cq.statuses(), Statuses(101, kSuccess));
    ASSERT_TRUE(same_bytes(link.b.memory().bytes, model.bytes));
    ASSERT_TRUE(same_bytes(link.a.memory().read(kResults, results.size()), results));
  }
}

}  // namespace
}  // namespace urnic::test
