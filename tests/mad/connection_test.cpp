// The connection manager: its exchanges under loss, and its messages against those of Linux's rxe.
#include "harness.h"
#include "mad/cm/connection_manager.h"
#include "support/pcap.h"

namespace urnic::mad::test {
namespace {

using Admission = ConnectionManager::Admission;
using State = Connection::State;

constexpr uint64_t kClientGuid = 0x0000c0fffe000201;
constexpr uint64_t kServerGuid = 0x0000c0fffe000202;
constexpr uint64_t kService = 0x01061c06;
constexpr size_t kBody = 24;

Offer offer(uint32_t qpn, Octets private_data = {}) {
  return {.qpn = wire::Qpn{qpn}, .private_data = std::move(private_data)};
}

/// A port with a program that has one connection at a time.
struct Host : Port {
  Host(Network& network, std::string_view address, uint64_t guid, uint32_t first_id)
      : Port(network, address), manager(agent, {guid, first_id, 15, {}}) {
    manager.listen([this](const ConnectionManager::Owned& request) {
      if (admission != Admission::kTaken) return admission;
      events.emplace_back("request");
      connection = request;
      connection->observe(observer());
      return admission;
    });
  }

  Connection::Observer observer() {
    return [this](const CmEvent& event) {
      constexpr const char* kNames[] = {"reply",       "established",  "rejected",
                                        "unreachable", "disconnected", "exit"};
      events.push_back(kNames[event.kind] +
                       (event.status == 0 ? "" : fmt::format(" {}", event.status)));
      if (!event.private_data.empty()) private_data = event.private_data;
    };
  }
  void connect(const wire::IpAddress& remote, Offer local, Transport transport = Transport::kRc,
               const BroadcastGroup& settings = {}) {
    PathRecord path = PathRecord::between(address, remote, settings);
    path.service_id.set(kService);
    connection = manager.connect({address, remote}, path, transport, std::move(local), observer());
  }
  void await(State state) {
    network.run_until([&] { return connection && connection->state() == state; });
  }

  ConnectionManager manager;
  Admission admission = Admission::kTaken;
  Events events;
  Octets private_data;
  ConnectionManager::Owned connection;
};

struct Pair {
  explicit Pair(Network& network, bool ipv6 = false)
      : network(network),
        client(network, ipv6 ? "2001:db8::1" : "192.0.2.1", kClientGuid, 0x100),
        server(network, ipv6 ? "2001:db8::2" : "192.0.2.2", kServerGuid, 0x200) {}

  void request(Transport transport = Transport::kRc, Offer local = offer(17)) {
    client.connect(server.address, std::move(local), transport);
    server.await(State::kRequestReceived);
  }
  void accept(Offer local = offer(18)) {
    EXPECT_TRUE(server.connection->accept(std::move(local)));
    client.await(State::kReplyReceived);
  }
  void confirm() {
    EXPECT_TRUE(client.connection->confirm());
    server.await(State::kEstablished);
  }
  void establish() {
    request();
    accept();
    confirm();
  }
  /// Each program has seen just these events, and nothing is left once they let go.
  void expect_end(const Events& at_client, const Events& at_server) {
    network.settle();
    EXPECT_EQ(client.events, at_client);
    EXPECT_EQ(server.events, at_server);
    for (Host* host : {&client, &server}) {
      if (host->connection) {
        EXPECT_EQ(host->connection->state(), State::kClosed);
      }
      host->connection.reset();
      EXPECT_EQ(host->manager.size(), 0U);
    }
  }
  void expect_clean_end() {
    expect_end({"reply", "disconnected", "exit"},
               {"request", "established", "disconnected", "exit"});
  }

