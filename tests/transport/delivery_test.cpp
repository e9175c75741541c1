// Work arrives exactly once, in order and with the right bytes, whatever the link does to it.

#include <zlib.h>

#include "harness.h"

namespace urnic::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Faults rough_link(uint32_t seed) {
  return {.seed = seed, .loss = 0.03, .duplication = 0.03, .reordering = 0.03};
}

/// Posts work on a connection, and carries out the same work at once on copies of both memories.
/// Every buffer is fresh and has guard bytes round it, except for one shared word and one shared
/// range, whose contents show the order in which operations ran.
class Model {
 public:
  Model(Connection& link, uint32_t seed)
      : link_(link), random_(seed), local_(link.a.memory()), remote_(link.b.memory()) {}

  /// A SEND, WRITE or READ of fresh buffers.
  void transfer(ibv_wr_opcode opcode, uint32_t length, unsigned flags = IBV_SEND_SIGNALED) {
    transfer({.opcode = opcode, .remote = allocate(length), .flags = flags}, length);
  }

  void add_random_work() {
    const unsigned flags =
        (pick(3) != 0 ? IBV_SEND_SIGNALED : 0) | (pick(8) == 0 ? IBV_SEND_FENCE : 0);
    const uint32_t length = pick(2) == 0 ? pick(200) : pick(5 * kMtu);
    const unsigned maybe_inline = length <= 512 && pick(2) == 0 ? IBV_SEND_INLINE : 0;
    switch (pick(11)) {
      case 0: return transfer(IBV_WR_SEND, length, flags | maybe_inline);
      case 1: return transfer(IBV_WR_SEND_WITH_IMM, length, flags | maybe_inline);
      case 2: return transfer(IBV_WR_RDMA_WRITE, length, flags | maybe_inline);
      case 3: return transfer(IBV_WR_RDMA_WRITE_WITH_IMM, length, flags | maybe_inline);
      case 4: return transfer(IBV_WR_RDMA_READ, length, flags);
      case 5: return atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, flags);
      case 6: return atomic(IBV_WR_ATOMIC_CMP_AND_SWP, flags);
      case 7:
        return transfer({.opcode = IBV_WR_ATOMIC_WRITE, .remote = kSharedWord, .flags = flags}, 8);
      case 8: return use_shared_range(length, flags);
      case 9: return bind_or_invalidate(flags);
      default: return write_through_window(length, flags);
    }
  }

  /// Posts some of the receives that are owed.
  void post_receives(size_t count) {
    for (; count != 0 && receives_posted_ < receive_lists_.size(); --count) {
      link_.b.post_receive(receive_lists_[receives_posted_++]);
    }
  }

  void finish_and_check() {
    transfer(IBV_WR_RDMA_WRITE, 0);
    post_receives(receive_lists_.size());
    link_.run();
    EXPECT_EQ(summaries(link_.a.send_cq.poll()), sends_);
    EXPECT_EQ(summaries(link_.b.receive_cq.poll()), receives_);
    EXPECT_TRUE(same_bytes(link_.a.memory().bytes, local_.bytes));
    EXPECT_TRUE(same_bytes(link_.b.memory().bytes, remote_.bytes));
    EXPECT_THAT(link_.b.events->types, IsEmpty());
    EXPECT_EQ(link_.b.qp->connected()->responder().msn(), messages_);
    for (const uint32_t key : invalidated_) {
      EXPECT_FALSE(link_.second.engine.keys().grants(link_.b.qp->receiver().claimant(0), key,
                                                     IBV_ACCESS_REMOTE_WRITE));
    }
  }

  uint32_t pick(uint32_t limit) { return random_() % limit; }

 private:
  static constexpr uint64_t kSharedWord = 8;
  static constexpr uint64_t kSharedRange = 64;

  /// Id, status, opcode, length, flags and operand.
  using Summary = std::array<uint64_t, 6>;

  static std::vector<Summary> summaries(const Completions& completions) {
    std::vector<Summary> result;
    for (const abi::Completion& c : completions) {
      result.push_back({c.wr_id, c.status, c.opcode, c.byte_length, c.flags, c.operand});
    }
    return result;
  }

  static ibv_wc_opcode completion_of(ibv_wr_opcode opcode) {
    switch (opcode) {
      case IBV_WR_RDMA_WRITE:
      case IBV_WR_RDMA_WRITE_WITH_IMM: return IBV_WC_RDMA_WRITE;
      case IBV_WR_RDMA_READ: return IBV_WC_RDMA_READ;
      case IBV_WR_ATOMIC_CMP_AND_SWP: return IBV_WC_COMP_SWAP;
      case IBV_WR_ATOMIC_FETCH_AND_ADD: return IBV_WC_FETCH_ADD;
      case IBV_WR_ATOMIC_WRITE: return IBV_WC_ATOMIC_WRITE;
      case IBV_WR_BIND_MW: return IBV_WC_BIND_MW;
      case IBV_WR_LOCAL_INV: return IBV_WC_LOCAL_INV;
      default: return IBV_WC_SEND;
    }
  }

  static void scatter(Memory& memory, const std::vector<ibv_sge>& list, wire::Bytes data) {
    for (const ibv_sge& sge : list) {
      const size_t part = std::min<size_t>(sge.length, data.size());
      memory.write(sge.addr, data.first(part));
      data = data.subspan(part);
    }
  }

  uint64_t allocate(uint32_t length) {
    const uint64_t address = free_ + 1 + pick(7);
    free_ = address + length;
    return address;
  }

  std::vector<ibv_sge> allocate_list(const Host& host, uint32_t length) {
    std::vector<ibv_sge> list;
    for (uint32_t cuts = pick(2) == 0 ? 0 : pick(abi::kMaxSge); cuts != 0; --cuts) {
      const uint32_t part = pick(length / 2 + 1);
      list.push_back(host.sge(allocate(part), part));
      length -= part;
    }
    list.push_back(host.sge(allocate(length), length));
    return list;
  }

  void post(const Work& work, uint32_t length) {
    const uint64_t id = link_.a.post(work).control.wr_id;
    if (work.opcode != IBV_WR_BIND_MW && work.opcode != IBV_WR_LOCAL_INV) ++messages_;
    if (work.opcode == IBV_WR_RDMA_READ && length != 0) {
      messages_ += (length - 1) / (transport::Requester::kReadPartPackets * kMtu);
    }
    if ((work.flags & IBV_SEND_SIGNALED) == 0) return;
    sends_.push_back({id, IBV_WC_SUCCESS, completion_of(work.opcode), length});
  }

  void transfer(Work work, uint32_t length) {
    if (work.list.empty()) work.list = allocate_list(link_.first, length);
    const bool has_immediate =
        work.opcode == IBV_WR_SEND_WITH_IMM || work.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    if (has_immediate) work.operand = random_();
    post(work, length);
    if (work.opcode == IBV_WR_RDMA_READ) {
      return scatter(local_, work.list, remote_.read(work.remote, length));
    }

    Data data;
    for (const ibv_sge& sge : work.list) {
      std::ranges::copy(local_.read(sge.addr, sge.length), std::back_inserter(data));
    }
    const bool is_send = completion_of(work.opcode) == IBV_WC_SEND;
    if (!is_send) remote_.write(work.remote, data);
    if (!is_send && !has_immediate) return;

    receive_lists_.push_back(allocate_list(link_.second, (is_send ? length : 0) + pick(20)));
    if (is_send) scatter(remote_, receive_lists_.back(), data);
    uint64_t flags = has_immediate ? IBV_WC_WITH_IMM : 0;
    if (work.opcode == IBV_WR_SEND_WITH_INV) flags = IBV_WC_WITH_INV;
    receives_.push_back({receives_.size(), IBV_WC_SUCCESS,
                         is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM, length, flags,
                         work.operand});
  }

  void atomic(ibv_wr_opcode opcode, unsigned flags) {
    const uint64_t original = remote_.word(kSharedWord);
    const Work work{.opcode = opcode,
                    .list = allocate_list(link_.first, 8),
                    .remote = kSharedWord,
                    .flags = flags,
                    .swap_or_add = uint64_t{pick(UINT32_MAX)} * pick(UINT32_MAX),
                    .compare = original + pick(2)};
    post(work, 8);
    scatter(local_, work.list, abi::bytes_of(original));
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      remote_.write(kSharedWord, abi::bytes_of(original + work.swap_or_add));
    } else if (work.compare == original) {
      remote_.write(kSharedWord, abi::bytes_of(work.swap_or_add));
    }
  }

  /// Only the fences keep a WRITE from showing in an earlier READ, and make a SEND of what was read
  /// carry the new bytes.
  void use_shared_range(uint32_t length, unsigned flags) {
    const std::vector<ibv_sge> list = allocate_list(link_.first, length);
    transfer({.opcode = IBV_WR_RDMA_WRITE, .remote = kSharedRange, .flags = flags | IBV_SEND_FENCE},
             length);
    transfer({.opcode = IBV_WR_RDMA_READ, .list = list, .remote = kSharedRange, .flags = flags},
             length);
    if (pick(2) == 0) transfer({.list = list, .flags = flags | IBV_SEND_FENCE}, length);
  }

  /// A bind that ran twice would fail, as would an invalidation that ran again after the next bind.
  void bind_or_invalidate(unsigned flags) {
    window_is_bound_ = !window_is_bound_;
    if (!window_is_bound_) {
      return post({.opcode = IBV_WR_LOCAL_INV, .flags = flags, .operand = window_}, 0);
    }
    window_ = ibv_inc_rkey(window_);
    post({.opcode = IBV_WR_BIND_MW,
          .flags = flags,
          .bind = {0, 64, window_, link_.first.key, IBV_ACCESS_REMOTE_READ}},
         0);
  }

  /// A type 2 window belongs to one QP, which an XRC target cannot bind for.
  void write_through_window(uint32_t length, unsigned flags) {
    Host& host = link_.second;
    const bool is_rc = link_.a.options.type == IBV_QPT_RC;
    const uint32_t key = host.add_key(
        {host.pd}, is_rc ? MemoryKey::Kind::kWindowType2 : MemoryKey::Kind::kWindowType1);
    const uint64_t address = allocate(length + 1);
    ASSERT_TRUE(
        host.engine.keys().bind({host.pd.get(), link_.b.qp->number()},
                                {address, length + 1, key, host.key, IBV_ACCESS_REMOTE_WRITE}));
    transfer({.opcode = IBV_WR_RDMA_WRITE, .remote = address, .rkey = key, .flags = flags}, length);
    if (!is_rc) return;
    transfer({.opcode = IBV_WR_SEND_WITH_INV, .flags = flags, .operand = key}, length);
    invalidated_.push_back(key);
  }

  Connection& link_;
  std::mt19937 random_;
  Memory local_;
  Memory remote_;
  uint64_t free_ = kSharedRange + 5 * kMtu;
  uint32_t messages_ = 0;
  std::vector<Summary> sends_;
  std::vector<Summary> receives_;
  std::vector<std::vector<ibv_sge>> receive_lists_;
  size_t receives_posted_ = 0;
  uint32_t window_ = link_.first.add_key({link_.first.pd}, MemoryKey::Kind::kWindowType2);
  bool window_is_bound_ = false;
  std::vector<uint32_t> invalidated_;
};

