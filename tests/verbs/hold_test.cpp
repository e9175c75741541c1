// HoldMemory, sent past the shim. The shim's own holds would end these, so no test registers or
// frees memory through it during one.
#include <arpa/inet.h>
#include <fcntl.h>

#include "abi/memory_commands.h"
#include "child.h"
#include "own_daemon.h"
#include "pages.h"
#include "raw_commands.h"

namespace urnic::verbs {
namespace {

class Hold {
 public:
  explicit Hold(const Device& device) : connection_(connection_of(device)) {}

  void begin() const { must(ask(connection_, abi::HoldMemory{1})); }
  void end() const { must(ask(connection_, abi::HoldMemory{0})); }
  void close_connection() { connection_ = abi::Fd(); }

 private:
  abi::Fd connection_;
};

uint64_t counter_of_remote(const std::string& name) {
  return ask_json({{"command", "stats"}, {"device", "urnic1"}}).at(0).at("counters").at(name);
}

/// `remote` is the one to be held, unless a test says otherwise.
struct HeldMemory : TwoDevices {
  static constexpr uint32_t kBytes = 16384;

  /// Returns once `remote`'s device has had that many more RoCE packets, and a little longer.
  void await_packets(uint64_t count) const {
    ASSERT_TRUE(
        eventually([&] { return counter_of_remote("rx_roce_packets") >= packets_before + count; }));
    std::this_thread::sleep_for(kQuietTime);
  }
  [[nodiscard]] ibv_sge part(uint32_t index) const {
    return {address_of(pages.data()) + size_t{index} * kBytes, kBytes, target->lkey};
  }
  [[nodiscard]] Bytes bytes_of_part(uint32_t index) const {
    const uint8_t* start = pages.data() + size_t{index} * kBytes;
    return {start, start + kBytes};
  }
  [[nodiscard]] bool is_untouched() const { return pages.bytes() == Bytes(Pages::kUsualSize); }

  Pages pages;
  Owned<ibv_mr> target = remote.region(pages.data(), Pages::kUsualSize);
  Buffer source = local.buffer(random_bytes(kBytes));
  Hold hold{remote};
  uint64_t packets_before = counter_of_remote("rx_roce_packets");
};

TEST_F(HeldMemory, RequestsWaitInOrderWhileAnotherContextOfTheDeviceWorks) {
  const auto srq = remote.srq(4);
  const Connection connection(local, remote, remote.cq(), kDefaultCap, srq.get());
  const Buffer result = local.buffer(Bytes(kBytes + 8));
  const Device neighbour("urnic1");
  const Buffer beside = neighbour.buffer(Bytes(kBytes));
  const Connection unheld(local, neighbour);
  post_receive(srq.get(), {part(1)});
  Request add(IBV_WR_ATOMIC_FETCH_AND_ADD, {result.sge(kBytes, 8)});
  add.wr.wr.atomic = {part(2).addr, 5, 0, target->rkey};

  hold.begin();
  for (Request request : {write(source.sge()).at(part(0).addr, target->rkey), send({source.sge()}),
                          read(result.sge(0, kBytes)).at(part(1).addr, target->rkey), add}) {
    must(request.post(connection.requester.get()));
  }
  await_packets(10);
  EXPECT_EQ(unheld.run(write(source.sge()).at(beside)), IBV_WC_SUCCESS);
  EXPECT_TRUE(is_untouched());
  EXPECT_TRUE(stays_empty(connection.requester_cq.get()));

  hold.end();
  for (int i = 0; i < 4; ++i) next_success(connection.requester_cq.get());
  next_success(connection.responder_cq.get());
  EXPECT_EQ(bytes_of_part(0), source.bytes);
  EXPECT_EQ(result.slice(0, kBytes), source.bytes);
  EXPECT_EQ(bytes_of_part(2).front(), 5);
}

TEST_F(HeldMemory, WorkThatIsPostedDuringAHoldReadsTheMemoryAfterIt) {
  const Connection connection(remote, local);
  hold.begin();
  hold.begin();
  must(write(part(0)).at(source).post(connection.requester.get()));
  EXPECT_TRUE(stays_empty(connection.requester_cq.get()));
  std::memset(pages.data(), 7, kBytes);
  hold.end();
  next_success(connection.requester_cq.get());
  EXPECT_EQ(source.bytes, Bytes(kBytes, 7));
}

TEST_F(HeldMemory, AMulticastDatagramWaitsOnlyForTheMemberThatIsHeld) {
  ibv_ah_attr group = remote.address();
  ::inet_pton(AF_INET6, "::ffff:239.1.2.3", group.grh.dgid.raw);
  const auto ah = local.ah(group);
  const Device neighbour("urnic1");
  const Buffer beside = neighbour.buffer(Bytes(kBytes));
  const std::array cqs{local.cq(), remote.cq(), neighbour.cq()};
  const auto sender = local.qp(IBV_QPT_UD, cqs[0].get());
  const std::array members{remote.qp(IBV_QPT_UD, cqs[1].get()),
                           neighbour.qp(IBV_QPT_UD, cqs[2].get())};
  activate(sender.get());
  for (const auto& member : members) {
    activate(member.get());
    must(ibv_attach_mcast(member.get(), &group.grh.dgid, 0));
  }
  post_receive(members[0].get(), {part(0)});
  post_receive(members[1].get(), {beside.sge()});

  hold.begin();
  must(send({source.sge(0, 100)}).to(ah.get(), 0xffffff).post(sender.get()));
  next_success(cqs[2].get());
  await_packets(2);
  EXPECT_TRUE(is_untouched());
  hold.end();
  next_success(cqs[1].get());
  EXPECT_EQ(bytes_of_part(0), beside.bytes);
  for (const auto& member : members) must(ibv_detach_mcast(member.get(), &group.grh.dgid, 0));
}

TEST_F(HeldMemory, AnotherContextsXrcQpWaitsToFillTheSrq) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  ibv_xrcd_init_attr by_file{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                             ::fileno(file.get()), O_CREAT};
  const Device neighbour("urnic1");
  const auto own_domain = own(ibv_open_xrcd(remote.context.get(), &by_file));
  const auto other_domain = own(ibv_open_xrcd(neighbour.context.get(), &by_file));
  const auto cq = remote.cq();
  ibv_srq_init_attr_ex attributes{.attr = {4, 1},
                                  .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                               IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                  .srq_type = IBV_SRQT_XRC,
                                  .pd = remote.pd.get(),
                                  .xrcd = own_domain.get(),
                                  .cq = cq.get()};
  const auto srq = own(ibv_create_srq_ex(remote.context.get(), &attributes));
  const auto receiver = neighbour.qp({.qp_type = IBV_QPT_XRC_RECV,
                                      .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                                      .xrcd = other_domain.get()});
  const auto send_cq = local.cq();
  const auto sender = local.qp(IBV_QPT_XRC_SEND, send_cq.get());
  connect(sender.get(), remote.address(), receiver->qp_num);
  connect(receiver.get(), local.address(), sender->qp_num);
  post_receive(srq.get(), {part(0)});
  Request message = send({source.sge()});
  must(ibv_get_srq_num(srq.get(), &message.wr.qp_type.xrc.remote_srqn));

