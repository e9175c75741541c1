// The commands of the rdma_cm device, up to an id's route: their sizes, checks and errnos. The same
// tests run on Linux's own rdma_cm, but for those of NewerCmCommand.

#include "verbs/cm_device.h"

namespace urnic::verbs::raw {
namespace {

constexpr uint32_t kNoSuchId = 0xfff0;
/// No device has it, and nothing is sent to it.
constexpr const char* kForeignAddress = "203.0.113.9";

struct CmCommand : testing::Test {
  uint32_t bound_to_device(uint16_t space = RDMA_PS_TCP) const {
    const uint32_t id = channel.create(space);
    must(channel.bind(id, Address(ip_address(0))));
    return id;
  }
  int bind_error(const Address& address, uint16_t space = RDMA_PS_TCP) const {
    const uint32_t id = channel.create(space);
    const int error = channel.bind(id, address);
    std::ignore = channel.destroy(id);
    return error;
  }

  Channel channel;
};

in6_addr gid_of(const char* ipv4) {
  return Address(("::ffff:" + std::string(ipv4)).c_str()).as<sockaddr_in6>().sin6_addr;
}

bool same_gid(const void* gid, const in6_addr& expected) {
  return std::memcmp(gid, &expected, sizeof(expected)) == 0;
}

Address ib_address(uint64_t service, uint64_t mask, const in6_addr& gid = {}) {
  return Address::of(
      sockaddr_ib{AF_IB, 0xffff, 0, std::bit_cast<ib_addr>(gid), htobe64(service), htobe64(mask)});
}

uint64_t service_in(const __kernel_sockaddr_storage& address) {
  return be64toh(Address::of(address).as<sockaddr_ib>().sib_sid);
}

struct Paths {
  uint32_t count;
  uint32_t reserved;
  ib_path_rec_data first;
};

TEST_F(CmCommand, TheHeaderMustBeWholeAndNameACommand) {
  const rdma_ucm_listen listen{channel.create()};
  EXPECT_EQ(::write(channel.fd(), &listen, sizeof(rdma_ucm_cmd_hdr) - 1), -1);
  EXPECT_EQ(errno, EINVAL);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_LISTEN, listen, 0, sizeof(listen) + 1), EINVAL);
  EXPECT_EQ(channel.run(99, listen), EINVAL);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_GET_OPTION, listen), ENOSYS);
  // The length in the header does not cut the command short.
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{kNoSuchId}, 0, 0), ENOENT);
}

TEST_F(CmCommand, AResponseNeedsRoom) {
  const uint32_t id = bound_to_device(RDMA_PS_UDP);
  const Address group("239.1.2.3");
  const auto needs = [&](uint32_t code, const auto& command, uint16_t room, int then = 0) {
    EXPECT_EQ(channel.refusal(code, command, room - 1), ENOSPC) << "command " << code;
    EXPECT_EQ(channel.refusal(code, command, room), then) << "command " << code;
  };
  const uint16_t addresses = offsetof(rdma_ucm_query_addr_resp, ibdev_index);
  needs(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{}, offsetof(rdma_ucm_event_resp, reserved),
        EAGAIN);
  needs(RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{1, 0, RDMA_PS_TCP}, 4);
  needs(RDMA_USER_CM_CMD_QUERY_ROUTE, rdma_ucm_query{0, id},
        offsetof(rdma_ucm_query_route_resp, ibdev_index));
  needs(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, RDMA_USER_CM_QUERY_ADDR}, addresses);
  needs(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, RDMA_USER_CM_QUERY_GID}, addresses);
  needs(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, RDMA_USER_CM_QUERY_PATH}, 8);
  needs(RDMA_USER_CM_CMD_INIT_QP_ATTR, rdma_ucm_init_qp_attr{0, id, IBV_QPS_INIT},
        sizeof(ib_uverbs_qp_attr));
  needs(RDMA_USER_CM_CMD_JOIN_MCAST, rdma_ucm_join_mcast{0, 1, id, group.size, 0, group.storage},
        4);
  needs(RDMA_USER_CM_CMD_JOIN_IP_MCAST, rdma_ucm_join_ip_mcast{0, 1, group.as<sockaddr_in6>(), id},
        4);
  needs(RDMA_USER_CM_CMD_LEAVE_MCAST, rdma_ucm_destroy_id{0, kNoSuchId}, 4, ENOENT);
  needs(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{0, id}, 4);
}