constexpr std::array kTransfers = {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE,
                                   IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ};

TEST(Delivery, OddSizesArriveExactlyOverARoughLinkAndAcrossThePsnWrap) {
  for (uint32_t seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Connection link({.psn = wire::kMask24 - 19 * seed,
                     .gid_index = static_cast<uint8_t>(seed % 2),
                     .memory_bytes = 1U << 21},
                    seed == 0 ? Faults{} : rough_link(seed));
    Model model(link, seed);
    for (const ibv_wr_opcode opcode : kTransfers) {
      for (const uint32_t length : {0, 1, 2, 3, 5, 128, 129, 1023, 1024, 1025, 2048, 2049, 65537}) {
        model.transfer(opcode, length);
      }
    }
    model.finish_and_check();
    EXPECT_EQ(link.second.count(Counter::kOutOfSequence) != 0, seed != 0);
  }
}

TEST(Delivery, MessagesLongerThanTheWindowArriveExactly) {
  for (uint32_t seed = 0; seed < 5 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Connection link({.psn = wire::kMask24 - 200, .memory_bytes = 1U << 22}, rough_link(seed));
    Model model(link, seed);
    for (const ibv_wr_opcode opcode : kTransfers) {
      model.transfer(opcode, 2 * transport::SendWindow::kPacketsPerQp * kMtu + 7);
    }
    model.finish_and_check();
  }
}

