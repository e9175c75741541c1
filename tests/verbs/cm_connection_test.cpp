// The commands of the rdma_cm device, from a connection's request to its end. The same tests run on
// Linux's own rdma_cm.

#include "verbs/cm_device.h"

namespace urnic::verbs::raw {
namespace {

constexpr uint32_t kInvalidServiceId = 8;
constexpr uint32_t kRejectedByProgram = 28;
constexpr uint32_t kSidrUnsupported = 1;
constexpr uint32_t kSidrRejected = 2;
constexpr uint32_t kVendorOptionNotSupported = 35;
constexpr uint32_t kInitMask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr uint32_t kRtrMask =
    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
constexpr uint32_t kRtsMask = IBV_QP_STATE | IBV_QP_SQ_PSN;
constexpr uint32_t kResponderMask = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr uint32_t kRequesterMask = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

ib_uverbs_qp_attr attributes(const Channel& channel, uint32_t id, ibv_qp_state state) {
  return channel.ask<ib_uverbs_qp_attr>(RDMA_USER_CM_CMD_INIT_QP_ATTR,
                                        rdma_ucm_init_qp_attr{0, id, state});
}

int attributes_error(const Channel& channel, uint32_t id, uint32_t state) {
  return channel.refusal(RDMA_USER_CM_CMD_INIT_QP_ATTR, rdma_ucm_init_qp_attr{0, id, state});
}

int notify(const Channel& channel, uint32_t id, ibv_event_type event) {
  return channel.run(RDMA_USER_CM_CMD_NOTIFY, rdma_ucm_notify{id, event});
}

int disconnect(const Channel& channel, uint32_t id) {
  return channel.run(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{id});
}

/// The status that ends a request to device 0's IPv4 address, at the port of an id that listens on
/// another address, and in that address's family only.
uint32_t status_with_listener_on(const Address& address, uint16_t space) {
  const Channel channel;
  const uint32_t listener = channel.create(space);
  must(channel.set_option(listener, RDMA_OPTION_ID_AFONLY, 1));
  must(channel.bind(listener, address));
  must(channel.listen(listener));

  const uint32_t active = channel.create(space);
  must(channel.resolve(active, Address(ip_address(1)),
                       Address(ip_address(0), channel.port(listener))));
  channel.expect(kAddressResolved);
  must(channel.resolve_route(active));
  channel.expect(kRouteResolved);
  must(channel.run(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{Pair::parameters(), active}));
  return channel.expect(space == RDMA_PS_UDP ? kUnreachable : kRejected).status;
}

TEST(CmConnection, AListenerOnAnotherAddressOfTheDeviceRejectsTheRequest) {
  sockaddr_in6 own{.sin6_family = AF_INET6};
  std::memcpy(&own.sin6_addr, Device(device_name(0)).gid(kIpv6).raw, sizeof(in6_addr));
  for (const Address& address : {Address::of(own), Address("::")}) {
    EXPECT_EQ(status_with_listener_on(address, RDMA_PS_TCP), kRejectedByProgram);
    EXPECT_EQ(status_with_listener_on(address, RDMA_PS_UDP), kSidrRejected);
  }
}

TEST(CmConnection, AListenerOnAnotherDeviceIsNoListener) {
  EXPECT_EQ(status_with_listener_on(Address(ip_address(1)), RDMA_PS_TCP), kInvalidServiceId);
  EXPECT_EQ(status_with_listener_on(Address(ip_address(1)), RDMA_PS_UDP), kSidrUnsupported);
}

TEST(CmConnection, EachEndGetsTheOthersEceOptions) {
  Pair pair;
  const rdma_ucm_ece asked = pair.request(Pair::parameters(), {0xff0002c9, 0x80001234}).ece;
  EXPECT_EQ(asked.vendor_id, 0x0002c9);
  EXPECT_EQ(asked.attr_mod, 0x80001234);
  must(pair.accept(Pair::parameters(), {0xabcdef, 0x5678}));
  const rdma_ucm_ece answered = pair.client.expect(kConnectResponse).ece;
  EXPECT_EQ(answered.vendor_id, 0xabcdef);
  EXPECT_EQ(answered.attr_mod, 0x5678);
}

TEST(CmConnection, AnOlderLibrarysConnectEndsBeforeTheEceOptions) {
  const Pair pair;
  pair.find_route();
  const rdma_ucm_connect connect{Pair::parameters(), pair.active, 0, {1, 2}};
  const uint16_t old_size = offsetof(rdma_ucm_connect, ece);
  EXPECT_EQ(pair.client.run(RDMA_USER_CM_CMD_CONNECT, connect, 0, old_size - 1), EINVAL);
  EXPECT_EQ(pair.connect({.qp_num = 1, .valid = 0}), EINVAL);
  EXPECT_EQ(pair.connect(Pair::parameters({.private_data_len = 57})), EINVAL);
  must(pair.client.run(RDMA_USER_CM_CMD_CONNECT, connect, 0, old_size));
  const rdma_ucm_event_resp request = pair.server.expect(kConnectRequest);
  EXPECT_EQ(request.ece.vendor_id, 0);
  const rdma_ucm_accept accept{1, Pair::parameters(), request.id};
  EXPECT_EQ(pair.server.run(RDMA_USER_CM_CMD_ACCEPT, accept, 0, offsetof(rdma_ucm_accept, ece) - 1),
            EINVAL);
  EXPECT_EQ(pair.server.run(RDMA_USER_CM_CMD_ACCEPT, accept, 0, offsetof(rdma_ucm_accept, ece)), 0);
}

TEST(CmConnection, OnlyTheRequestAndTheResponseCarryParameters) {
  Pair pair;
  EXPECT_EQ(pair.request(Pair::parameters({.retry_count = 9})).param.conn.retry_count, 7);
  const rdma_ucm_conn_param offer = Pair::parameters({.srq = 1, .rnr_retry_count = 3});
  must(pair.accept(offer));
  const rdma_ucm_conn_param response = pair.client.expect(kConnectResponse).param.conn;
  EXPECT_EQ(
      std::tuple(response.qp_num, response.srq, response.rnr_retry_count, response.retry_count),
      std::tuple(offer.qp_num, 1, 3, 0));
  must(pair.confirm());
  const rdma_ucm_event_resp established = pair.server.expect(kEstablished);
  EXPECT_EQ(established.uid, Pair::kPassiveUid);
  EXPECT_EQ(established.param.conn.qp_num, 0);
  must(disconnect(pair.client, pair.active));
  EXPECT_EQ(pair.server.expect(kDisconnected).param.conn.qp_num, 0);
  must(disconnect(pair.server, pair.passive));
  EXPECT_EQ(pair.client.expect(kDisconnected).param.conn.private_data_len, 0);
}

TEST(CmConnection, AnAcceptThatFailsRejectsTheRequest) {
  for (const rdma_ucm_conn_param& bad :
       {Pair::parameters({.private_data_len = 197}), rdma_ucm_conn_param{.valid = 0}}) {
    Pair pair;
    pair.request();
    EXPECT_EQ(pair.accept(bad), EINVAL);
    EXPECT_EQ(pair.client.expect(kRejected).status, kRejectedByProgram);
    EXPECT_EQ(pair.accept(), EINVAL);
  }
}

TEST(CmConnection, AProgramRejectsForOneOfTwoReasons) {
  Pair pair;
  pair.request();
  const auto reject = [&](uint8_t reason, uint8_t length = 0) {
    return pair.server.run(RDMA_USER_CM_CMD_REJECT, rdma_ucm_reject{pair.passive, length, reason});
  };
  EXPECT_EQ(reject(8), EINVAL);
  EXPECT_EQ(reject(0, 149), EINVAL);
  must(reject(kVendorOptionNotSupported));
  EXPECT_EQ(pair.client.expect(kRejected).status, kVendorOptionNotSupported);
  EXPECT_EQ(reject(0), EINVAL);
  EXPECT_EQ(attributes_error(pair.client, pair.active, IBV_QPS_INIT), EINVAL);
  EXPECT_EQ(disconnect(pair.client, pair.active), 0);
}

TEST(CmConnection, ARejectedResponseBringsNoTimeWaitEvent) {
  Pair pair;
  must(pair.client.set_option(pair.active, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{1}));
  pair.request();
  must(pair.accept());
  pair.client.expect(kConnectResponse);
  must(pair.client.run(RDMA_USER_CM_CMD_REJECT, rdma_ucm_reject{pair.active}));
  pair.server.expect(kRejected);
  EXPECT_FALSE(is_readable(pair.server.fd(), 5 * kQuietTime));
}

TEST(CmConnection, ANotificationNeedsItsState) {
  Pair pair;
  EXPECT_EQ(notify(pair.client, pair.active, IBV_EVENT_COMM_EST), EINVAL);
  EXPECT_EQ(disconnect(pair.client, pair.active), EINVAL);
  pair.request();
  EXPECT_EQ(notify(pair.server, pair.passive, IBV_EVENT_COMM_EST), EINVAL);
  must(pair.accept());
  EXPECT_EQ(notify(pair.server, pair.passive, IBV_EVENT_PATH_MIG), EINVAL);
  EXPECT_EQ(notify(pair.server, pair.passive, IBV_EVENT_QP_FATAL), EINVAL);
  must(notify(pair.server, pair.passive, IBV_EVENT_COMM_EST));
  pair.server.expect(kEstablished);
  EXPECT_EQ(notify(pair.server, pair.passive, IBV_EVENT_COMM_EST), EISCONN);
}

TEST(CmConnection, QpAttributesFollowTheConnectionsState) {
  Pair pair;
  EXPECT_EQ(attributes_error(pair.client, pair.active, IBV_QPS_ERR + 1), EINVAL);
  EXPECT_EQ(attributes(pair.client, pair.active, IBV_QPS_RTS).qp_attr_mask, kInitMask);
  EXPECT_EQ(attributes(pair.client, pair.active, IBV_QPS_INIT).qp_access_flags, 0);

  pair.request(Pair::parameters({.responder_resources = 4, .initiator_depth = 8}));
  EXPECT_EQ(attributes(pair.client, pair.active, IBV_QPS_INIT).qp_access_flags & kRemoteAccess,
            kRemoteAccess);
  EXPECT_EQ(attributes_error(pair.client, pair.active, IBV_QPS_RTR), EINVAL);
  EXPECT_EQ(attributes_error(pair.server, pair.passive, IBV_QPS_ERR), EINVAL);
  EXPECT_EQ(attributes(pair.server, pair.passive, IBV_QPS_RTR).max_dest_rd_atomic, 8);
  EXPECT_EQ(attributes(pair.server, pair.passive, IBV_QPS_RTS).max_rd_atomic, 4);

  must(pair.accept(Pair::parameters({.responder_resources = 2, .initiator_depth = 0})));
  pair.client.expect(kConnectResponse);
  EXPECT_EQ(attributes(pair.server, pair.passive, IBV_QPS_RTR).max_dest_rd_atomic, 2);
  EXPECT_EQ(attributes(pair.server, pair.passive, IBV_QPS_RTS).max_rd_atomic, 0);
  EXPECT_EQ(attributes(pair.client, pair.active, IBV_QPS_RTS).max_rd_atomic, 2);
  EXPECT_EQ(attributes(pair.client, pair.active, IBV_QPS_INIT).qp_access_flags,
            IBV_ACCESS_REMOTE_WRITE);

  must(pair.confirm());
  pair.server.expect(kEstablished);
  must(disconnect(pair.client, pair.active));
  EXPECT_EQ(attributes_error(pair.client, pair.active, IBV_QPS_RTS), EINVAL);
}

TEST(CmConnection, EachQpTypeGetsOnlyItsOwnAttributes) {
  struct Masks {
    uint8_t type;
    uint32_t rtr;
    uint32_t rts;
  };
  const Masks rc{IBV_QPT_RC, kResponderMask, kRequesterMask | IBV_QP_TIMEOUT};
  const Masks uc{IBV_QPT_UC, 0, 0};
  const Masks xrc_send{IBV_QPT_XRC_SEND, 0, kRequesterMask | IBV_QP_TIMEOUT};
  const Masks xrc_receive{IBV_QPT_XRC_RECV, kResponderMask, IBV_QP_TIMEOUT};
  const auto check = [](const Channel& channel, uint32_t id, const Masks& masks) {
    EXPECT_EQ(attributes(channel, id, IBV_QPS_RTR).qp_attr_mask, kRtrMask | masks.rtr)
        << +masks.type;
    EXPECT_EQ(attributes(channel, id, IBV_QPS_RTS).qp_attr_mask, kRtsMask | masks.rts)
        << +masks.type;
  };
  for (const auto& [passive, active] : {std::pair(rc, rc), {uc, uc}, {xrc_receive, xrc_send}}) {
    Pair pair(RDMA_PS_IB, passive.type, active.type);
    pair.establish();
    check(pair.server, pair.passive, passive);
    check(pair.client, pair.active, active);
  }
}

TEST(CmConnection, AnXrcTargetsIdGoesWithoutDisconnecting) {
  Pair pair(RDMA_PS_IB, IBV_QPT_XRC_RECV, IBV_QPT_XRC_SEND);
  pair.establish();
  std::ignore = pair.server.destroy(pair.passive);
  EXPECT_FALSE(is_readable(pair.client.fd(), kQuietTime));
  must(disconnect(pair.client, pair.active));
  EXPECT_EQ(pair.client.expect(kDisconnected).status, 0);
}

TEST(CmConnection, AListenerTakesItsOwnQpTypeOrWithNoneEveryType) {
  const Pair mismatched(RDMA_PS_IB, IBV_QPT_RC, IBV_QPT_UC);
  mismatched.find_route();
  must(mismatched.connect());
  EXPECT_EQ(mismatched.client.expect(kRejected).status, kRejectedByProgram);

  Pair open(RDMA_PS_IB, 0, IBV_QPT_UC);
  open.establish();
  EXPECT_EQ(attributes(open.server, open.passive, IBV_QPS_RTS).qp_attr_mask, kRtsMask);

  const Pair backwards(RDMA_PS_IB, 0, IBV_QPT_XRC_RECV);
  backwards.find_route();
  EXPECT_EQ(backwards.connect(), EINVAL);
}

TEST(CmConnection, ThePassiveEndTakesTheRequestsTrafficClass) {
  Pair pair;
  must(pair.server.set_option(pair.listener, RDMA_OPTION_ID_TOS, uint8_t{0x20}));
  must(pair.client.set_option(pair.active, RDMA_OPTION_ID_TOS, uint8_t{0x68}));
  pair.request();
  EXPECT_EQ(attributes(pair.server, pair.passive, IBV_QPS_RTR).ah_attr.grh.traffic_class, 0x68);
}

TEST(CmConnection, AnAckTimeoutOfZeroIsOnlyThisEnds) {
  Pair pair;
  must(pair.client.set_option(pair.active, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{0}));
  pair.establish();
  EXPECT_EQ(attributes(pair.client, pair.active, IBV_QPS_RTS).timeout, 0);
  EXPECT_GE(attributes(pair.server, pair.passive, IBV_QPS_RTS).timeout, 17);
}

TEST(CmConnection, ADatagramExchangeGivesTheAskerAnAddress) {
  Pair pair(RDMA_PS_UDP);
  const rdma_ucm_ud_param asked = pair.request().param.ud;
  EXPECT_EQ(asked.private_data_len, 180);
  EXPECT_EQ(asked.ah_attr.is_global, 0);
  EXPECT_EQ(pair.server.route(pair.passive).num_paths, 0);
  const rdma_ucm_conn_param offer = Pair::parameters({.qkey = 5});
  must(pair.accept(offer));
  const rdma_ucm_ud_param answer = pair.client.expect(kEstablished).param.ud;
  EXPECT_EQ(answer.qp_num, offer.qp_num);
  EXPECT_EQ(answer.qkey, attributes(pair.client, pair.active, IBV_QPS_INIT).qkey);
  EXPECT_EQ(answer.private_data_len, 136);
  EXPECT_EQ(answer.ah_attr.grh.sgid_index, kIpv4);
  EXPECT_EQ(pair.accept(), EINVAL);
}

TEST(CmConnection, ARejectedDatagramRequestIsUnreachable) {
  Pair pair(RDMA_PS_UDP);
  pair.request();
  must(pair.server.run(RDMA_USER_CM_CMD_REJECT, rdma_ucm_reject{pair.passive, 1, 0, {}, {'n'}}));
  const rdma_ucm_event_resp event = pair.client.expect(kUnreachable);
  EXPECT_EQ(event.status, kSidrRejected);
  EXPECT_EQ(event.param.ud.private_data[0], 'n');
  EXPECT_EQ(event.param.ud.ah_attr.is_global, 0);
}

}  // namespace
}  // namespace urnic::verbs::raw
