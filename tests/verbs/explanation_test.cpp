// Common mistakes, and what a program that makes them is told.
#include <sys/mman.h>

#include "explanations.h"

namespace urnic::verbs {
namespace {

using testing::HasSubstr;

using RefusedVerb = Explained;

TEST_F(RefusedVerb, NamesTheMissingAttribute) {
  here.bring_to(IBV_QPS_INIT);
  here.settings.qp_state = IBV_QPS_RTR;
  EXPECT_EQ(ibv_modify_qp(here.qp.get(), &here.settings,
                          IBV_QP_STATE | End::kPeerMask | IBV_QP_MAX_DEST_RD_ATOMIC),
            EINVAL);
  expect_line("modify_qp {:#x} INIT->RTR: missing IBV_QP_MIN_RNR_TIMER\n", here.number());
}

TEST_F(RefusedVerb, NamesASkippedState) {
  here.settings.qp_state = IBV_QPS_RTS;
  EXPECT_EQ(ibv_modify_qp(here.qp.get(), &here.settings, IBV_QP_STATE), EINVAL);
  expect_line("modify_qp {:#x} RESET->RTS: there is no such transition", here.number());
}

TEST_F(RefusedVerb, AsksForAGrh) {
  here.settings.ah_attr.is_global = 0;
  EXPECT_THROW(here.bring_to(IBV_QPS_RTS), std::system_error);
  expect_line("modify_qp {:#x} INIT->RTR: RoCE addresses need a GRH", here.number());
}

TEST_F(RefusedVerb, NamesTheRightThatRemoteWriteNeeds) {
  EXPECT_EQ(
      refusal(ibv_reg_mr(local.pd.get(), here.memory.bytes.data(), 8, IBV_ACCESS_REMOTE_WRITE)),
      EINVAL);
  expect_line("reg_mr: remote write and atomic access need IBV_ACCESS_LOCAL_WRITE");
}

TEST_F(RefusedVerb, GivesTheLimitThatTheShimChecks) {
  ibv_qp_init_attr_ex attributes = local.qp_attributes(IBV_QPT_RC, here.cq.get(), {64, 64, 31, 1});
  EXPECT_EQ(refusal(ibv_create_qp_ex(local.context.get(), &attributes)), EINVAL);
  expect_line("max_send_sge is 31, and must be from 0 to 30");
}

TEST_F(RefusedVerb, NamesWhatStillUsesAnObject) {
  EXPECT_EQ(ibv_destroy_cq(here.cq.get()), EBUSY);
  expect_line("it is still used by QP {:#x}; destroy that first", here.number());
}

TEST_F(RefusedVerb, SaysThatAPostCameInReset) {
  EXPECT_THROW(post_receive(here.qp.get()), std::system_error);
  expect_line("post_recv {:#x}: the QP is in RESET", here.number());
  EXPECT_EQ(send().post(here.qp.get()), EINVAL);
  expect_line("post_send {:#x}: the QP is in RESET", here.number());
}

TEST_F(RefusedVerb, SaysThatASendCameBeforeRts) {
  here.bring_to(IBV_QPS_INIT);
  EXPECT_EQ(send().post(here.qp.get()), EINVAL);
  expect_line("post_send {:#x}: the QP has not reached RTS", here.number());
}

TEST_F(RefusedVerb, SaysOnceThatUnsignalledSendsHaveFilledTheQueue) {
  connect_both();
  Request request = write(here.memory.sge(0, 8)).at(there.memory).unsignalled();
  for (unsigned i = 0; i < 1000; ++i) EXPECT_EQ(request.post(here.qp.get()), i < 64 ? 0 : ENOMEM);
  expect_line("post_send {:#x}: the send queue is full with 64 work requests", here.number());
}

TEST_F(RefusedVerb, GivesTheInlineAndScatterLimits) {
  connect_both();
  EXPECT_EQ(send({here.memory.sge(0, 100), here.memory.sge(0, 11)})
                .flag(IBV_SEND_INLINE)
                .post(here.qp.get()),
            ENOMEM);
  expect_line("111 inline bytes are more than max_inline_data, which is 64");
  EXPECT_EQ(send(std::vector(5, here.memory.sge(0, 1))).post(here.qp.get()), ENOMEM);
  expect_line("5 scatter entries are more than max_send_sge, which is 4");
}

TEST_F(RefusedVerb, IsQuietForAProbeAndForAnOrdinaryFlush) {
  ::setenv("URNIC_EXPLAIN", "1", 1);
  ibv_gid_entry entry{};
  EXPECT_NE(ibv_query_gid_ex(local.context.get(), kPort, 2000, &entry, 0), 0);
  ibv_ece ece{};
  EXPECT_EQ(ibv_query_ece(here.qp.get(), &ece), EOPNOTSUPP);
  connect_both();
  post_receive(here.qp.get());
  move_to(here.qp.get(), IBV_QPS_ERR);
  EXPECT_EQ(next_completion(here.cq.get()).status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(printed(), "");
  EXPECT_THAT(urnic("events"), HasSubstr("query_gid_ex: the GID index is 2000"));
  ::setenv("URNIC_EXPLAIN", "all", 1);
}

using BadAccess = Explained;

TEST_F(BadAccess, SaysHowFarAWriteRunsPastTheRegionAtBothEnds) {
  connect_both();
  EXPECT_EQ(here.run(write(here.memory.sge(0, 32)).at(there.memory, 4080).id(7)),
            IBV_WC_REM_ACCESS_ERR);
  const std::string reason = fmt::format(
      "rkey {:#x} covers 4096 bytes at {:#x}, and the request of 32 bytes at {:#x} ends 16 bytes "
      "past it",
      there.memory.mr->rkey, there.memory.address(), there.memory.address(4080));
  expect_line("QP {:#x} WRITE (wr_id 0x7) was refused by {} QP {:#x}: {}", here.number(),
              address(1), there.number(), reason);
  EXPECT_EQ(remote.next_event().event_type, IBV_EVENT_QP_ACCESS_ERR);
  expect_line("QP {:#x} WRITE refused: {}", there.number(), reason);
}

TEST_F(BadAccess, SaysThatAnOffsetWasGivenForAnAddress) {
  connect_both();
  EXPECT_EQ(here.run(read(here.memory.sge(0, 8)).at(0, there.memory.mr->rkey)),
            IBV_WC_REM_ACCESS_ERR);
  expect_line("the request of 8 bytes at 0x0 starts {} bytes before it", there.memory.address());
}

TEST_F(BadAccess, NamesADeregisteredKey) {
  connect_both();
  const Request request = write(here.memory.sge()).at(there.memory);
  there.memory.mr.reset();
  EXPECT_EQ(here.run(request), IBV_WC_REM_ACCESS_ERR);
  expect_line("rkey {:#x} is no key of this context", request.wr.wr.rdma.rkey);
}

TEST_F(BadAccess, NamesTheRightThatTheRegionLacksToOneWhoSeesOnlyAFlush) {
  connect_both();
  const Buffer target = remote.buffer(Bytes(64), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  post_receive(there.qp.get());
  EXPECT_EQ(here.run(read(here.memory.sge(0, 64)).at(target)), IBV_WC_REM_ACCESS_ERR);
  expect_line("rkey {:#x} lacks IBV_ACCESS_REMOTE_READ\n", target.mr->rkey);
  EXPECT_EQ(next_completion(there.cq.get()).status, IBV_WC_WR_FLUSH_ERR);
  expect_line("QP {:#x} READ refused: rkey {:#x} lacks", there.number(), target.mr->rkey);
}

TEST_F(BadAccess, NamesTheRightThatTheQpLacks) {
  there.settings.qp_access_flags = IBV_ACCESS_REMOTE_READ;
  connect_both();
  EXPECT_EQ(here.run(write(here.memory.sge()).at(there.memory)), IBV_WC_REM_INV_REQ_ERR);
  expect_line("qp_access_flags (0x4) lack IBV_ACCESS_REMOTE_WRITE");
}

TEST_F(BadAccess, NamesAnotherDomain) {
  connect_both();
  const Owned<ibv_pd> other = own(ibv_alloc_pd(local.context.get()));
  const Owned<ibv_mr> mr = own(ibv_reg_mr(other.get(), here.memory.bytes.data(), 64, 0));
  EXPECT_EQ(here.run(send({sge_of(mr)}).id(3)), IBV_WC_LOC_PROT_ERR);
  expect_line("QP {:#x} SEND (wr_id 0x3) failed: lkey {:#x} belongs to another protection domain",
              here.number(), mr->lkey);
}

TEST_F(BadAccess, FindsTheScatterEntryAtFault) {
  connect_both();
  EXPECT_EQ(here.run(send({here.memory.sge(0, 8), here.memory.sge(4090, 10)})),
            IBV_WC_LOC_PROT_ERR);
  expect_line("the buffer of 10 bytes at {:#x} ends 4 bytes past it", here.memory.address(4090));
}

TEST_F(BadAccess, SaysThatAReadNeedsLocalWrite) {
  connect_both();
  const Buffer target = local.buffer(Bytes(64), 0);
  EXPECT_EQ(here.run(read(target.sge()).at(there.memory)), IBV_WC_LOC_PROT_ERR);
  expect_line("READ (wr_id 0x0) failed: lkey {:#x} lacks IBV_ACCESS_LOCAL_WRITE", target.mr->lkey);
}

TEST_F(BadAccess, BlamesTheReceivesKey) {
  connect_both();
  const Buffer target = remote.buffer(Bytes(64), 0);
  post_receive(there.qp.get(), {target.sge()}, 9);
  EXPECT_EQ(here.run(send({here.memory.sge(0, 64)})), IBV_WC_REM_OP_ERR);
  expect_line("in the receive (wr_id 0x9), lkey {:#x} lacks IBV_ACCESS_LOCAL_WRITE",
              target.mr->lkey);
}

TEST_F(BadAccess, ComparesAMessageWithItsReceive) {
  connect_both();
  post_receive(there.qp.get(), {there.memory.sge(0, 100)}, 5);
  EXPECT_EQ(here.run(send({here.memory.sge(0, 300)})), IBV_WC_REM_INV_REQ_ERR);
  expect_line("the receive (wr_id 0x5) holds 100 bytes, and the message has at least 300");
  EXPECT_EQ(next_completion(there.cq.get()).status, IBV_WC_LOC_LEN_ERR);
  expect_line("QP {:#x} SEND refused: the receive (wr_id 0x5) holds 100", there.number());
}

TEST_F(BadAccess, GivesAMisalignedAtomicsAddress) {
  connect_both();
  Request request =
      Request(IBV_WR_ATOMIC_FETCH_AND_ADD, {here.memory.sge(0, 8)}).atomic(there.memory, 1);
  request.wr.wr.atomic.remote_addr += 4;
  EXPECT_EQ(here.run(request), IBV_WC_REM_INV_REQ_ERR);
  expect_line("address {:#x} is not a multiple of 8", there.memory.address(4));
}

TEST_F(BadAccess, NamesOnDemandMemoryThatIsNotMapped) {
  connect_both();
  void* page = ::mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const Owned<ibv_mr> mr = local.region(page, 512, IBV_ACCESS_ON_DEMAND);
  ::munmap(page, 4096);
  EXPECT_EQ(here.run(write(sge_of(mr)).at(there.memory)), IBV_WC_LOC_PROT_ERR);
  expect_line("the 512 bytes at {:#x} are registered, but are no longer mapped", address_of(page));
}

TEST_F(BadAccess, NamesTheRightThatABindNeeds) {
  connect_both();
  const Buffer plain = local.buffer(Bytes(64), IBV_ACCESS_LOCAL_WRITE);
  const Owned<ibv_mw> window = own(ibv_alloc_mw(local.pd.get(), IBV_MW_TYPE_1));
  ibv_mw_bind bind{
      0, IBV_SEND_SIGNALED, {plain.mr.get(), plain.address(), 64, IBV_ACCESS_REMOTE_READ}};
  must(ibv_bind_mw(here.qp.get(), window.get(), &bind));
  EXPECT_EQ(next_completion(here.cq.get()).status, IBV_WC_MW_BIND_ERR);
  expect_line("BIND_MW (wr_id 0x0) failed: key {:#x} lacks IBV_ACCESS_MW_BIND", plain.mr->lkey);
}

struct BadConnection : Explained {
  void expect_silence(const std::string& cause, ibv_qp_state peer_state = IBV_QPS_RTS) {
    give_up_soon();
    here.bring_to(IBV_QPS_RTS);
    there.bring_to(peer_state);
    EXPECT_EQ(here.run(write(here.memory.sge(0, 8)).at(there.memory)), IBV_WC_RETRY_EXC_ERR);
    expect_line("QP {:#x} got no answer: {}", here.settings.dest_qp_num, cause);
  }
};

TEST_F(BadConnection, SaysThatThePeerIsStillInInit) {
  expect_silence("that QP is still in INIT", IBV_QPS_INIT);
  EXPECT_THAT(urnic("events urnic0"),
              HasSubstr(fmt::format("QP {:#x} retries exhausted: 3 tries to {} QP", here.number(),
                                    address(1))));
}

TEST_F(BadConnection, SaysThatThereIsNoSuchQpAndWhichWasMeant) {
  here.settings.dest_qp_num = 0x7777;
  expect_silence(fmt::format(
      "urnic1 has no QP 0x7777; {} QP {:#x} on urnic1 is connected to this one, so dest_qp_num is",
      address(1), there.number()));
}

TEST_F(BadConnection, SaysThatThePeerAnswersAnotherQp) {
  there.settings.dest_qp_num = 0x7777;
  expect_silence("that QP's dest_qp_num is 0x7777");
}

TEST_F(BadConnection, ComparesPsnsThatAreAhead) {
  here.settings.sq_psn = 0x500;
  expect_silence("wrong PSN: this QP's sq_psn is 0x500, and that one's rq_psn is 0x100");
}

TEST_F(BadConnection, ComparesPsnsThatAreBehind) {
  here.settings.sq_psn = 0;
  expect_silence("wrong PSN: this QP's sq_psn is 0x0, and that one's rq_psn is 0x100");
}

TEST_F(BadConnection, ComparesGids) {
  there.settings.ah_attr = local.address(kLinkLocal);
  expect_silence(
      fmt::format("wrong GID: this QP sends from {}, and that one's dgid is fe80::", address(0)));
}

TEST_F(BadConnection, ComparesTypes) {
  const End unreliable(remote, IBV_QPT_UC);
  here.aim_at(unreliable);
  expect_silence("that QP is of type UC");
}

TEST_F(BadConnection, ComparesMtusForAWrite) {
  here.settings.path_mtu = IBV_MTU_4096;
  connect_both();
  EXPECT_EQ(here.run(write(here.memory.sge()).at(there.memory)), IBV_WC_REM_INV_REQ_ERR);
  expect_line("path_mtu is 4096 here and 1024 there");
}

TEST_F(BadConnection, ComparesMtusForARead) {
  there.settings.path_mtu = IBV_MTU_512;
  connect_both();
  EXPECT_EQ(here.run(read(here.memory.sge()).at(there.memory)), IBV_WC_BAD_RESP_ERR);
  expect_line("path_mtu is 1024 here and 512 there");
}

TEST_F(BadConnection, SaysThatNoReceiveWasPosted) {
  connect_both();
  EXPECT_EQ(here.run(send()), IBV_WC_RNR_RETRY_EXC_ERR);
  expect_line("RNR retries exhausted: 3 tries found no receive posted at {} QP {:#x}", address(1),
              there.number());
}

TEST_F(BadConnection, GivesTheSizeOfACqThatOverflowed) {
  End small(local, IBV_QPT_RC, 4);
  small.aim_at(there);
  there.aim_at(small);
  small.bring_to(IBV_QPS_RTS);
  there.bring_to(IBV_QPS_RTS);
  for (int i = 0; i < 5; ++i)
    must(write(small.memory.sge(0, 8)).at(there.memory).post(small.qp.get()));
  EXPECT_EQ(local.next_event().event_type, IBV_EVENT_CQ_ERR);
  expect_line("QP {:#x} failed: its CQ of 4 entries overflowed", small.number());
}

struct Unreliable : Explained {
  Unreliable() {
    activate(sender.qp.get());
    activate(receiver.qp.get());
  }

  Request datagram(uint32_t length) {
    return send({sender.memory.sge(0, length)}).to(ah.get(), receiver.number());
  }
  /// Sends a message many times, and expects one line about them, or two if a second passes.
  static void expect_drop(const End& from, const Request& request, const End& to,
                          const std::string& reason) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < 20; ++i) ASSERT_EQ(from.run(request), IBV_WC_SUCCESS);
    const std::string line = fmt::format("QP {:#x} SEND dropped: {}", to.number(), reason);
    std::string events;
    EXPECT_TRUE(eventually([&] {
      return (events = urnic("events")).find(line) != std::string::npos;
    })) << events;
    if (std::chrono::steady_clock::now() - start < 1s) {
      EXPECT_EQ(events.find(line), events.rfind(line));
    }
  }

  End sender{local, IBV_QPT_UD};
  End receiver{remote, IBV_QPT_UD};
  Owned<ibv_ah> ah = local.ah(remote.address());
};

TEST_F(Unreliable, ComparesQkeys) {
  Request request = datagram(8);
  request.wr.wr.ud.remote_qkey = 0x55;
  expect_drop(sender, request, receiver,
              fmt::format("{} QP {:#x} sent Q_Key 0x55, and this QP's is 0x11223344", address(0),
                          sender.number()));
}

TEST_F(Unreliable, SaysThatADatagramFoundNoReceive) {
  expect_drop(sender, datagram(8), receiver, "no receive is posted");
}

TEST_F(Unreliable, RemindsOfTheGrh) {
  post_receive(receiver.qp.get(), {receiver.memory.sge(0, 100)}, 2);
  expect_drop(sender, datagram(100), receiver,
              "the receive (wr_id 0x2) holds 100 bytes, and the message needs 140, of which 40 are "
              "for the GRH");
}

TEST_F(Unreliable, ComparesADatagramWithTheMtu) {
  EXPECT_EQ(sender.run(send({sender.memory.sge(), sender.memory.sge(0, 1)}).to(ah.get(), 2)),
            IBV_WC_LOC_LEN_ERR);
  expect_line("4097 bytes are more than the 4096 that fit the port's MTU");
}

TEST_F(Unreliable, NamesTheReceiveThatADatagramFailedIn) {
  const Buffer target = remote.buffer(Bytes(64), 0);
  post_receive(receiver.qp.get(), {target.sge()}, 9);
  ASSERT_EQ(sender.run(datagram(8)), IBV_WC_SUCCESS);
  EXPECT_EQ(next_completion(receiver.cq.get()).status, IBV_WC_LOC_PROT_ERR);
  expect_line("QP {:#x} receive failed: in the receive (wr_id 0x9), lkey", receiver.number());
}

TEST_F(Unreliable, ComparesAFrameWithItsReceive) {
  const End from(local, IBV_QPT_RAW_PACKET);
  const End to(remote, IBV_QPT_RAW_PACKET);
  activate(from.qp.get());
  activate(to.qp.get());
  ibv_flow_attr everything{.type = IBV_FLOW_ATTR_ALL_DEFAULT, .port = kPort};
  const auto rule = own(ibv_create_flow(to.qp.get(), &everything));
  post_receive(to.qp.get(), {to.memory.sge(0, 20)}, 2);
  const Buffer broadcast = local.buffer(Bytes(100, 0xff));
  ASSERT_EQ(from.run(send({broadcast.sge()})), IBV_WC_SUCCESS);
  EXPECT_EQ(next_completion(to.cq.get()).status, IBV_WC_LOC_LEN_ERR);
  expect_line(
      "QP {:#x} receive failed: the receive (wr_id 0x2) holds 20 bytes, and the frame has 100",
      to.number());
}

TEST_F(Unreliable, ExplainsUcToo) {
  End from(local, IBV_QPT_UC);
  End to(remote, IBV_QPT_UC);
  from.aim_at(to);
  to.aim_at(from);
  from.bring_to(IBV_QPS_RTS);
  to.bring_to(IBV_QPS_RTS);
  expect_drop(from, send({from.memory.sge()}), to, "no receive is posted");
  EXPECT_EQ(from.run(read(from.memory.sge()).at(to.memory)), IBV_WC_LOC_QP_OP_ERR);
  expect_line("READ (wr_id 0x0) failed: a UC QP cannot do this");
}

}  // namespace
}  // namespace urnic::verbs
