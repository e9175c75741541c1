// The parts of librdmacm and libibumad that no stock program exercises.

#include <fcntl.h>
#include <infiniband/umad.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>

#include "verbs/explanations.h"

namespace urnic::verbs {
namespace {

using EventChannel = std::unique_ptr<rdma_event_channel, decltype(&rdma_destroy_event_channel)>;
using Id = std::unique_ptr<rdma_cm_id, decltype(&rdma_destroy_id)>;

void must_succeed(int result, const char* what = __builtin_FUNCTION(),
                  int line = __builtin_LINE()) {
  if (result != 0) must(errno, what, line);
}

int error_of(int result) { return result == 0 ? 0 : errno; }

EventChannel new_channel() { return {rdma_create_event_channel(), rdma_destroy_event_channel}; }

Id new_id(const EventChannel& channel) {
  rdma_cm_id* id = nullptr;
  must_succeed(rdma_create_id(channel.get(), &id, nullptr, RDMA_PS_TCP));
  return {id, rdma_destroy_id};
}

struct Address {
  Address(const char* ip, uint16_t port) : ipv4{AF_INET, htobe16(port)} {
    addrinfo* found = nullptr;
    const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_family = AF_INET};
    if (::getaddrinfo(ip, nullptr, &hints, &found) != 0) must(EINVAL);
    ipv4.sin_addr = reinterpret_cast<const sockaddr_in*>(found->ai_addr)->sin_addr;
    ::freeaddrinfo(found);
  }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&ipv4); }

  sockaddr_in ipv4;
};

/// An event that has been acknowledged.
struct CmEvent {
  rdma_cm_id* id;
  int status;
  rdma_conn_param parameters;
  Bytes private_data;
};

CmEvent expect_event(const EventChannel& channel, rdma_cm_event_type type) {
  if (!is_readable(channel->fd)) must(ETIMEDOUT);
  rdma_cm_event* event = nullptr;
  must_succeed(rdma_get_cm_event(channel.get(), &event));
  EXPECT_STREQ(rdma_event_str(event->event), rdma_event_str(type));
  const rdma_conn_param& parameters = event->param.conn;
  const auto* data = static_cast<const uint8_t*>(parameters.private_data);
  CmEvent copy{event->id, event->status, parameters, {data, data + parameters.private_data_len}};
  rdma_ack_cm_event(event);
  return copy;
}

ibv_qp_attr attributes_for(const Id& id, ibv_qp_state state) {
  ibv_qp_attr attributes{.qp_state = state};
  int mask = 0;
  must_succeed(rdma_init_qp_attr(id.get(), &attributes, &mask));
  return attributes;
}

/// A wildcard listener, and an id on urnic1 that has resolved the listener's address on urnic0.
struct Cm : testing::Test {
  void SetUp() override {
    must_succeed(rdma_bind_addr(listener.get(), Address("0.0.0.0", 0).get()));
    must_succeed(rdma_listen(listener.get(), 1));
    port = be16toh(rdma_get_src_port(listener.get()));
    must_succeed(rdma_resolve_addr(client.get(), Address(ip_address(1), 0).get(),
                                   Address(ip_address(0), port).get(), 1000));
    expect_event(client_channel, RDMA_CM_EVENT_ADDR_RESOLVED);
  }