TEST_F(CmCommand, AnOlderLibrarysShorterResponseIsNotOverrun) {
  const Pair pair;
  pair.find_route();
  const auto untouched_after = [&](uint32_t code, uint32_t option, uint16_t room, size_t used) {
    Bytes buffer(512, 0xa5);
    must(pair.client.run(code, rdma_ucm_query{address_of(buffer.data()), pair.active, option},
                         room));
    EXPECT_NE(buffer[used - 1], 0xa5);
    return std::all_of(buffer.data() + used, buffer.data() + buffer.size(),
                       [](uint8_t byte) { return byte == 0xa5; });
  };
  const uint16_t addresses = offsetof(rdma_ucm_query_addr_resp, ibdev_index);
  const uint16_t route = offsetof(rdma_ucm_query_route_resp, ibdev_index);
  EXPECT_TRUE(
      untouched_after(RDMA_USER_CM_CMD_QUERY, RDMA_USER_CM_QUERY_ADDR, addresses, addresses));
  EXPECT_TRUE(untouched_after(RDMA_USER_CM_CMD_QUERY_ROUTE, 0, route, route));
  // Half a path is not given.
  EXPECT_TRUE(
      untouched_after(RDMA_USER_CM_CMD_QUERY, RDMA_USER_CM_QUERY_PATH, sizeof(Paths) - 1, 8));
}

TEST_F(CmCommand, ANullPointerIsAFaultAndLosesNoEvent) {
  const uint32_t id = channel.create();
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{1, 0, RDMA_PS_TCP}, 4),
            EFAULT);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id}, 512), EFAULT);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, kNoSuchId}, 512), ENOENT);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_SET_OPTION,
                        rdma_ucm_set_option{0, id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, 1}),
            EFAULT);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{}, 512), EAGAIN);

  must(channel.resolve(id, Address(ip_address(1)), Address(ip_address(0))));
  ASSERT_TRUE(is_readable(channel.fd()));
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{}, 512), EFAULT);
  channel.expect(kAddressResolved);
  EXPECT_EQ(channel.destroy(id), 1);
}

/// The errno of every command that names an id, each of them well formed.
std::vector<int> errors_for(const Channel& channel, uint32_t id) {
  const Address address(ip_address(0));
  const Address group("239.1.2.3");
  const auto old_address = address.as<sockaddr_in6>();
  return {
      channel.bind(id, address),
      channel.run(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, old_address, id}),
      channel.resolve(id, {}, address),
      channel.run(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, old_address, id, 1000}),
      channel.resolve_route(id),
      channel.listen(id),
      channel.set_option(id, RDMA_OPTION_ID_TOS, uint8_t{0}),
      channel.refusal(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id}),
      channel.refusal(RDMA_USER_CM_CMD_QUERY_ROUTE, rdma_ucm_query{0, id}),
      channel.refusal(RDMA_USER_CM_CMD_INIT_QP_ATTR, rdma_ucm_init_qp_attr{0, id, IBV_QPS_INIT}),
      channel.run(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{Pair::parameters(), id}),
      channel.run(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{1, Pair::parameters(), id}),
      channel.run(RDMA_USER_CM_CMD_REJECT, rdma_ucm_reject{id}),
      channel.run(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{id}),
      channel.run(RDMA_USER_CM_CMD_NOTIFY, rdma_ucm_notify{id, IBV_EVENT_COMM_EST}),
      channel.refusal(RDMA_USER_CM_CMD_JOIN_MCAST,
                      rdma_ucm_join_mcast{0, 1, id, group.size, 0, group.storage}),
      channel.refusal(RDMA_USER_CM_CMD_JOIN_IP_MCAST,
                      rdma_ucm_join_ip_mcast{0, 1, group.as<sockaddr_in6>(), id}),
      channel.refusal(RDMA_USER_CM_CMD_MIGRATE_ID,
                      rdma_ucm_migrate_id{0, id, static_cast<uint32_t>(channel.fd())}),
      channel.refusal(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{0, id}),
  };
}