  Network& network;
  Host client;
  Host server;
};

void each_fault(size_t mads, const std::function<void(Pair&)>& scenario) {
  under_each_fault(mads, [&](Network& network) {
    Pair pair(network);
    scenario(pair);
  });
}

TEST(CmFaults, EitherEndOrBothDisconnect) {
  for (const unsigned ends : {1, 2, 3}) {
    each_fault(ends == 3 ? 7 : 5, [&](Pair& pair) {
      pair.establish();
      const bool by_client = (ends & 1) != 0 && pair.client.connection->disconnect();
      const bool by_server = (ends & 2) != 0 && pair.server.connection->disconnect();
      EXPECT_EQ(by_client + 2U * by_server, ends);
      pair.expect_clean_end();
    });
  }
}

TEST(CmFaults, AnOwnerThatLetsGoDisconnectsItsPeer) {
  each_fault(5, [](Pair& pair) {
    pair.establish();
    pair.client.connection.reset();
    pair.expect_end({"reply"}, {"request", "established", "disconnected", "exit"});
  });
}

TEST(CmFaults, TheServerRejects) {
  each_fault(2, [](Pair& pair) {
    pair.request();
    EXPECT_TRUE(pair.server.connection->reject(28));
    pair.expect_end({"rejected 28"}, {"request"});
  });
}

TEST(CmFaults, TheClientRejectsTheReply) {
  each_fault(3, [](Pair& pair) {
    pair.request();
    pair.accept();
    EXPECT_TRUE(pair.client.connection->reject(28));
    pair.expect_end({"reply"}, {"request", "rejected 28", "exit"});
  });
}

TEST(CmFaults, NobodyListens) {
  for (const Transport transport : {Transport::kRc, Transport::kUd}) {
    each_fault(2, [&](Pair& pair) {
      pair.server.admission = Admission::kNoListener;
      pair.client.connect(pair.server.address, offer(17), transport);
      pair.expect_end({transport == Transport::kRc ? "rejected 8" : "unreachable 1"}, {});
    });
  }
}

TEST(CmFaults, TheClientAbandonsItsConnect) {
  each_fault(4, [](Pair& pair) {
    pair.request();
    pair.client.connection.reset();
    EXPECT_TRUE(pair.server.connection->accept(offer(18)));
    pair.expect_end({}, {"request", "rejected 4", "exit"});
  });
}

TEST(CmFaults, TheServerLetsGoWhileTheRtuIsOnItsWay) {
  each_fault(5, [](Pair& pair) {
    pair.request();
    pair.accept();
    EXPECT_TRUE(pair.client.connection->confirm());
    pair.server.connection.reset();
    pair.expect_end({"reply", "rejected 28", "exit"}, {"request"});
  });
}

TEST(CmFaults, ASlowAcceptorOutlastsTheRetries) {
  each_fault(69, [](Pair& pair) {
    pair.request();
    pair.network.wait(150s);
    pair.accept();
    pair.confirm();
    pair.client.connection->disconnect();
    pair.expect_clean_end();
  });
}

TEST(CmFaults, SidrIsAccepted) {
  each_fault(2, [](Pair& pair) {
    pair.request(Transport::kUd);
    EXPECT_TRUE(pair.server.connection->accept({.qpn = wire::Qpn{18}, .qkey = 0x01234567}));
    pair.client.await(State::kClosed);
    EXPECT_EQ(pair.client.connection->remote().qpn, wire::Qpn{18});
    EXPECT_EQ(pair.client.connection->remote().qkey, 0x01234567U);
    pair.expect_end({"established"}, {"request"});
  });
}

TEST(CmFaults, SidrIsRejected) {
  each_fault(2, [](Pair& pair) {
    pair.request(Transport::kUd);
    EXPECT_TRUE(pair.server.connection->reject(28));
    pair.expect_end({"unreachable 2"}, {"request"});
  });
}

struct Cm : testing::Test {
  Network network;
  Pair pair{network};
  Host& client = pair.client;
  Host& server = pair.server;
  const std::string timed_out = fmt::format(" {}", -ETIMEDOUT);
};

TEST_F(Cm, ARequestToASilentPeerIsSentSixteenTimes) {
  network.is_down = true;
  client.connect(server.address, offer(17));
  pair.expect_end({"unreachable" + timed_out}, {});
  EXPECT_EQ(network.sent.size(), 16U);
  EXPECT_EQ(network.clock.now(), 16 * (4096ms + 2 * 256ms));
}

TEST_F(Cm, AReplyToASilentPeerTimesOut) {
  pair.request();
  network.is_down = true;
  server.connection->accept(offer(18));
  pair.expect_end({"unreachable" + timed_out}, {"request", "unreachable" + timed_out});
}

TEST_F(Cm, ADisconnectFromASilentPeerTimesOut) {
  pair.establish();
  network.is_down = true;
  client.connection->disconnect();
  network.settle();
  EXPECT_EQ(client.events, (Events{"reply", "disconnected" + timed_out, "exit"}));
}

TEST_F(Cm, ADisconnectThatOvertakesTheReplyRefusesTheRequest) {
  network.fault = {Fault::kLose, 1};
  pair.request();
  server.connection->accept(offer(18));
  server.connection->disconnect();
  pair.expect_end({"rejected 28"}, {"request", "disconnected", "exit"});
}

TEST_F(Cm, DataStandsInForALostRtu) {
  network.fault = {Fault::kLose, 2};
  pair.request();
  pair.accept();
  client.connection->confirm();
  EXPECT_TRUE(server.connection->establish());
  network.settle();
  EXPECT_EQ(server.events, (Events{"request", "established"}));
  EXPECT_EQ(network.sent.size(), 3U);
}

TEST_F(Cm, AnRtuLostAfterAnMraCostsOnlyOneTimeout) {
  pair.request();
  network.fault = {Fault::kRepeat, network.sent.size()};
  pair.accept();
  network.deliver();
  EXPECT_EQ(network.count({16, 2, cm::Mra::kAttribute}), 1U);
  network.fault = {Fault::kLose, network.sent.size()};
  EXPECT_TRUE(client.connection->confirm());
  network.wait(5s);
  EXPECT_EQ(server.connection->state(), State::kEstablished);
}

TEST_F(Cm, AnAcceptorThatNeverDecidesIsGivenUpOn) {
  pair.request();
  network.wait(16min);
  EXPECT_EQ(client.events, Events{});
  network.wait(2min);
  EXPECT_EQ(client.events, Events{"unreachable" + timed_out});
}

TEST_F(Cm, ABusyListenerIsAskedAgain) {
  server.admission = Admission::kBusy;
  client.connect(server.address, offer(17));
  network.deliver();
  EXPECT_EQ(server.manager.size(), 0U);
  server.admission = Admission::kTaken;
  server.await(State::kRequestReceived);
  EXPECT_EQ(network.sent.size(), 2U);
}

TEST_F(Cm, AFloodOfRequestsIsBoundedAndThenForgotten) {
  client.connect(server.address, offer(17));
  Octets request = network.sent.at(0);
  client.connection.reset();
  network.settle();
  network.is_recording = false;
  size_t taken = 0;
  // Letting go of a request rejects it, and the rejection is kept in case the request is repeated.
  server.manager.listen([&](const auto& /*request*/) { return ++taken, Admission::kTaken; });
  server.connection.reset();
  network.settle();
  for (uint32_t id = 1; id <= ConnectionManager::kMaxConnections + 10; ++id) {
    put(request, kBody, 4, id);
    server.receive(client.address, request);
  }
  EXPECT_EQ(taken, ConnectionManager::kMaxConnections);
  EXPECT_EQ(server.manager.size(), ConnectionManager::kMaxConnections);
  network.settle();
  EXPECT_EQ(server.manager.size(), 0U);
}

TEST_F(Cm, AHundredReconnectsNeedNoPause) {
  for (int round = 0; round < 100; ++round) {
    pair.establish();
    client.connection->disconnect();
    network.deliver();
  }
  EXPECT_EQ(std::ranges::count(server.events, "established"), 100);
  EXPECT_EQ(network.clock.now(), 0s);
}

TEST(CmFaults, ARestartedClientConnectsAtTheSecondTry) {
  each_fault(10, [](Pair& pair) {
    pair.establish();
    const ConnectionManager::Owned stale = pair.server.connection;
    Host restarted(pair.network, "192.0.2.1", kClientGuid, 0x900);
    restarted.connect(pair.server.address, offer(17));
    restarted.await(State::kClosed);
    restarted.connect(pair.server.address, offer(17));
    pair.server.await(State::kRequestReceived);
    pair.server.connection->accept(offer(19));
    restarted.await(State::kReplyReceived);
    restarted.connection->confirm();
    pair.network.settle();
    EXPECT_EQ(restarted.events, (Events{"rejected 10", "reply"}));
    EXPECT_EQ(pair.server.connection->state(), State::kEstablished);
    EXPECT_EQ(stale->state(), State::kClosed);
    EXPECT_EQ(std::ranges::count(pair.server.events, "disconnected"), 1);
    // What the hosts send as they go is no part of the scenario.
    pair.network.is_recording = false;
  });
}

TEST_F(Cm, PrivateDataIsCutToItsFieldAndArrivesWhole) {
  const Octets plenty(300, 7);
  pair.request(Transport::kRc, offer(17, plenty));
  EXPECT_EQ(server.connection->remote().private_data, Octets(92, 7));
  pair.accept(offer(18, plenty));
  EXPECT_EQ(client.private_data, Octets(196, 7));
  client.connection->reject(28, Octets{9});
  network.settle();
  Octets padded(148);
  padded[0] = 9;
  EXPECT_EQ(server.private_data, padded);

  pair.request(Transport::kUd, offer(17, plenty));
  EXPECT_EQ(server.connection->remote().private_data, Octets(216, 7));
  server.connection->accept(offer(18, plenty));
  network.settle();
  EXPECT_EQ(client.private_data, Octets(136, 7));
}

TEST_F(Cm, RetryCountsAboveSevenMeanSeven) {
  pair.request(Transport::kRc, {.qpn = wire::Qpn{17}, .retry_count = 10, .rnr_retry_count = 8});
  pair.accept({.qpn = wire::Qpn{18}, .rnr_retry_count = 8});
  EXPECT_EQ(server.connection->remote().retry_count, 7);
  EXPECT_EQ(server.connection->remote().rnr_retry_count, 7);
  EXPECT_EQ(client.connection->remote().retry_count, 7);
  EXPECT_EQ(client.connection->remote().rnr_retry_count, 7);
}

TEST_F(Cm, XrcCarriesItsQpInTheEecnField) {
  pair.request(Transport::kXrc);
  pair.accept();
  expect_fields(network.sent[0], kBody, {{43, 1, 20 << 3 | 3 << 1}, {51, 1, 0xf1}});
  expect_fields(network.sent[1], kBody, {{12, 3, 0}, {16, 3, 18}});
  EXPECT_EQ(server.connection->transport(), Transport::kXrc);
  EXPECT_EQ(client.connection->remote().qpn, wire::Qpn{18});
}

TEST_F(Cm, MessagesHaveTheStandardLayout) {
  client.connect(server.address,
                 {wire::Qpn{0x111213}, wire::Psn(0x212223), 0, 3, 4, 5, 6, true, true, {0xaa}},
                 Transport::kUc, {2, 0xabcde, 33, 0x68, 3, 16, 18});
  network.wait(7s);
  pair.accept({wire::Qpn{0x313233}, wire::Psn(0x414243), 0, 8, 9, 0, 2, true, true, {0xbb}});
  pair.confirm();
  client.connection->disconnect();
  network.deliver();

  const std::vector<Octets>& sent = network.sent;
  ASSERT_EQ(sent.size(), 7U);
  const uint64_t first = get(sent[0], 8, 8);
  const uint64_t second = get(sent[5], 8, 8);
  EXPECT_NE(first, second);
  constexpr uint16_t kAttributes[] = {0x10, 0x10, 0x11, 0x13, 0x14, 0x15, 0x16};
  for (size_t i = 0; i < sent.size(); ++i) {
    expect_fields(sent[i], 0,
                  {{0, 4, 0x01070203}, {8, 8, i < 5 ? first : second}, {16, 2, kAttributes[i]}});
  }
  // clang-format off
  expect_fields(sent[0], kBody, {
      {0, 4, 0x100}, {8, 8, kService}, {16, 8, kClientGuid}, {32, 3, 0x111213}, {35, 1, 3},
      {39, 1, 4}, {43, 1, 20 << 3 | 1 << 1 | 1}, {44, 3, 0x212223}, {47, 1, 20 << 3 | 5},
      {48, 2, 0xffff}, {50, 1, 0x36}, {51, 1, 0xf8}, {52, 4, 0xffffffff}, {64, 8, 0xffffc0000201},
      {80, 8, 0xffffc0000202}, {88, 4, 0xabcde010}, {92, 1, 0x68}, {93, 1, 33}, {94, 1, 0x20},
      {95, 1, 19 << 3}, {96, 8, 0}, {140, 1, 0xaa}});
  expect_fields(sent[3], kBody, {
      {0, 4, 0x200}, {4, 4, 0x100}, {12, 3, 0x313233}, {20, 3, 0x414243}, {24, 1, 8}, {25, 1, 9},
      {26, 1, 15 << 3 | 1}, {27, 1, 2 << 5 | 0x10}, {28, 8, kServerGuid}, {36, 1, 0xbb}});
  // clang-format on
  expect_fields(sent[2], kBody, {{0, 4, 0x200}, {4, 4, 0x100}, {8, 1, 0}, {9, 1, 24 << 3}});
  expect_fields(sent[4], kBody, {{0, 4, 0x100}, {4, 4, 0x200}});
  expect_fields(sent[5], kBody, {{0, 4, 0x100}, {4, 4, 0x200}, {8, 3, 0x313233}});
  expect_fields(sent[6], kBody, {{0, 4, 0x200}, {4, 4, 0x100}});
}

TEST_F(Cm, AnAbandonedConnectNamesItsGuid) {
  pair.request();
  client.connection->reject(4, Octets{0xcc});
  expect_fields(network.sent.back(), kBody,
                {{0, 4, 0x100}, {9, 1, 8 << 1}, {10, 2, 4}, {12, 8, kClientGuid}, {84, 1, 0xcc}});
}

/// The CM's MADs in a capture. Each ends just before its frame's ICRC.
std::vector<Octets> captured(const std::string& name) {
  std::vector<Octets> mads;
  for (const Octets& frame : urnic::test::read_capture(name)) {
    if (frame.size() < 322) continue;
    const Octets mad(frame.end() - 260, frame.end() - 4);
    if (get(mad, 0, 4) == 0x01070203) mads.push_back(mad);
  }
  return mads;
}

TEST_F(Cm, ARequestThatCannotBeServedIsRejectedWithItsReason) {
  const std::pair<Field, uint16_t> kCases[] = {{{2, 1, 3}, 31},
                                               {{kBody + 43, 1, 2 << 1}, 9},
                                               {{kBody + 43, 1, 3 << 1}, 9},
                                               {{kBody + 71, 1, 9}, 12},
                                               {{kBody + 87, 1, 9}, 12},
                                               {{kBody + 50, 1, 0x00}, 26},
                                               {{kBody + 50, 1, 0x60}, 26}};
  for (const auto& [field, reason] : kCases) {
    Octets request = captured("cm-rping").at(0);
    put(request, field.offset, field.size, field.value);
    network.sent.clear();
    server.receive(client.address, request);
    ASSERT_EQ(network.sent.size(), 1U) << field.offset;
    expect_fields(network.sent[0], 0, {{16, 2, 0x12}, {kBody + 10, 2, reason}});
  }
  EXPECT_EQ(server.manager.size(), 0U);
}

TEST(CmReplay, WeServeRxeAsRxeDoes) {
  for (const bool ipv6 : {false, true}) {
    const std::vector<Octets> mads = captured(ipv6 ? "cm-rping-ipv6" : "cm-rping");
    ASSERT_EQ(mads.size(), 5U);
    Network network;
    Host server(network, ipv6 ? "2001:db8::2" : "192.0.2.2", kServerGuid, get(mads[1], kBody, 4));
    const wire::IpAddress rxe = ip(ipv6 ? "2001:db8::1" : "192.0.2.1");
    server.receive(rxe, mads[0]);
    ASSERT_TRUE(server.connection);
    EXPECT_EQ(server.connection->remote().qpn, wire::Qpn{ipv6 ? 0x1dU : 0x1cU});
    EXPECT_EQ(server.connection->remote().starting_psn.value(), ipv6 ? 0x0c228eU : 0xcf0af8U);
    EXPECT_EQ(server.connection->path().service_id.get(), kService);
    EXPECT_EQ(server.connection->path().mtu.value(), 3);
    EXPECT_EQ(server.connection->ack_timeout(), 19);
    server.connection->accept(
        {wire::Qpn{ipv6 ? 0x20U : 0x1fU}, wire::Psn(ipv6 ? 0x0e13ad : 0x017b25), 0, 1, 1, 0, 7});
    server.receive(rxe, mads[2]);
    Octets for_another_qp = mads[3];
    put(for_another_qp, kBody + 8, 3, 0x99);
    server.receive(rxe, for_another_qp);
    EXPECT_EQ(server.connection->state(), State::kEstablished);
    server.receive(rxe, mads[3]);
    EXPECT_EQ(server.events, (Events{"request", "established", "disconnected"}));
    EXPECT_EQ(network.sent, (std::vector{mads[1], mads[4]}));
  }
}

TEST(CmReplay, WeConnectToRxe) {
  const std::vector<Octets> mads = captured("cm-rping");
  Network network;
  Host client(network, "192.0.2.1", kClientGuid, 0x8e7996a3);
  client.connect(ip("192.0.2.2"), offer(0x1c));
  client.receive(ip("192.0.2.3"), mads.at(1));
  EXPECT_EQ(client.events, Events{}) << "only the peer may answer";
  client.receive(ip("192.0.2.2"), mads.at(1));
  EXPECT_EQ(client.connection->remote().starting_psn.value(), 0x017b25U);
  const auto last_matches = [&](const Octets& mad) {
    return std::equal(mad.begin() + 16, mad.end(), network.sent.back().begin() + 16);
  };
  client.connection->confirm();
  EXPECT_TRUE(last_matches(mads.at(2)));
  client.connection->disconnect();
  EXPECT_TRUE(last_matches(mads.at(3)));
  client.receive(ip("192.0.2.2"), mads.at(4));
  EXPECT_EQ(client.events, (Events{"reply", "disconnected"}));
}

TEST_F(Cm, NoListenerEndsAsItDoesWithRxe) {
  const std::vector<Octets> mads = captured("cm-reject");
  Host active(network, "192.0.2.1", kClientGuid, 0xae7548ad);
  active.connect(server.address, offer(17));
  active.receive(server.address, mads.at(1));
  EXPECT_EQ(active.events, Events{"rejected 8"});

  server.admission = Admission::kNoListener;
  server.receive(active.address, mads.at(0));
  Octets ours = network.sent.back();
  put(ours, kBody, 4, 0);  // a REJ may give its sender's id or not
  EXPECT_EQ(ours, mads.at(1));
}

TEST_F(Cm, SidrMatchesRxeInBothRoles) {
  const std::vector<Octets> mads = captured("cm-sidr-udaddy");
  server.receive(client.address, mads.at(0));
  ASSERT_TRUE(server.connection);
  server.connection->accept({.qpn = wire::Qpn{0x21}, .qkey = 0x01234567});
  EXPECT_EQ(network.sent.back(), mads.at(1));

  Host active(network, "192.0.2.1", kClientGuid, 0x8d7996a3);
  active.connect(server.address, offer(17, {0xaa}), Transport::kUd);
  expect_fields(network.sent.back(), kBody,
                {{0, 4, 0x8d7996a3}, {4, 2, 0xffff}, {8, 8, kService}, {16, 1, 0xaa}});
  active.receive(server.address, mads.at(1));
  EXPECT_EQ(active.events, Events{"established"});
  EXPECT_EQ(active.connection->remote().qpn, wire::Qpn{0x21});
}

TEST(CmIpv6, ConnectsAndDisconnects) {
  Network network;
  Pair pair(network, true);
  pair.establish();
  EXPECT_EQ(pair.server.connection->path().destination, ip("2001:db8::1"));
  pair.server.connection->disconnect();
  pair.expect_clean_end();
}

}  // namespace
}  // namespace urnic::mad::test