  hold.begin();
  must(message.post(sender.get()));
  await_packets(4);
  EXPECT_TRUE(is_untouched());
  hold.end();
  next_success(cq.get());
  next_success(send_cq.get());
  EXPECT_EQ(bytes_of_part(0), source.bytes);
}

TEST_F(HeldMemory, AStreamIsNotDisturbedByManyHolds) {
  const Connection connection(local, remote);
  const Buffer other = local.buffer(random_bytes(kBytes, 2));
  for (int round = 0; round < 100; ++round) {
    constexpr int kWrites = 16;
    for (int i = 0; i < kWrites; ++i) {
      const Buffer& from = i % 2 == 0 ? other : source;
      must(write(from.sge()).at(part(0).addr, target->rkey).post(connection.requester.get()));
    }
    hold.begin();
    const Bytes at_start = bytes_of_part(0);
    std::this_thread::sleep_for(200us);
    ASSERT_EQ(bytes_of_part(0), at_start);
    hold.end();
    for (int i = 0; i < kWrites; ++i) next_success(connection.requester_cq.get());
    ASSERT_EQ(bytes_of_part(0), source.bytes);
  }
}

TEST_F(HeldMemory, FramesThatWaitMeetWhatCommandsHaveChanged) {
  Connection destroyed(local, remote);
  const Connection lost(local, remote);
  hold.begin();
  for (const Connection* each : {&std::as_const(destroyed), &lost}) {
    must(write(source.sge()).at(part(0).addr, target->rkey).post(each->requester.get()));
  }
  await_packets(8);
  destroyed.responder.reset();
  const abi::RegionExtent first_part{0, kBytes, 0, abi::RegionExtent::Kind::kLost};
  must(ask(remote, abi::SetExtents{target->handle, {1, {first_part}}}));
  hold.end();
  EXPECT_EQ(next_completion(lost.requester_cq.get()).status, IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(is_untouched());
}

TEST_F(HeldMemory, AnImportersHoldCountsApartAndEndsWithItsConnection) {
  const Connection connection(local, remote);
  const abi::Fd command_fd(::dup(remote.context->cmd_fd));
  {
    const Child importer([&] {
      // The parent's connection would know the importer's domain too.
      hold.close_connection();
      Device imported("urnic1");
      imported.pd.reset();
      imported.context = own(ibv_import_device(command_fd.get()));
      imported.pd = own(ibv_alloc_pd(imported.context.get()));
      Hold(imported).begin();
      ::raise(SIGSTOP);
    });
    importer.await_stop();
    hold.begin();
    must(write(source.sge()).at(part(0).addr, target->rkey).post(connection.requester.get()));
    hold.end();
    await_packets(4);
    EXPECT_TRUE(is_untouched());
  }
  next_success(connection.requester_cq.get());
  EXPECT_EQ(bytes_of_part(0), source.bytes);
}

TEST_F(HeldMemory, AStoppedHolderThatIsFloodedLosesOnlyItsOwnFrames) {
  const uint64_t dropped_before = counter_of_remote("drop_hold_overflow");
  const Child holder([] {
    constexpr int kDatagrams = 4200;  // of 4 KiB, which is more than a hold keeps
    const Device from("urnic0");
    const Device to("urnic1");
    const Buffer data = from.buffer(Bytes(4096));
    const std::array cqs{from.cq(), to.cq()};
    const auto sender = from.qp(IBV_QPT_UD, cqs[0].get());
    const auto receiver = to.qp(IBV_QPT_UD, cqs[1].get());
    activate(sender.get());
    activate(receiver.get());
    const auto ah = from.ah(to.address());
    Hold(to).begin();
    for (int i = 1; i <= kDatagrams; ++i) {
      must(send({data.sge()}).to(ah.get(), receiver->qp_num).post(sender.get()));
      for (int j = 0; i % 60 == 0 && j < 60; ++j) next_success(cqs[0].get());
    }
    ::raise(SIGSTOP);
  });
  holder.await_stop();
  EXPECT_TRUE(eventually([&] { return counter_of_remote("drop_hold_overflow") > dropped_before; }));
  const Connection connection(local, remote);
  hold.begin();
  must(write(source.sge()).at(part(0).addr, target->rkey).post(connection.requester.get()));
  hold.end();
  next_success(connection.requester_cq.get());
  EXPECT_EQ(bytes_of_part(0), source.bytes);
}

struct HoldOnAFabric : TwoDevices {
  /// Of the remote NIC, or else of the local one.
  static uint64_t counter(const std::string& name, const std::string& device = "host0_1") {
    return ask_json({{"command", "stats"}, {"device", device}}).at(0).at("counters").at(name);
  }
};

TEST_F(HoldOnAFabric, StopsFabricTimeRatherThanLoseFramesButNotForEver) {
  constexpr uint32_t kBytes = 1 << 20;
  constexpr int kWrites = 48;
  const Buffer source = local.buffer(random_bytes(kBytes));
  const Buffer target = remote.buffer(Bytes(kBytes));
  const Connection connection(local, remote);
  const Device neighbour("urnic1");
  const Buffer beside = neighbour.buffer(Bytes(kBytes));
  const Connection unheld(local, neighbour);
  const Hold hold(remote);
  const auto fill_half_of_the_hold = [&] {
    const uint64_t before = counter("rx_bytes");
    hold.begin();
    for (int i = 0; i < kWrites; ++i)
      must(write(source.sge()).at(target).post(connection.requester.get()));
    ASSERT_TRUE(eventually([&] { return counter("rx_bytes") > before + 8 * kBytes; }));
  };

  fill_half_of_the_hold();
  std::this_thread::sleep_for(kQuietTime);
  hold.end();
  for (int i = 0; i < kWrites; ++i) next_success(connection.requester_cq.get());
  EXPECT_EQ(target.bytes, source.bytes);
  EXPECT_EQ(counter("drop_hold_overflow"), 0);
  EXPECT_EQ(counter("resent_packets", "host0"), 0);

  // Were each of these to wait for the hold anew, the test would run out of time.
  fill_half_of_the_hold();
  for (int i = 0; i < 200; ++i)
    ASSERT_EQ(unheld.run(write(source.sge(0, 8)).at(beside)), IBV_WC_SUCCESS);
  hold.end();
}

TEST(HeldMemoryOfAFailedDevice, CanStillBeHeldAndReleased) {
  const OwnDaemon daemon;
  const Device device("urnic0");
  const abi::Fd connection = connection_of(device);
  ASSERT_EQ(std::system("\"$URNIC_CLI\" fault fatal urnic0"), 0);
  EXPECT_EQ(ask(connection, abi::AllocPd{}), EIO);
  EXPECT_EQ(ask(connection, abi::HoldMemory{1}), 0);
  EXPECT_EQ(ask(connection, abi::HoldMemory{0}), 0);
}

}  // namespace
}  // namespace urnic::verbs
