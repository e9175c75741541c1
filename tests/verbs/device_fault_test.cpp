// `urnic fault`, as a program sees it.
#include "explanations.h"

namespace urnic::verbs {
namespace {

struct DeviceFault : Explained {
  void TearDown() override { urnic("fault clear urnic0"); }
  Request small_write() { return write(here.memory.sge(0, 8)).at(there.memory); }
  [[nodiscard]] ibv_port_state port_state() const {
    ibv_port_attr attributes{};
    must(ibv_query_port(local.context.get(), kPort, &attributes));
    return attributes.state;
  }
};

TEST_F(DeviceFault, APortGoesDownAndComesBack) {
  there.settings.timeout = 10;
  give_up_soon();
  connect_both();
  urnic("fault port urnic0 down");
  EXPECT_EQ(local.next_event().event_type, IBV_EVENT_PORT_ERR);
  expect_line("urnic0: the port is down, on command");
  EXPECT_EQ(port_state(), IBV_PORT_DOWN);
  EXPECT_EQ(here.run(small_write()), IBV_WC_RETRY_EXC_ERR);
  expect_line("got no answer: the port of urnic0 is down, on command");
  EXPECT_EQ(there.run(send()), IBV_WC_RETRY_EXC_ERR);
  expect_line("8 tries to {} QP {:#x} got no answer: the port of urnic0 is down", address(0),
              here.number());

  urnic("fault port urnic0 up");
  EXPECT_EQ(local.next_event().event_type, IBV_EVENT_PORT_ACTIVE);
  EXPECT_EQ(port_state(), IBV_PORT_ACTIVE);
  EXPECT_EQ(Connection(local, remote).run(small_write()), IBV_WC_SUCCESS);
}

TEST_F(DeviceFault, AQpIsForcedIntoErrorAndItsPeerLearnsWhy) {
  give_up_soon();
  connect_both();
  post_receive(there.qp.get());
  urnic(fmt::format("fault qp urnic1 {:#x}", there.number()));
  const ibv_async_event event = remote.next_event();
  EXPECT_EQ(event.event_type, IBV_EVENT_QP_FATAL);
  EXPECT_EQ(event.element.qp, there.qp.get());
  EXPECT_EQ(next_completion(there.cq.get()).status, IBV_WC_WR_FLUSH_ERR);
  expect_line("QP {:#x} failed: it was forced into the error state on command", there.number());
  EXPECT_EQ(here.run(small_write()), IBV_WC_RETRY_EXC_ERR);
  expect_line("that QP is in the error state, because it was forced");
}

TEST_F(DeviceFault, OneCompletionOfTheNamedQpGetsTheStatus) {
  connect_both();
  const Connection other(local, remote);
  urnic(fmt::format("fault completion urnic0 REM_OP_ERR --qp {}", here.number()));
  EXPECT_EQ(other.run(small_write()), IBV_WC_SUCCESS);
  for (const uint64_t id : {1, 2}) must(small_write().id(id).post(here.qp.get()));
  const ibv_wc first = next_completion(here.cq.get());
  EXPECT_EQ(first.wr_id, 1);
  EXPECT_EQ(first.status, IBV_WC_REM_OP_ERR);
  EXPECT_EQ(next_completion(here.cq.get()).status, IBV_WC_WR_FLUSH_ERR);
  expect_line("QP {:#x} failed: wr_id 0x1 was completed with status 11 on command", here.number());
  EXPECT_EQ(other.run(small_write()), IBV_WC_SUCCESS);
}

TEST_F(DeviceFault, AReceiveOfAnyQpGetsTheStatus) {
  connect_both();
  urnic("fault completion urnic0 IBV_WC_LOC_LEN_ERR");
  post_receive(here.qp.get(), {here.memory.sge()}, 4);
  must(send({there.memory.sge(0, 8)}).post(there.qp.get()));
  EXPECT_EQ(next_completion(here.cq.get()).status, IBV_WC_LOC_LEN_ERR);
  expect_line("wr_id 0x4 was completed with status 1 on command");
}

TEST_F(DeviceFault, OnlyTheNthCallFails) {
  urnic("fault verb urnic0 reg_mr --nth 3");
  for (const int error : {0, 0, ENOMEM, 0}) {
    EXPECT_EQ(refusal(ibv_reg_mr(local.pd.get(), here.memory.bytes.data(), 8, 0)), error);
  }
  expect_line("reg_mr: it failed on command, as call 3");

  urnic("fault verb urnic0 create_qp");
  for (const int error : {ENOMEM, 0}) {
    ibv_qp_init_attr attributes{
        .send_cq = here.cq.get(), .recv_cq = here.cq.get(), .qp_type = IBV_QPT_RC};
    EXPECT_EQ(refusal(ibv_create_qp(local.pd.get(), &attributes)), error);
  }
  expect_line("create_qp: it failed on command, as call 1");
}

TEST_F(DeviceFault, ClearWithdrawsWhatHasNotStruck) {
  for (const char* order : {"verb urnic0 create_qp", "completion urnic0 GENERAL_ERR",
                            "port urnic0 down", "clear urnic0"}) {
    urnic(std::string("fault ") + order);
  }
  EXPECT_EQ(Connection(local, remote).run(small_write()), IBV_WC_SUCCESS);
}

TEST_F(DeviceFault, AFatalErrorEndsTheOpenContextsOnly) {
  connect_both();
  post_receive(here.qp.get());
  urnic("fault fatal urnic0");
  EXPECT_EQ(next_completion(here.cq.get()).status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(local.next_event().event_type, IBV_EVENT_DEVICE_FATAL);
  expect_line("urnic0: fatal device error, on command");
  EXPECT_EQ(here.run(small_write()), IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(refusal(ibv_alloc_pd(local.context.get())), EIO);
  expect_line("alloc_pd: urnic0 has had a fatal error, on command");
  ibv_qp_attr reset{.qp_state = IBV_QPS_RESET};
  EXPECT_EQ(ibv_modify_qp(here.qp.get(), &reset, IBV_QP_STATE), EIO);

  // The daemon really does destroy it.
  const uint32_t number = here.number();
  here.qp.reset();
  EXPECT_THAT(urnic(fmt::format("fault qp urnic0 {}", number), 1), testing::HasSubstr("has no QP"));

  const Device fresh("urnic0");
  const Buffer source = fresh.buffer(Bytes(8));
  EXPECT_EQ(Connection(fresh, remote).run(write(source.sge()).at(there.memory)), IBV_WC_SUCCESS);
}

TEST_F(DeviceFault, ABadOrderIsRefused) {
  using testing::HasSubstr;
  EXPECT_THAT(urnic("fault port urnic0 sideways", 1), HasSubstr("none of down, up"));
  EXPECT_THAT(urnic("fault completion urnic0 SUCCESS", 1), HasSubstr("RETRY_EXC_ERR"));
  EXPECT_THAT(urnic("fault verb urnic0 reg_mr --nth 0", 1), HasSubstr("nth is 0"));
  EXPECT_THAT(urnic(fmt::format("fault qp urnic0 {}", here.number()), 1), HasSubstr("is in RESET"));
  EXPECT_THAT(urnic("fault fatal urnic9", 1), HasSubstr("no device 'urnic9'"));
}

}  // namespace
}  // namespace urnic::verbs