class RandomWork : public testing::TestWithParam<ibv_qp_type> {};

TEST_P(RandomWork, RunsExactlyOnceAndInOrder) {
  for (uint32_t seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const auto reads = static_cast<uint8_t>(1 + seed % 16);
    Connection link({.type = GetParam(),
                     .psn = wire::kMask24 - 2 * seed,
                     .min_rnr_timer = 5,
                     .max_rd_atomic = reads,
                     .max_dest_rd_atomic = reads,
                     .uses_srq = seed % 2 == 0,
                     .memory_bytes = 1U << 20},
                    {seed, 0.02 * (seed % 3), 0.04 * (seed / 3 % 3), 0.04 * (seed / 9 % 3)});
    Model model(link, seed);
    for (int i = 0; i < 120; ++i) {
      model.add_random_work();
      if (model.pick(4) == 0) model.post_receives(model.pick(5));
      if (model.pick(6) == 0) link.run_for(1us * model.pick(300));
    }
    model.finish_and_check();
  }
}

INSTANTIATE_TEST_SUITE_P(Delivery, RandomWork, testing::Values(IBV_QPT_RC, IBV_QPT_XRC_SEND),
                         [](const auto& info) { return info.param == IBV_QPT_RC ? "Rc" : "Xrc"; });

TEST(Delivery, BothEndsAskAtOnceOverARoughLink) {
  constexpr uint32_t kPart = 50'000;
  for (uint32_t seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    Connection link({}, rough_link(seed));
    for (Endpoint* end : {&link.a, &link.b}) {
      end->post({IBV_WR_RDMA_READ, {end->host.sge(kPart, kPart)}, 0});
      end->post({IBV_WR_RDMA_WRITE, {end->host.sge(0, kPart)}, 2 * kPart});
    }
    link.run();
    for (const auto& [end, peer] : {std::pair(&link.a, &link.b), std::pair(&link.b, &link.a)}) {
      EXPECT_THAT(end->send_cq.statuses(), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS));
      for (const uint32_t copy : {kPart, 2 * kPart}) {
        EXPECT_TRUE(same_bytes(end->memory().read(copy, kPart), peer->memory().read(0, kPart)));
      }
    }
  }
}