TEST_F(CmCommand, AnIdBelongsToItsChannel) {
  const Channel other;
  const uint32_t id = other.create(RDMA_PS_UDP);
  const std::vector<int> foreign = errors_for(channel, id);
  EXPECT_EQ(foreign, std::vector(foreign.size(), EINVAL));
  EXPECT_EQ(errors_for(channel, kNoSuchId), std::vector(foreign.size(), ENOENT));

  must(other.bind(id, Address(ip_address(0))));
  const auto group = other.ask<uint32_t>(
      RDMA_USER_CM_CMD_JOIN_IP_MCAST,
      rdma_ucm_join_ip_mcast{0, 1, Address("239.1.2.3").as<sockaddr_in6>(), id});
  EXPECT_EQ(channel.refusal(RDMA_USER_CM_CMD_LEAVE_MCAST, rdma_ucm_destroy_id{0, group}), EINVAL);
  EXPECT_EQ(other.refusal(RDMA_USER_CM_CMD_LEAVE_MCAST, rdma_ucm_destroy_id{0, group}), 0);
}

TEST_F(CmCommand, AMigrationNamesTheOldChannelAndTakesTheUnreadEvents) {
  const Pair pair;
  must(pair.client.resolve_route(pair.active));
  ASSERT_TRUE(is_readable(pair.client.fd()));
  const auto from = [&](int fd) {
    return rdma_ucm_migrate_id{0, pair.active, static_cast<uint32_t>(fd)};
  };
  EXPECT_EQ(channel.refusal(RDMA_USER_CM_CMD_MIGRATE_ID, from(-1)), ENOENT);
  EXPECT_EQ(channel.refusal(RDMA_USER_CM_CMD_MIGRATE_ID, from(STDERR_FILENO)), EINVAL);
  EXPECT_EQ(channel.refusal(RDMA_USER_CM_CMD_MIGRATE_ID, from(pair.server.fd())), EINVAL);
  EXPECT_EQ(channel.ask<uint32_t>(RDMA_USER_CM_CMD_MIGRATE_ID, from(pair.client.fd())), 1);
  EXPECT_FALSE(is_readable(pair.client.fd(), kQuietTime));
  channel.expect(kRouteResolved);
  EXPECT_EQ(pair.connect(), EINVAL);
  EXPECT_EQ(channel.destroy(pair.active), 2);
}

TEST_F(CmCommand, AnAddressMustHaveItsFamilysSize) {
  const uint32_t id = channel.create();
  const Address good(ip_address(0));
  Address too_long = good;
  ++too_long.size;
  Address unix_domain = good;
  unix_domain.storage.ss_family = AF_UNIX;
  for (const Address& bad : {too_long, unix_domain, Address()}) {
    EXPECT_EQ(channel.bind(id, bad), EINVAL);
    EXPECT_EQ(channel.resolve(id, {}, bad), EINVAL);
  }
  EXPECT_EQ(channel.resolve(id, too_long, good), EINVAL);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_BIND, rdma_ucm_bind{id, good.size, 1, good.storage}),
            EINVAL);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_RESOLVE_ADDR,
                        rdma_ucm_resolve_addr{id, 1000, 0, good.size, 1, {}, good.storage}),
            EINVAL);
  // The older commands have no room for an AF_IB address.
  const auto ib = ib_address(0, 0).as<sockaddr_in6>();
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, ib, id}), EINVAL);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_RESOLVE_IP,
                        rdma_ucm_resolve_ip{ib, good.as<sockaddr_in6>(), id, 1000}),
            EINVAL);
  EXPECT_EQ(channel.bind(id, good), 0);
  EXPECT_EQ(channel.bind(id, good), EINVAL);
  EXPECT_EQ(channel.resolve(id, {}, Address("::1")), EINVAL);
}