  void request(rdma_conn_param parameters = {.qp_num = 0x100}) const {
    must_succeed(rdma_resolve_route(client.get(), 1000));
    expect_event(client_channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    // A QP number that is still in a closing connection would be stale.
    static uint32_t serial = 0;
    parameters.qp_num += serial++ << 12;
    must_succeed(rdma_connect(client.get(), &parameters));
  }

  EventChannel server_channel = new_channel();
  EventChannel client_channel = new_channel();
  Id listener = new_id(server_channel);
  Id client = new_id(client_channel);
  uint16_t port = 0;
};

TEST_F(Cm, EachEndLearnsTheOthersParametersAndOptions) {
  uint8_t tos = 0x68;
  uint8_t timeout = 19;
  must_succeed(rdma_set_option(client.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
  must_succeed(
      rdma_set_option(client.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
  const Bytes greeting = random_bytes(56);
  request({greeting.data(), 56, 2, 8, 0, 5, 6, 0, 0x100});

  const CmEvent asked = expect_event(server_channel, RDMA_CM_EVENT_CONNECT_REQUEST);
  const Id server(asked.id, rdma_destroy_id);
  EXPECT_EQ(asked.private_data, greeting);
  EXPECT_EQ(asked.parameters.responder_resources, 8);
  EXPECT_EQ(asked.parameters.initiator_depth, 2);
  EXPECT_EQ(ibv_get_device_name(server->verbs->device), device_name(0));
  EXPECT_EQ(rdma_get_dst_port(server.get()), rdma_get_src_port(client.get()));
  EXPECT_EQ(attributes_for(server, IBV_QPS_RTR).ah_attr.grh.traffic_class, tos);
  EXPECT_EQ(attributes_for(server, IBV_QPS_RTS).timeout, timeout);
  EXPECT_EQ(attributes_for(server, IBV_QPS_RTS).retry_cnt, 5);
  EXPECT_EQ(attributes_for(server, IBV_QPS_RTS).rnr_retry, 6);

  const Bytes answer = random_bytes(196, 2);
  rdma_conn_param parameters{answer.data(), 196, 8, 2, 0, 0, 3, 0, 0x200};
  must_succeed(rdma_accept(server.get(), &parameters));
  EXPECT_EQ(expect_event(client_channel, RDMA_CM_EVENT_CONNECT_RESPONSE).private_data, answer);
  EXPECT_EQ(attributes_for(client, IBV_QPS_RTR).dest_qp_num, 0x200);
  EXPECT_EQ(attributes_for(client, IBV_QPS_RTS).rnr_retry, 3);
  EXPECT_EQ(attributes_for(client, IBV_QPS_RTS).sq_psn, attributes_for(server, IBV_QPS_RTR).rq_psn);

  // With no RTU, the first data on the QP is what establishes the passive end.
  must_succeed(rdma_notify(server.get(), IBV_EVENT_COMM_EST));
  expect_event(server_channel, RDMA_CM_EVENT_ESTABLISHED);
  must_succeed(rdma_establish(client.get()));
  client.reset();
  expect_event(server_channel, RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(Cm, ARejectionCarriesItsDataInTheWholeField) {
  request();
  const Id server(expect_event(server_channel, RDMA_CM_EVENT_CONNECT_REQUEST).id, rdma_destroy_id);
  must_succeed(rdma_reject(server.get(), "no", 2));
  const CmEvent rejected = expect_event(client_channel, RDMA_CM_EVENT_REJECTED);
  Bytes expected{'n', 'o'};
  expected.resize(148);
  EXPECT_EQ(rejected.status, 28);
  EXPECT_EQ(rejected.private_data, expected);
}

TEST_F(Cm, AWaitingEventMovesWithItsIdAndOnlyThenIsItsChannelReadable) {
  request();
  ASSERT_TRUE(is_readable(server_channel->fd));
  const EventChannel second = new_channel();
  must_succeed(rdma_migrate_id(listener.get(), second.get()));
  EXPECT_FALSE(is_readable(server_channel->fd, kQuietTime));
  rdma_destroy_id(expect_event(second, RDMA_CM_EVENT_CONNECT_REQUEST).id);
  EXPECT_FALSE(is_readable(second->fd, kQuietTime));
  must_succeed(::fcntl(second->fd, F_SETFL, O_NONBLOCK));
  rdma_cm_event* event = nullptr;
  EXPECT_EQ(error_of(rdma_get_cm_event(second.get(), &event)), EAGAIN);
  listener.reset();
}

TEST_F(Cm, AListenerThatGoesRejectsItsUnreadRequests) {
  request();
  ASSERT_TRUE(is_readable(server_channel->fd));
  listener.reset();
  EXPECT_FALSE(is_readable(server_channel->fd, kQuietTime));
  EXPECT_EQ(expect_event(client_channel, RDMA_CM_EVENT_REJECTED).status, 28);
}

TEST_F(Cm, AcceptingAWithdrawnRequestSaysThatThePeerGaveUp) {
  request();
  const Id server(expect_event(server_channel, RDMA_CM_EVENT_CONNECT_REQUEST).id, rdma_destroy_id);
  client.reset();
  // As in Linux, an id has no events until it has accepted.
  for (int tries = 0; urnic("connection").find("request_received") != std::string::npos; ++tries) {
    ASSERT_LT(tries, 1000);
  }
  rdma_conn_param parameters{.qp_num = 0x200};
  EXPECT_EQ(error_of(rdma_accept(server.get(), &parameters)), EINVAL);
  EXPECT_THAT(urnic("events"), testing::ContainsRegex("cannot accept now: it is .*given up"));
}

TEST_F(Cm, ARequestWaitsForABoundIdToListen) {
  listener = new_id(server_channel);
  must_succeed(rdma_bind_addr(listener.get(), Address("0.0.0.0", port).get()));
  request();
  EXPECT_FALSE(is_readable(client_channel->fd, kQuietTime));
  must_succeed(rdma_listen(listener.get(), 1));
  rdma_destroy_id(expect_event(server_channel, RDMA_CM_EVENT_CONNECT_REQUEST).id);
}

TEST_F(Cm, ARequestForABoundIdThatNeverListensIsRejected) {
  listener = new_id(server_channel);
  must_succeed(rdma_bind_addr(listener.get(), Address("0.0.0.0", port).get()));
  request();
  EXPECT_EQ(expect_event(client_channel, RDMA_CM_EVENT_REJECTED).status, 8);
}

/// An open umad file with one agent of a vendor class that has RMPP.
struct MadEnd {
  static constexpr uint8_t kClass = 0x30;
  static constexpr uint8_t kGet = 1;
  static constexpr size_t kHeaderBytes = 40;

  MadEnd(int device, bool serves, uint8_t vendor = 1)
      : oui{2, 0, vendor}, port(umad_open_port(device_name(device).c_str(), kPort)) {
    std::array<long, 16 / sizeof(long)> methods{serves ? 1 << kGet : 0};
    agent = umad_register_oui(port, kClass, 1, oui.data(), methods.data());
    if (port < 0 || agent < 0) must(ENODEV);
  }
  MadEnd(const MadEnd&) = delete;
  MadEnd& operator=(const MadEnd&) = delete;
  ~MadEnd() { umad_close_port(port); }

  static uint8_t* mad_of(Bytes& buffer) {
    return static_cast<uint8_t*>(umad_get_mad(buffer.data()));
  }
  static ib_mad_addr_t& address_of(Bytes& buffer) { return *umad_get_mad_addr(buffer.data()); }

  void ask(const Device& device, GidIndex family, int timeout_ms) const {
    Bytes buffer(umad_size() + 256);
    std::ranges::copy(std::array<uint8_t, 4>{1, kClass, 1, kGet}, mad_of(buffer));
    std::ranges::copy(oui, mad_of(buffer) + kHeaderBytes - oui.size());
    address_of(buffer) = {.qpn = htobe32(1), .grh_present = 1, .gid_index = family};
    const ibv_gid gid = device.gid(family);
    std::ranges::copy(gid.raw, address_of(buffer).gid);
    must_succeed(umad_send(port, agent, buffer.data(), 256, timeout_ms, 0));
  }

  [[nodiscard]] Bytes receive(int length = 256) const {
    Bytes buffer(umad_size() + length);
    EXPECT_EQ(umad_recv(port, buffer.data(), &length, kPatience.count()), agent);
    return buffer;
  }

  std::array<uint8_t, 3> oui;
  int port;
  int agent;
};

using Umad = TwoDevices;

TEST_F(Umad, ProgramsExchangeMadsAndALongAnswerWaitsForABufferThatFits) {
  const MadEnd asker(0, false);
  const MadEnd server(1, true);
  // Linux matches a response to its request only over IPv6.
  asker.ask(remote, kIpv6, kPatience.count());
  Bytes message = server.receive();
  EXPECT_TRUE(std::ranges::equal(MadEnd::address_of(message).gid, local.gid(kIpv6).raw));
  EXPECT_EQ(MadEnd::address_of(message).gid_index, kIpv6);

  constexpr size_t kRmppFlags = 26;
  const Bytes data = random_bytes(3000);
  message.resize(umad_size() + MadEnd::kHeaderBytes);
  message.insert(message.end(), data.begin(), data.end());
  MadEnd::mad_of(message)[3] |= 0x80;
  MadEnd::mad_of(message)[kRmppFlags] = 1;
  const int length = static_cast<int>(MadEnd::kHeaderBytes + data.size());
  must_succeed(umad_send(server.port, server.agent, message.data(), length, 0, 0));

  int needed = 256;
  EXPECT_EQ(umad_recv(asker.port, message.data(), &needed, kPatience.count()), -ENOSPC);
  ASSERT_EQ(needed, length);
  const Bytes answer = asker.receive(needed);
  EXPECT_TRUE(std::ranges::equal(std::span(answer).last(data.size()), data));
}

TEST_F(Umad, VendorsShareAClassAndEachGetsOnlyItsOwnRequests) {
  const MadEnd first(1, true, 1);
  const MadEnd second(1, true, 2);
  const MadEnd asker(0, false, 2);
  asker.ask(remote, kIpv4, 0);
  Bytes request = second.receive();
  EXPECT_EQ(MadEnd::mad_of(request)[MadEnd::kHeaderBytes - 1], 2);
  EXPECT_TRUE(std::ranges::equal(MadEnd::address_of(request).gid, local.gid(kIpv4).raw));
  EXPECT_EQ(MadEnd::address_of(request).gid_index, kIpv4);
  EXPECT_FALSE(is_readable(umad_get_fd(first.port), kQuietTime));
  std::array<uint8_t, 3> no_oui{};
  EXPECT_LT(umad_register_oui(asker.port, MadEnd::kClass, 1, no_oui.data(), nullptr), 0);
}

TEST_F(Umad, ANumberPast32BitsNamesNoPort) {
  EXPECT_EQ(::open("/dev/infiniband/umad4294967296", O_RDWR | O_CLOEXEC), -1);
  EXPECT_EQ(errno, ENOENT);
}

TEST_F(Umad, AnUnansweredRequestComesBackTimedOut) {
  const MadEnd asker(0, false);
  const MadEnd silent(1, true);
  asker.ask(remote, kIpv4, 20);
  EXPECT_EQ(umad_status(asker.receive().data()), ETIMEDOUT);
}

}  // namespace
}  // namespace urnic::verbs