TEST(Delivery, InlineDataIsTakenAtThePostAndNeedsNoKey) {
  Connection link;
  const Data message = link.a.memory().read(0, 512);
  link.b.post_receive(64, 512);
  link.a.post({.list = {{0, 512, 0}}, .flags = IBV_SEND_INLINE});
  link.a.memory().write(0, Data(512));
  link.run();
  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(IBV_WC_SUCCESS));
  EXPECT_EQ(link.b.memory().read(64, 512), message);
}

uint32_t zlib_icrc(const wire::RocePacket& packet) {
  Data input(8, 0xff);
  std::ranges::copy(packet.datagram.first(packet.datagram.size() - 4), std::back_inserter(input));
  const std::span ip = std::span(input).subspan(8);
  const auto masked = packet.is_ipv6() ? std::vector{1, 2, 3, 7, 46, 47, 52}
                                       : std::vector{1, 8, 10, 11, 26, 27, 32};
  for (const int index : masked) ip[index] = 0xff;
  if (packet.is_ipv6()) ip[0] |= 0x0f;
  return crc32(0, input.data(), input.size());
}

TEST(Framing, ThePadIsZeroAndZlibAgreesWithEveryIcrc) {
  for (const uint8_t gid_index : {0, 1}) {
    Connection link({.gid_index = gid_index});
    Model model(link, 0);
    for (const ibv_wr_opcode opcode : kTransfers) {
      for (const uint32_t length : {1, 2, 3, 5, 1025}) model.transfer(opcode, length);
    }
    model.finish_and_check();

    size_t payload_bytes = 0;
    for (const Host* host : {&link.first, &link.second}) {
      for (const Frame& frame : host->sent) {
        const wire::RocePacket packet = frame.packet();
        const size_t pad = -packet.payload.size() % 4;
        EXPECT_EQ(packet.bth->pad_bytes(), pad);
        const wire::Bytes tail = packet.datagram.last(pad + 4);
        Data expected(pad);
        for (const int shift : {0, 8, 16, 24}) expected.push_back(zlib_icrc(packet) >> shift);
        EXPECT_EQ(Data(tail.begin(), tail.end()), expected);
        payload_bytes += packet.payload.size();
      }
    }
    EXPECT_EQ(payload_bytes, kTransfers.size() * (1 + 2 + 3 + 5 + 1025));
  }
}

TEST(Recovery, OneLostReadResponseCausesOneRewind) {
  Connection link({.retry_cnt = 2, .memory_bytes = 1U << 20});
  bool dropped = false;
  link.drops = [&](const Frame& frame) {
    return frame.code() == Code::kReadResponseLast && !std::exchange(dropped, true);
  };
  Model model(link, 0);
  for (int i = 0; i < 16; ++i) model.transfer(IBV_WR_RDMA_READ, 8192);
  model.finish_and_check();

  const Frames& sent = link.first.sent;
  int rewinds = 0;
  for (size_t i = 1; i < sent.size(); ++i) rewinds += sent[i].psn() <= sent[i - 1].psn() ? 1 : 0;
  EXPECT_EQ(rewinds, 1);
  EXPECT_EQ(link.first.count(Counter::kAckTimeout), 0);
}