TEST_F(CmCommand, TheOlderCommandsBindResolveAndDescribeARoute) {
  const uint32_t id = channel.create();
  must(channel.run(RDMA_USER_CM_CMD_BIND_IP,
                   rdma_ucm_bind_ip{0, Address(ip_address(1)).as<sockaddr_in6>(), id}));
  rdma_ucm_query_route_resp route = channel.route(id);
  const auto context = open_device(device_name(1));
  EXPECT_EQ(route.node_guid, ibv_get_device_guid(context->device));
  EXPECT_EQ(route.ibdev_index, ibv_get_device_index(context->device));
  EXPECT_EQ(route.ibdev_index, channel.addresses(id).ibdev_index);
  EXPECT_EQ(route.port_num, kPort);
  EXPECT_EQ(route.num_paths, 0);
  EXPECT_EQ(route.dst_addr.sin6_family, AF_INET);
  EXPECT_TRUE(same_gid(route.ib_route[0].sgid, gid_of(ip_address(1))));
  EXPECT_TRUE(same_gid(route.ib_route[0].dgid, gid_of("0.0.0.0")));
  EXPECT_EQ(route.ib_route[0].pkey, 0xffff);

  must(channel.set_option(id, RDMA_OPTION_ID_TOS, uint8_t{0x68}));
  must(channel.set_option(id, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{12}));
  must(channel.run(
      RDMA_USER_CM_CMD_RESOLVE_IP,
      rdma_ucm_resolve_ip{{}, Address(ip_address(0), 7000).as<sockaddr_in6>(), id, 20000}));
  channel.expect(kAddressResolved);
  must(channel.resolve_route(id));
  channel.expect(kRouteResolved);
  route = channel.route(id);
  const ib_user_path_rec& path = route.ib_route[0];
  EXPECT_EQ(route.num_paths, 1);
  EXPECT_EQ(ntohs(route.dst_addr.sin6_port), 7000);
  EXPECT_TRUE(same_gid(path.sgid, gid_of(ip_address(1))));
  EXPECT_TRUE(same_gid(path.dgid, gid_of(ip_address(0))));
  EXPECT_EQ(ntohl(path.flow_label), (channel.port(id) * 31 + 7000) & 0xfffff);
  EXPECT_EQ(path.mtu, IBV_MTU_4096);
  EXPECT_EQ(path.mtu_selector, 2);
  EXPECT_EQ(path.hop_limit, 64);
  EXPECT_EQ(path.traffic_class, 0x68);
  EXPECT_EQ(path.sl, 0) << "there is no VLAN";
  EXPECT_EQ(path.packet_life_time, 11);
  EXPECT_EQ(path.reversible, 1);
}

TEST_F(CmCommand, AnIdWithoutADeviceHasAddressesButNoGids) {
  const uint32_t id = channel.create();
  EXPECT_EQ(channel.addresses(id).src_size, 0);
  must(channel.bind(id, Address("::")));
  const rdma_ucm_query_addr_resp addresses = channel.addresses(id);
  EXPECT_EQ(addresses.node_guid, 0);
  EXPECT_EQ(addresses.src_size, sizeof(sockaddr_in6));
  EXPECT_EQ(addresses.dst_size, sizeof(sockaddr_in6));
  const rdma_ucm_query_addr_resp gids = channel.addresses(id, RDMA_USER_CM_QUERY_GID);
  EXPECT_EQ(gids.src_size, sizeof(sockaddr_ib));
  EXPECT_EQ(service_in(gids.src_addr), RDMA_PS_TCP << 16 | channel.port(id));
  EXPECT_EQ(channel.refusal(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, 99}), ENOSYS);
  EXPECT_EQ(
      channel.refusal(RDMA_USER_CM_CMD_INIT_QP_ATTR, rdma_ucm_init_qp_attr{0, id, IBV_QPS_INIT}),
      EINVAL);
}

