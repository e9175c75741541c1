// What rdma_cm tells a program when its device fails, or its daemon dies.

#include "verbs/cm_device.h"
#include "verbs/explanations.h"
#include "verbs/own_daemon.h"

namespace urnic::verbs::raw {
namespace {

TEST(CmRemoval, AFatalErrorRemovesTheDeviceFromItsRdmaCmIds) {
  Pair pair;
  pair.establish();
  const Channel channel;
  const uint32_t member = channel.create(RDMA_PS_UDP);
  must(channel.bind(member, Address(ip_address(0))));
  const Address taken(ip_address(0), channel.port(member));
  const auto group = Address("239.1.2.3").as<sockaddr_in6>();
  channel.ask<uint32_t>(RDMA_USER_CM_CMD_JOIN_IP_MCAST,
                        rdma_ucm_join_ip_mcast{0, 1, group, member});
  channel.expect(kMulticastJoin);

  urnic("fault fatal urnic0");
  EXPECT_EQ(pair.server.expect(kDeviceRemoval).uid, Pair::kPassiveUid);
  EXPECT_EQ(channel.expect(kDeviceRemoval).id, member);
  pair.client.expect(kDisconnected);
  EXPECT_EQ(pair.server.run(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{pair.passive}), ENXIO);
  EXPECT_THAT(urnic("events"), testing::HasSubstr("id's device has been removed"));
  EXPECT_THAT(urnic("mcast list urnic0"), testing::Not(testing::HasSubstr("239.1.2.3")));
  EXPECT_EQ(channel.bind(channel.create(RDMA_PS_UDP), taken), 0);
  EXPECT_EQ(pair.server.destroy(pair.passive), 2);
  EXPECT_EQ(channel.destroy(member), 2);

  // The wildcard listener is on no device, and goes on.
  std::ignore = pair.client.destroy(pair.active);
  pair.active = pair.client.create();
  must(pair.client.resolve(pair.active, Address(ip_address(1)),
                           Address(ip_address(0), pair.server.port(pair.listener))));
  pair.client.expect(kAddressResolved);
  pair.establish();
}

// A process keeps its daemon for rdma_cm while that lives, so this test must be the first. The end
// of its suite's name makes it so.
TEST(CmRemovalDeathTest, TheDaemonsDeathRemovesTheDeviceOfEveryIdThatHasOne) {
  const OwnDaemon daemon;
  Pair pair;
  pair.establish();
  const Channel moved_to;
  moved_to.ask<uint32_t>(
      RDMA_USER_CM_CMD_MIGRATE_ID,
      rdma_ucm_migrate_id{0, pair.active, static_cast<uint32_t>(pair.client.fd())});
  const uint32_t destroyed = pair.client.create();
  must(pair.client.bind(destroyed, Address(ip_address(0))));
  std::ignore = pair.client.destroy(destroyed);

  signal_daemon_of(Device(device_name(0)), SIGKILL);
  EXPECT_EQ(pair.server.expect(kDeviceRemoval).uid, Pair::kPassiveUid);
  EXPECT_EQ(moved_to.expect(kDeviceRemoval).id, pair.active);
  for (const Channel* channel :
       {&std::as_const(pair.server), &std::as_const(pair.client), &moved_to}) {
    ASSERT_TRUE(is_readable(channel->fd()));
    EXPECT_EQ(channel->refusal(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{}), ENODEV);
  }
  EXPECT_EQ(pair.server.listen(pair.listener), ENODEV);
  // librdmacm waits until that many events have been acknowledged.
  EXPECT_EQ(pair.server.destroy(pair.listener), 1);
  EXPECT_EQ(pair.server.destroy(pair.passive), 2);
  EXPECT_EQ(moved_to.destroy(pair.active), 4);
}

}  // namespace
}  // namespace urnic::verbs::raw