TEST(Recovery, AGapDrawsOneNakThatNamesTheExpectedPsn) {
  Connection link;
  const auto write = [&](uint32_t psn) {
    return acks_in(link.second.answer({link.a.craft({Code::kWriteOnly, psn})}));
  };
  EXPECT_EQ(write(1001), (Acks{{1000, 0x60}}));
  EXPECT_THAT(write(1002), IsEmpty());
  EXPECT_EQ(write(1000), (Acks{{1000, 0x1f}}));
  EXPECT_EQ(write(1002), (Acks{{1001, 0x60}}));
}

TEST(Recovery, AnAckBeyondAnUnansweredReadResendsItAndCompletesNothing) {
  Connection link;
  link.a.post({IBV_WR_RDMA_READ, {link.first.sge(0, 8)}});
  link.a.post({IBV_WR_RDMA_WRITE});
  link.first.transmit();
  const Frames resent = link.first.answer({link.b.craft({Code::kAck, 1001})});
  ASSERT_EQ(resent.size(), 2);
  EXPECT_EQ(resent[0].code(), Code::kReadRequest);
  EXPECT_THAT(link.a.send_cq.poll(), IsEmpty());
}

TEST(Recovery, NoMoreReadsAreOpenThanMaxRdAtomicAllows) {
  for (const uint8_t limit : {0, 1, 3, 16}) {
    Connection link({.max_rd_atomic = limit});
    for (int i = 0; i < 20; ++i) link.a.post({IBV_WR_RDMA_READ, {link.first.sge(0, 8)}});
    EXPECT_EQ(link.first.transmit().size(), std::max<size_t>(limit, 1));
  }
}

TEST(Recovery, TheAckTimerFollowsItsCode) {
  for (const auto& [code, gap] : {std::pair<uint8_t, Time>(14, 67'108'864ns), {1, 4'194'304ns}}) {
    Connection link({.timeout = code});
    link.drops = [](const Frame&) { return true; };
    link.a.post_send(8);
    link.run();
    EXPECT_EQ(link.first.sent.at(1).sent_at, gap);
  }
  Connection link({.timeout = 0});
  link.a.post_send(8);
  link.first.transmit();
  link.first.advance_to(1h);
  EXPECT_THAT(link.first.transmit(), IsEmpty());
  EXPECT_EQ(link.first.engine.next_deadline(), transport::kNever);
}

TEST(Rnr, EachCodeDelaysTheResendByItsTimeEvenIfTheAckTimerIsShorter) {
  constexpr std::array<int, 32> kTensOfMicroseconds = {
      65536, 1,    2,    3,    4,    6,     8,     12,    16,    24,   32,
      48,    64,   96,   128,  192,  256,   384,   512,   768,   1024, 1536,
      2048,  3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152};
  for (uint8_t code = 0; code < 32; ++code) {
    SCOPED_TRACE(int{code});
    Connection link({.timeout = 10, .min_rnr_timer = code});
    link.a.post_send(8);
    const Frames nak = link.second.answer(link.first.transmit());
    EXPECT_EQ(acks_in(nak), (Acks{{1000, 0x20 + code}}));
    // rxe follows an RNR NAK with a sequence NAK, which must not cut the wait short.
    link.first.receive({nak.at(0), link.b.craft({.code = Code::kAck, .syndrome = 0x60})});
    link.b.post_receive(0, 8);
    link.run();
    ASSERT_EQ(link.first.sent.size(), 2);
    EXPECT_EQ(link.first.sent[1].sent_at, 10us * kTensOfMicroseconds[code]);
  }
}

TEST(Rnr, ALongWaitDeliversOnceAndHoldsUpNoOtherQueuePair) {
  Connection link;
  Endpoint c(link.first, {});
  Endpoint d(link.second, {});
  c.connect(d);
  d.connect(c);
  link.a.post_send(8);
  for (int round = 0; round < 20; ++round) {
    c.post({IBV_WR_RDMA_WRITE, {link.first.sge(0, 4096)}, 4096});
    link.run_for(100ms);
    EXPECT_THAT(c.send_cq.statuses(), ElementsAre(IBV_WC_SUCCESS));
  }
  EXPECT_THAT(link.a.send_cq.poll(), IsEmpty());
  link.b.post_receive(0, 8);
  link.b.post_receive(8, 8);
  link.run();
  EXPECT_THAT(link.a.send_cq.statuses(), ElementsAre(IBV_WC_SUCCESS));
  EXPECT_THAT(link.b.receive_cq.statuses(), ElementsAre(IBV_WC_SUCCESS));
}

}  // namespace
}  // namespace urnic::test