TEST_F(CmCommand, AClashWithAWildcardOrLoopbackIsAnUnavailableAddress) {
  const uint32_t specific = bound_to_device();
  const uint16_t port = channel.port(specific);
  EXPECT_EQ(bind_error(Address(ip_address(0), port)), EADDRINUSE);
  EXPECT_EQ(bind_error(Address(ip_address(1), port)), 0);
  EXPECT_EQ(bind_error(Address(ip_address(0), port), RDMA_PS_UDP), 0);
  for (const char* any : {"0.0.0.0", "127.0.0.1", "::", "::1"})
    EXPECT_EQ(bind_error(Address(any, port)), EADDRNOTAVAIL) << any;
  EXPECT_EQ(bind_error(Address(kForeignAddress)), EADDRNOTAVAIL);

  const uint32_t ipv6_only = channel.create();
  must(channel.set_option(ipv6_only, RDMA_OPTION_ID_AFONLY, 1));
  EXPECT_EQ(channel.bind(ipv6_only, Address("::", port)), 0);
}

TEST_F(CmCommand, IdsThatReuseAnAddressCannotListenOnIt) {
  const std::array ids{channel.create(), channel.create(), channel.create()};
  for (const uint32_t id : ids) must(channel.set_option(id, RDMA_OPTION_ID_REUSEADDR, 1));
  must(channel.bind(ids[0], Address(ip_address(0))));
  const Address shared(ip_address(0), channel.port(ids[0]));
  must(channel.bind(ids[1], shared));
  EXPECT_EQ(channel.set_option(ids[0], RDMA_OPTION_ID_REUSEADDR, 0), EINVAL);
  EXPECT_EQ(channel.listen(ids[0]), EADDRINUSE);
  std::ignore = channel.destroy(ids[1]);
  EXPECT_EQ(channel.listen(ids[0]), 0);
  EXPECT_EQ(channel.listen(ids[0]), EINVAL);
  EXPECT_EQ(channel.bind(ids[2], shared), EADDRINUSE);
  EXPECT_EQ(channel.set_option(ids[0], RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
  EXPECT_EQ(channel.set_option(ids[0], RDMA_OPTION_ID_AFONLY, 1), EINVAL);
  EXPECT_EQ(channel.run(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{ids[0]}), 0);
}

TEST_F(CmCommand, AnOptionThatIsSetAfterABindCountsForLaterBinds) {
  const uint32_t first = channel.create();
  must(channel.set_option(first, RDMA_OPTION_ID_AFONLY, 0));
  must(channel.bind(first, Address("::")));
  const uint16_t port = channel.port(first);
  EXPECT_EQ(bind_error(Address("0.0.0.0", port)), EADDRNOTAVAIL);
  must(channel.set_option(first, RDMA_OPTION_ID_AFONLY, 1));
  EXPECT_EQ(bind_error(Address("0.0.0.0", port)), 0);

  const uint32_t second = channel.create();
  must(channel.set_option(second, RDMA_OPTION_ID_REUSEADDR, 1));
  EXPECT_EQ(channel.bind(second, Address("::", port)), EADDRNOTAVAIL);
  must(channel.set_option(first, RDMA_OPTION_ID_REUSEADDR, 1));
  EXPECT_EQ(channel.bind(second, Address("::", port)), 0);
}

TEST_F(CmCommand, AnOptionNeedsItsSizeAndItsKindOfId) {
  const uint32_t id = channel.create();
  EXPECT_EQ(channel.set_option(id, RDMA_OPTION_ID_TOS, 0), EINVAL);
  EXPECT_EQ(channel.set_option(id, RDMA_OPTION_ID_ACK_TIMEOUT, 0), EINVAL);
  EXPECT_EQ(channel.set_option(id, RDMA_OPTION_ID_REUSEADDR, uint8_t{1}), EINVAL);
  EXPECT_EQ(channel.set_option(id, RDMA_OPTION_ID_AFONLY, uint64_t{1}), EINVAL);
  EXPECT_EQ(channel.set_option(id, 9, 0), ENOSYS);
  EXPECT_EQ(channel.set_option(id, 9, 0, RDMA_OPTION_IB), ENOSYS);
  EXPECT_EQ(channel.set_option(id, RDMA_OPTION_ID_TOS, uint8_t{0}, 9), ENOSYS);
  EXPECT_EQ(
      channel.run(RDMA_USER_CM_CMD_SET_OPTION,
                  rdma_ucm_set_option{0, id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, UINT32_MAX}),
      EINVAL);
  const auto timeout_error = [&](uint32_t other) {
    return channel.set_option(other, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{14});
  };
  EXPECT_EQ(timeout_error(channel.create(RDMA_PS_UDP)), EINVAL);
  EXPECT_EQ(timeout_error(channel.create(RDMA_PS_IB, IBV_QPT_XRC_RECV)), EINVAL);
  EXPECT_EQ(timeout_error(channel.create(RDMA_PS_IB, IBV_QPT_XRC_SEND)), 0);
}

TEST_F(CmCommand, ARouteNeedsAResolvedAddressAndATimeout) {
  EXPECT_EQ(channel.resolve_route(bound_to_device()), EINVAL);
  const Pair pair;
  EXPECT_EQ(pair.connect(), EINVAL);
  EXPECT_EQ(pair.client.resolve_route(pair.active, 0), EINVAL);
  pair.find_route();
  EXPECT_EQ(pair.client.resolve_route(pair.active), EINVAL);
  EXPECT_EQ(pair.client.listen(pair.active), EINVAL);
}

TEST_F(CmCommand, AnAddressThatNobodyAnswersLeavesTheIdWithoutADevice) {
  auto silent = Address(ip_address(0)).as<sockaddr_in>();
  silent.sin_addr.s_addr ^= htonl(0x40);
  const uint32_t id = channel.create();
  must(channel.resolve(id, {}, Address::of(silent), 1));
  EXPECT_EQ(static_cast<int>(channel.expect(kAddressError).status), -ETIMEDOUT);
  const rdma_ucm_query_addr_resp addresses = channel.addresses(id);
  EXPECT_EQ(addresses.node_guid, 0);
  EXPECT_EQ(Address::of(addresses.src_addr).as<sockaddr_in>().sin_addr.s_addr, INADDR_ANY);
  must(channel.resolve(id, {}, Address(ip_address(1))));
  channel.expect(kAddressResolved);
}

TEST_F(CmCommand, AnIpv6SourceChoosesTheFlowLabel) {
  const auto address_on = [](int device, uint32_t flow) {
    sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_flowinfo = htonl(flow)};
    std::memcpy(&address.sin6_addr, Device(device_name(device)).gid(kIpv6).raw, sizeof(in6_addr));
    return Address::of(address);
  };
  const uint32_t id = channel.create();
  must(channel.resolve(id, address_on(1, 0x12345), address_on(0, 0)));
  channel.expect(kAddressResolved);
  must(channel.resolve_route(id));
  channel.expect(kRouteResolved);
  EXPECT_EQ(ntohl(channel.route(id).ib_route[0].flow_label), 0x12345);
}

TEST_F(CmCommand, AProgramsOwnPathIsUsedForItsConnection) {
  const Pair model;
  model.find_route();
  ib_path_rec_data path = model.client
                              .ask<Paths>(RDMA_USER_CM_CMD_QUERY,
                                          rdma_ucm_query{0, model.active, RDMA_USER_CM_QUERY_PATH})
                              .first;
  constexpr size_t kTrafficClass = 48;
  constexpr size_t kMtu = 54;
  auto* record = reinterpret_cast<uint8_t*>(path.path_rec);
  record[kTrafficClass] = 0x48;
  record[kMtu] = 0x80 | IBV_MTU_512;

  Pair pair;
  const auto set = [&](const auto& paths) {
    return pair.client.set_option(pair.active, RDMA_OPTION_IB_PATH, paths, RDMA_OPTION_IB);
  };
  const ib_path_rec_data alternate{.flags = 0x04};
  EXPECT_EQ(set(alternate), EINVAL);
  EXPECT_EQ(set(std::pair(path, 0)), EINVAL);
  EXPECT_EQ(channel.set_option(bound_to_device(), RDMA_OPTION_IB_PATH, path, RDMA_OPTION_IB),
            EINVAL);
  must(set(std::array{alternate, path}));
  pair.client.expect(kRouteResolved);
  EXPECT_EQ(set(path), EINVAL);

  must(pair.connect());
  const ib_user_path_rec arrived =
      pair.server.route(pair.server.expect(kConnectRequest).id).ib_route[0];
  EXPECT_EQ(arrived.traffic_class, 0x48);
  EXPECT_EQ(arrived.mtu, IBV_MTU_512);
}

TEST_F(CmCommand, AnAfIbWildcardTakesAPortInTheSpaceOfItsServiceId) {
  constexpr uint64_t kTcp = RDMA_PS_TCP << 16;
  constexpr uint64_t kSpaceMask = ~uint64_t{0xffff};
  const uint32_t id = channel.create(RDMA_PS_IB, IBV_QPT_RC);
  must(channel.bind(id, ib_address(kTcp, kSpaceMask)));
  const rdma_ucm_query_addr_resp bound = channel.addresses(id);
  EXPECT_EQ(bound.src_size, sizeof(sockaddr_ib));
  const uint64_t service = service_in(bound.src_addr);
  EXPECT_EQ(service & kSpaceMask, kTcp);
  EXPECT_EQ(bind_error(Address("0.0.0.0", service)), EADDRNOTAVAIL);
  EXPECT_EQ(channel.listen(id), 0);

  EXPECT_EQ(bind_error(ib_address(kTcp, kSpaceMask), RDMA_PS_UDP), EPROTONOSUPPORT);
  EXPECT_EQ(bind_error(ib_address(0, 0), RDMA_PS_UDP), 0);
}

TEST_F(CmCommand, AnAfIbAddressResolvesButHasNoRouteOnRoce) {
  const Address target = ib_address(RDMA_PS_TCP << 16 | 7000, UINT64_MAX, gid_of(ip_address(0)));
  EXPECT_EQ(bind_error(target), ENODEV);
  const in6_addr far_away = Address("2001:db8:99::1").as<sockaddr_in6>().sin6_addr;
  EXPECT_EQ(channel.resolve(channel.create(), {}, ib_address(0, 0, far_away)), ENODEV);
  const uint32_t id = channel.create();
  must(channel.resolve(id, {}, target));
  channel.expect(kAddressResolved);
  EXPECT_NE(channel.addresses(id).node_guid, 0);
  EXPECT_EQ(channel.resolve_route(id), ENODEV);
}

TEST_F(CmCommand, ThePortSpaceOfIpoibIsNotForRoce) {
  EXPECT_EQ(channel.refusal(RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{1, 0, 0x999}), EINVAL);
  EXPECT_EQ(bind_error(Address(ip_address(0)), RDMA_PS_IPOIB), EINVAL);
  must(channel.resolve(channel.create(RDMA_PS_IPOIB), {}, Address(ip_address(0))));
  EXPECT_EQ(static_cast<int>(channel.expect(kAddressError).status), -EINVAL);
}

TEST_F(CmCommand, AJoinNeedsADatagramIdOnADeviceAndAGroup) {
  const Address group("239.1.2.3");
  const auto join_error = [&](uint32_t id, const Address& address, uint16_t flags = 0) {
    return channel.refusal(RDMA_USER_CM_CMD_JOIN_MCAST,
                           rdma_ucm_join_mcast{0, 1, id, address.size, flags, address.storage});
  };
  const uint32_t id = bound_to_device(RDMA_PS_UDP);
  Address too_long = group;
  ++too_long.size;
  EXPECT_EQ(join_error(bound_to_device(RDMA_PS_TCP), group), EINVAL);
  EXPECT_EQ(join_error(channel.create(RDMA_PS_UDP), group), EINVAL);
  EXPECT_EQ(join_error(id, Address("0.0.0.0")), EINVAL);
  EXPECT_EQ(join_error(id, too_long), EINVAL);
  EXPECT_EQ(join_error(id, group, RDMA_MC_JOIN_FLAG_RESERVED), EINVAL);

  const auto number = channel.ask<uint32_t>(
      RDMA_USER_CM_CMD_JOIN_IP_MCAST, rdma_ucm_join_ip_mcast{0, 77, group.as<sockaddr_in6>(), id});
  const rdma_ucm_event_resp joined = channel.expect(kMulticastJoin);
  EXPECT_EQ(joined.uid, 77);
  EXPECT_EQ(joined.id, number);
  EXPECT_EQ(joined.param.ud.qp_num, 0xffffff);
  EXPECT_TRUE(same_gid(joined.param.ud.ah_attr.grh.dgid, gid_of("239.1.2.3")));
  EXPECT_EQ(channel.ask<uint32_t>(RDMA_USER_CM_CMD_LEAVE_MCAST, rdma_ucm_destroy_id{0, number}), 1);
  EXPECT_EQ(channel.destroy(id), 1);
}

/// Those of Linux 6.18, which the headers and the kernel of Debian 12 lack.
struct NewerCmCommand : CmCommand {
  static constexpr uint32_t kResolveIbService = 23;
  static constexpr uint32_t kWriteEvent = 24;
  static constexpr uint32_t kQueryIbService = 3;

  struct WriteEvent {
    uint32_t id;
    uint32_t reserved;
    uint32_t event;
    uint32_t status;
    uint64_t argument;
  };
};

TEST_F(NewerCmCommand, AProgramWritesEventsOfItsOwn) {
  const uint32_t id = channel.create(RDMA_PS_TCP, 0, 55);
  EXPECT_EQ(channel.run(kWriteEvent, WriteEvent{id, 0, kEstablished}), EINVAL);
  EXPECT_EQ(channel.run(kWriteEvent, WriteEvent{kNoSuchId, 0, kUser}), ENOENT);
  for (const Event type : {kUser, kInternal}) {
    must(channel.run(kWriteEvent, WriteEvent{id, 0, type, 7, 0x0102030405060708}));
    const rdma_ucm_event_resp event = channel.expect(type);
    uint64_t argument = 0;
    std::memcpy(&argument, &event.param, sizeof(argument));
    EXPECT_EQ(std::tuple(event.uid, event.id, event.status, argument),
              std::tuple(55, id, 7, 0x0102030405060708));
  }
  EXPECT_EQ(channel.destroy(id), 2);

  Pair pair;
  pair.request();
  EXPECT_EQ(pair.server.run(kWriteEvent, WriteEvent{pair.passive, 0, kUser}), EINVAL);
}

TEST_F(NewerCmCommand, RoceHasNoServiceRecords) {
  using ResolveService = std::array<uint32_t, 22>;
  const uint32_t id = bound_to_device();
  EXPECT_EQ(channel.run(kResolveIbService, ResolveService{channel.create()}), EINVAL);
  EXPECT_EQ(channel.run(kResolveIbService, ResolveService{id}), EOPNOTSUPP);
  EXPECT_EQ(channel.refusal(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, kQueryIbService}, 4),
            ENOSPC);
  EXPECT_EQ(channel.refusal(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, kQueryIbService}),
            ENODATA);
}

}  // namespace
}  // namespace urnic::verbs::raw
