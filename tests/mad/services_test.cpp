// QP1's transactions, and the services that run on them: the administrator, its client, the
// counters.
#include "harness.h"
#include "mad/performance.h"
#include "mad/sa/administrator.h"
#include "mad/sa/multicast.h"

namespace urnic::mad::test {
namespace {

constexpr size_t kSaData = 56;
constexpr size_t kPmaData = 64;
constexpr uint64_t kMembership = 1 << 0 | 1 << 1 | 1 << 16;
constexpr Field kDeletes{3, 1, 0x15};

Octets mad_of(uint8_t management_class, uint8_t version, uint8_t method, uint16_t attribute) {
  Octets mad{1, management_class, version, method};
  mad.resize(256);
  put(mad, 16, 2, attribute);
  return mad;
}

Octets sa_mad(uint8_t method, uint16_t attribute, uint64_t mask) {
  Octets mad = mad_of(3, 2, method, attribute);
  put(mad, 48, 8, mask);
  return mad;
}

Octets member_mad(uint8_t method, std::string_view group, const Port& port,
                  uint64_t mask = kMembership, uint8_t join_state = 1) {
  Octets mad = sa_mad(method, 0x38, mask);
  put(mad, kSaData, ip(group));
  put(mad, kSaData + 16, port.address);
  put(mad, kSaData + 48, 1, join_state);
  return mad;
}

Octets with(Octets mad, const Field& field) {
  put(mad, field.offset, field.size, field.value);
  return mad;
}

/// A port with an administrator and counters, and one that uses them.
struct Subnet {
  explicit Subnet(Network& network) : network(network) {}

  /// The one answer to a request.
  Octets ask(const Octets& mad) { return ask(client, mad); }
  Octets ask(Port& from, const Octets& mad) {
    std::vector<Octets> answers;
    const Hold transaction =
        from.agent.request(from.to(server), Message(mad), {1s, 3}, [&](const Received* answer) {
          if (answer != nullptr) answers.push_back(answer->message.bytes);
        });
    network.settle();
    EXPECT_EQ(answers.size(), 1U);
    return answers.at(0);
  }
  uint64_t status_of(const Octets& mad) { return get(ask(mad), 4, 2); }

  Hold join(MulticastClient& through, std::string_view group, bool send_only = false) {
    return through.join(
        {ip(group), send_only, hold_until([this] { events.emplace_back("detached"); }),
         [this](const McMemberRecord& record) {
           events.push_back(fmt::format("joined {:x}", record.qkey.get()));
         },
         [this](std::optional<uint16_t> status) {
           events.push_back(status ? fmt::format("failed {:x}", *status) : "silence");
         }});
  }
  Hold join(std::string_view group = "239.1.2.3") { return join(multicast, group); }

  Network& network;
  Port client{network, "192.0.2.1"};
  Port server{network, "192.0.2.2"};
  Administrator administrator{
      server.agent,
      {.broadcast = {2, 0xabcde, 33, 0x68, 3, 16, 18},
       .known_addresses = [this] { return std::vector{client.address, server.address}; },
       .is_on_link = [](const wire::IpAddress& address) { return address.bytes[12] == 192; }}};
  PortTotals totals;
  PerformanceAgent performance{server.agent, [this] { return totals; }};
  MulticastClient multicast{client.agent, client.to(server), {}};
  Events events;
};

void each_fault(size_t mads, const std::function<void(Subnet&)>& scenario) {
  under_each_fault(mads, [&](Network& network) {
    Subnet subnet(network);
    scenario(subnet);
  });
}

struct Wiring {
  Network wiring;
};
struct Services : testing::Test, Wiring, Subnet {
  Services() : Subnet(wiring) {}
};
using Qp1 = Services;
using Sa = Services;
using Join = Services;
using Pma = Services;

TEST_F(Qp1, WhatIsNotSupportedGetsItsStatus) {
  EXPECT_EQ(status_of(with(mad_of(4, 1, 1, 1), {0, 1, 2})), 0x04U) << "base version";
  EXPECT_EQ(status_of(mad_of(3, 1, 1, 1)), 0x04U) << "class version";
  EXPECT_EQ(status_of(mad_of(9, 1, 1, 1)), 0x0cU) << "class";
  EXPECT_EQ(status_of(mad_of(4, 1, 0x12, 1)), 0x08U) << "method";
  EXPECT_EQ(status_of(mad_of(4, 1, 1, 0x99)), 0x0cU) << "attribute";
  EXPECT_EQ(status_of(mad_of(3, 2, 1, 0x99)), 0x0cU) << "attribute";
  EXPECT_EQ(status_of(mad_of(3, 2, 2, 0x35)), 0x0cU) << "method of an attribute";
  EXPECT_EQ(status_of(with(mad_of(3, 2, 0x14, 0x3a), {26, 1, 1})), 0x08U) << "method, by RMPP";
}

TEST_F(Qp1, StrayResponsesSendsAndTrapsGetNoAnswer) {
  for (const uint8_t method : {0x81, 0x03, 0x05, 0x07}) {
    server.receive(client.address, mad_of(9, 1, method, 1));
  }
  EXPECT_EQ(network.sent.size(), 0U);
}

TEST_F(Qp1, ATransactionIsRetriedAndThenTimesOut) {
  network.is_down = true;
  std::vector<const Received*> answers;
  const Hold transaction =
      client.agent.request(client.to(server), Message(mad_of(4, 1, 1, 1)), {2s, 3},
                           [&](const Received* answer) { answers.push_back(answer); });
  client.receive(ip("192.0.2.9"), with(network.sent[0], {3, 1, 0x81}));
  network.settle();
  EXPECT_EQ(answers, std::vector<const Received*>{nullptr});
  EXPECT_EQ(network.sent, std::vector(4, network.sent[0]));
  EXPECT_EQ(network.clock.now(), 8s);
}

TEST_F(Qp1, ACancelledTransactionHearsNothing) {
  int calls = 0;
  client.agent
      .request(client.to(server), Message(mad_of(4, 1, 1, 1)), {2s, 3},
               [&](const Received* /*answer*/) { ++calls; })
      .reset();
  network.settle();
  EXPECT_EQ(calls, 0);
  EXPECT_EQ(network.sent.size(), 2U);
}

TEST_F(Qp1, AMethodHasOneServiceAtATime) {
  const Agent::Service service{9, 1, Agent::methods_of({1}), [](const Received& /*request*/) {}};
  std::optional<Hold> first = server.agent.serve(service);
  EXPECT_TRUE(first.has_value());
  EXPECT_FALSE(server.agent.serve(service).has_value());
  first.reset();
  EXPECT_TRUE(server.agent.serve(service).has_value());
}

TEST(SaFaults, JoinGetAndLeave) {
  each_fault(6, [](Subnet& subnet) {
    Hold membership = subnet.join();
    subnet.network.settle();
    EXPECT_EQ(subnet.administrator.members().size(), 1U);
    EXPECT_EQ(subnet.status_of(member_mad(1, "239.1.2.3", subnet.client)), 0U);
    membership.reset();
    subnet.network.settle();
    EXPECT_EQ(subnet.events, (Events{"joined 1234567", "detached"}));
    EXPECT_EQ(subnet.administrator.members().size(), 0U);
  });
}

/// Fills the administrator's table, and leaves no trace on the network.
void add_groups(Subnet& subnet, size_t groups) {
  subnet.network.is_recording = false;
  for (size_t i = 0; i < groups; ++i) {
    subnet.server.receive(subnet.client.address,
                          member_mad(2, fmt::format("239.0.0.{}", i), subnet.client));
  }
  subnet.network.is_recording = true;
}

TEST(SaFaults, ALongTableArrivesWhole) {
  // The request, 42 segments, and ACKs for the first, the end of a window and the last.
  each_fault(46, [](Subnet& subnet) {
    add_groups(subnet, 150);
    const Octets table = subnet.ask(sa_mad(0x12, 0x38, 0));
    ASSERT_EQ(table.size(), kSaData + 150 * 56);
    for (size_t i = 0; i < 150; ++i) {
      expect_fields(table, kSaData + i * 56, {{12, 4, 0xef000000 + i}, {36, 2, 0xc000 + i}});
    }
  });
}

TEST_F(Sa, RmppHasTheStandardLayout) {
  add_groups(*this, 4);
  ask(sa_mad(0x12, 0x38, 0));
  ASSERT_EQ(network.sent.size(), 5U);
  // A length counts the 20 bytes of SA header in each segment.
  expect_fields(network.sent[1], 0,
                {{3, 1, 0x92}, {24, 4, 0x0101fb00}, {28, 4, 1}, {32, 4, 264}, {44, 2, 7}});
  expect_fields(network.sent[2], 0, {{3, 1, 0x12}, {24, 4, 0x0102f900}, {28, 4, 1}});
  expect_fields(network.sent[3], 0, {{24, 4, 0x0101fd00}, {28, 4, 2}, {32, 4, 44}});
  expect_fields(network.sent[4], 0, {{25, 1, 2}, {28, 4, 2}});
}

TEST_F(Sa, AnEmptyTableIsNoErrorButAnEmptyGetIs) {
  const Octets table = ask(sa_mad(0x12, 0x38, 0));
  EXPECT_EQ(table.size(), kSaData);
  EXPECT_EQ(get(table, 4, 2), 0U);
  EXPECT_EQ(status_of(sa_mad(1, 0x38, 0)), 0x0300U);
  add_groups(*this, 2);
  EXPECT_EQ(status_of(sa_mad(1, 0x38, 0)), 0x0400U);
}

TEST_F(Sa, ATableForASilentPeerIsGivenUp) {
  network.is_down = true;
  server.receive(client.address, sa_mad(0x12, 0x38, 0));
  network.settle();
  EXPECT_EQ(network.sent.size(), 8U);
}

TEST_F(Sa, OnlySoManyTablesAreSentAtOnce) {
  network.is_down = true;
  for (int round = 1; round <= 2; ++round) {
    network.sent.clear();
    for (uint64_t id = 0; id < 2 * Rmpp::kMaxTransfers; ++id) {
      server.receive(client.address, with(sa_mad(0x12, 0x38, 0), {8, 8, id}));
    }
    EXPECT_EQ(network.sent.size(), Rmpp::kMaxTransfers);
    const Message by_rmpp(with(sa_mad(0x12, 0x38, 0), {26, 1, RmppHeader::kActive}));
    EXPECT_FALSE(server.agent.can_send(by_rmpp));
    EXPECT_TRUE(server.agent.can_send(Message(sa_mad(1, 0x38, 0))));
    network.settle();
    EXPECT_TRUE(server.agent.can_send(by_rmpp));
  }
}

/// A segment of a long request to the administrator, which is never the last.
Octets segment(uint64_t transaction, uint32_t number) {
  Octets mad = with(sa_mad(0x12, 0x38, 0), {8, 8, transaction});
  put(mad, 24, 4, number == 1 ? 0x01010300 : 0x01010100);
  return with(mad, {28, 4, number});
}

TEST_F(Sa, OnlySoManyLongRequestsAreTakenAtOnce) {
  network.is_down = true;
  for (uint64_t round = 1; round <= 2; ++round) {
    network.sent.clear();
    for (uint64_t id = 0; id < 2 * Rmpp::kMaxTransfers; ++id) {
      server.receive(client.address, segment(round << 32 | id, 1));
    }
    EXPECT_EQ(network.count({25, 1, RmppHeader::kAck}), Rmpp::kMaxTransfers);
    network.settle();
  }
}

TEST_F(Sa, AnEndlessRequestIsStopped) {
  network.is_down = true;
  const uint32_t most = (Rmpp::kMaxMessageBytes - kSaData) / (256 - kSaData);
  for (uint32_t number = 1; number <= most; ++number) {
    server.receive(client.address, segment(1, number));
  }
  EXPECT_EQ(network.count({25, 1, RmppHeader::kStop}), 0U);
  server.receive(client.address, segment(1, most + 1));
  EXPECT_EQ(network.count({25, 1, RmppHeader::kStop}), 1U);
  EXPECT_EQ(network.clock.next_deadline(), Time::max());
}

TEST_F(Sa, GroupsAndMembershipsAreBounded) {
  constexpr uint64_t kNoResources = 0x0100;
  network.is_down = true;
  Octets mad = member_mad(2, "239.1.0.0", client);
  const auto status_of_join = [&](size_t group, size_t port) {
    wire::IpAddress sender = client.address;
    sender.bytes[15] = 10 + port;
    put(mad, kSaData + 14, 2, group);
    put(mad, kSaData + 16, sender);
    network.sent.clear();
    server.receive(sender, mad);
    return get(network.sent.at(0), 4, 2);
  };
  constexpr size_t kGroups = Administrator::kMaxGroups;
  constexpr size_t kPorts = Administrator::kMaxMemberships / kGroups;
  for (size_t port = 0; port < kPorts; ++port) {
    for (size_t group = 0; group < kGroups; ++group) ASSERT_EQ(status_of_join(group, port), 0U);
    EXPECT_EQ(status_of_join(kGroups, port), kNoResources);
  }
  EXPECT_EQ(status_of_join(0, kPorts), kNoResources);
  EXPECT_EQ(status_of_join(0, 0), 0U) << "a member may join again";
}

TEST_F(Sa, ANewGroupTakesTheBroadcastGroupsSettings) {
  const Octets answer = ask(member_mad(2, "ff05::1:3", client));
  expect_fields(answer, 0, {{0, 4, 0x01030281}, {4, 2, 0}, {16, 2, 0x38}});
  // clang-format off
  expect_fields(answer, kSaData, {
      {0, 2, 0xff05}, {24, 8, 0xffffc0000201}, {32, 4, 0x01234567}, {36, 2, 0xc000}, {38, 1, 0x83},
      {39, 1, 0x68}, {40, 2, 0xffff}, {42, 1, 0x90}, {43, 1, 0x92}, {44, 4, 0x2abcde21},
      {48, 1, 0x51}});
  // clang-format on
}

TEST_F(Sa, AJoinIsChecked) {
  for (const unsigned bit : {0, 1, 16}) {
    EXPECT_EQ(status_of(member_mad(2, "239.1.2.3", client, kMembership ^ 1 << bit)), 0x0600U);
  }
  EXPECT_EQ(status_of(member_mad(2, "192.0.2.7", client)), 0x0500U);
  EXPECT_EQ(status_of(member_mad(2, "239.1.2.3", server)), 0x0700U);
  EXPECT_EQ(status_of(member_mad(2, "239.1.2.3", client, kMembership, 0)), 0x0200U);
  EXPECT_EQ(status_of(member_mad(2, "239.1.2.3", client, kMembership, 2)), 0x0200U);
  EXPECT_EQ(status_of(member_mad(0x15, "239.1.2.3", client)), 0x0200U);
  EXPECT_EQ(administrator.members().size(), 0U);
}

TEST_F(Sa, ALaterJoinMustAgreeInTheComponentsThatItNames) {
  const auto join_with = [&](uint64_t mask, size_t offset, size_t size, uint64_t value) {
    return status_of(with(member_mad(2, "239.1.2.3", client, kMembership | mask),
                          {kSaData + offset, size, value}));
  };
  EXPECT_EQ(join_with(1 << 2, 32, 4, 0x77), 0U);
  EXPECT_EQ(administrator.members().at(0).qkey.get(), 0x77U);
  EXPECT_EQ(join_with(1 << 2, 32, 4, 0x78), 0x0200U);
  EXPECT_EQ(join_with(0, 32, 4, 0x78), 0U);
  EXPECT_EQ(join_with(3 << 4, 38, 1, 0x02), 0U) << "an MTU above 512";
  EXPECT_EQ(join_with(3 << 4, 38, 1, 0x43), 0x0200U) << "an MTU below 1024";
  EXPECT_EQ(join_with(3 << 8, 42, 1, 20), 0U) << "faster than 50 Gb/s, whose code is higher";
  EXPECT_EQ(join_with(1 << 12, 44, 4, 0x20000000), 0U);
  EXPECT_EQ(join_with(1 << 13, 44, 4, 0x20000000), 0x0200U);
}

TEST_F(Sa, AGroupGoesWithItsLastMember) {
  Port third(network, "192.0.2.3");
  ask(with(member_mad(2, "239.1.2.3", client, kMembership | 1 << 2), {kSaData + 32, 4, 0x77}));
  ask(third, member_mad(2, "239.1.2.3", third));
  expect_fields(ask(member_mad(0x15, "239.1.2.3", client)), 0, {{3, 1, 0x95}, {4, 2, 0}});
  expect_fields(ask(member_mad(1, "239.1.2.3", client, 1)), kSaData, {{32, 4, 0x77}});
  ask(third, member_mad(0x15, "239.1.2.3", third));
  EXPECT_EQ(status_of(member_mad(1, "239.1.2.3", client, 1)), 0x0300U);
  expect_fields(ask(member_mad(2, "239.1.2.3", client)), kSaData, {{32, 4, 0x01234567}});
}

TEST_F(Sa, ANewGroupTakesTheLowestFreeLid) {
  add_groups(*this, 4);
  for (const char* group : {"239.0.0.2", "239.0.0.0"}) ask(member_mad(0x15, group, client));
  const auto lid_of_new = [&](const char* group) {
    return get(ask(member_mad(2, group, client)), kSaData + 36, 2);
  };
  EXPECT_EQ(status_of(member_mad(2, "239.1.0.9", client, kMembership | 1 << 7)), 0x0200U)
      << "a refused join takes no LID";
  EXPECT_EQ(lid_of_new("239.1.0.1"), 0xc000U);
  EXPECT_EQ(lid_of_new("239.1.0.2"), 0xc002U);
  EXPECT_EQ(lid_of_new("239.1.0.3"), 0xc004U);
}

TEST_F(Sa, AQuerySelectsByGroupPortStateAndSettings) {
  Port third(network, "192.0.2.3");
  add_groups(*this, 3);
  ask(third, member_mad(2, "239.0.0.1", third, kMembership, 8));
  const auto rows = [&](uint64_t mask) {
    const Octets query =
        with(member_mad(0x12, "239.0.0.1", third, mask, 8), {kSaData + 36, 2, 0xc002});
    return (ask(query).size() - kSaData) / 56;
  };
  EXPECT_EQ(rows(0), 4U);
  EXPECT_EQ(rows(1 << 0), 2U) << "group";
  EXPECT_EQ(rows(1 << 1), 1U) << "port";
  EXPECT_EQ(rows(1 << 16), 1U) << "join state";
  EXPECT_EQ(rows(1 << 3), 1U) << "LID";
  EXPECT_EQ(rows(kMembership), 1U);
  EXPECT_EQ(rows(kMembership | 1 << 3), 0U);
  EXPECT_EQ(status_of(member_mad(1, "239.0.0.1", third, 1 << 0)), 0U) << "one answer for a group";
}

TEST_F(Sa, ATableThatIsOneRecordTooLongIsRefused) {
  const size_t most = (Rmpp::kMaxMessageBytes - kSaData) / 56;
  const auto join_group = [&](size_t number) {
    server.receive(client.address,
                   with(member_mad(2, "239.1.0.0", client), {kSaData + 14, 2, number}));
  };
  for (size_t number = 0; number < most; ++number) join_group(number);
  EXPECT_EQ(ask(sa_mad(0x12, 0x38, 0)).size(), kSaData + most * 56);
  join_group(most);
  EXPECT_EQ(status_of(sa_mad(0x12, 0x38, 0)), 0x0100U);
}

TEST_F(Sa, PathRecords) {
  const auto path_to = [&](std::string_view destination) {
    Octets mad = sa_mad(1, 0x35, 1 << 2 | 1 << 3);
    put(mad, kSaData + 8, ip(destination));
    put(mad, kSaData + 24, client.address);
    return ask(mad);
  };
  // clang-format off
  expect_fields(path_to("192.0.2.2"), kSaData, {
      {16, 8, 0xffffc0000202}, {32, 8, 0xffffc0000201}, {44, 4, 0x0abcde21}, {48, 1, 0x68},
      {49, 1, 0x81}, {50, 2, 0xffff}, {52, 2, 2}, {54, 1, 0x83}, {55, 1, 0x90}, {56, 1, 0x92}});
  // clang-format on
  EXPECT_EQ(get(path_to("192.0.2.1"), kSaData + 56), 0x80U) << "a path to itself has no lifetime";
  EXPECT_EQ(get(path_to("198.51.100.1"), 4, 2), 0x0300U);
  EXPECT_EQ(ask(sa_mad(0x12, 0x35, 0)).size(), kSaData + 4 * 64);
}

TEST_F(Sa, ClassPortInfo) {
  expect_fields(ask(sa_mad(1, 1, 0)), kSaData, {{0, 1, 1}, {1, 1, 2}, {2, 2, 1 << 9}, {7, 1, 18}});
}

TEST_F(Join, NamesTheGroupThePortAndTheState) {
  const Hold full = join();
  const Hold sender = join(multicast, "239.1.2.3", true);
  EXPECT_EQ(events, Events{}) << "both are attached, and neither is reported yet";
  expect_fields(network.sent.at(0), 0, {{0, 4, 0x01030202}, {16, 2, 0x38}, {48, 8, kMembership}});
  expect_fields(network.sent.at(0), kSaData,
                {{8, 8, 0xffffef010203}, {24, 8, 0xffffc0000201}, {48, 1, 1}});
  expect_fields(network.sent.at(1), kSaData, {{48, 1, 8}});
}

TEST_F(Join, ABadStatusLeavesNothingAttached) {
  Hold membership = join("192.0.2.7");
  network.settle();
  EXPECT_EQ(events, (Events{"detached", "failed 500"}));
  membership.reset();
  EXPECT_EQ(network.count(kDeletes), 0U);
}

TEST_F(Join, ATimeoutLeavesNothingAttachedAndNothingOnRecord) {
  network.agents.erase(client.address.bytes);
  const Hold membership = join();
  network.settle();
  EXPECT_EQ(events, (Events{"detached", "silence"}));
  EXPECT_EQ(administrator.members().size(), 0U);
}

TEST_F(Join, LeavingCancelsAJoinInFlight) {
  join().reset();
  network.settle();
  EXPECT_EQ(events, Events{"detached"});
  EXPECT_EQ(network.count(kDeletes), 1U);
  EXPECT_EQ(administrator.members().size(), 0U);
}

TEST_F(Join, OnlyThePortsLastMemberSendsTheDelete) {
  Hold first = join();
  Hold second = join();
  network.settle();
  first.reset();
  EXPECT_EQ(network.count(kDeletes), 0U);
  second.reset();
  network.settle();
  EXPECT_EQ(network.count(kDeletes), 1U);
}

TEST_F(Join, ALostDeleteDoesNotUndoTheNextJoin) {
  network.fault = {Fault::kLose, 2};
  Hold membership = join();
  network.settle();
  membership.reset();
  membership = join();
  network.settle();
  EXPECT_EQ(administrator.members().size(), 1U);
}

TEST_F(Join, ARefusedJoinStillSendsTheDeleteThatItHeldBack) {
  for (const bool leaves_first : {false, true}) {
    Hold first = join();
    network.settle();
    network.is_down = true;
    if (leaves_first) first.reset();
    const Hold second = join();
    first.reset();
    network.is_down = false;
    client.receive(server.address, with(network.sent.back(), {3, 3, 0x810001}));
    network.settle();
    EXPECT_EQ(events.back(), "failed 1");
    EXPECT_EQ(administrator.members().size(), 0U);
  }
}

TEST_F(Join, NeedsNoAdministrator) {
  MulticastClient alone(client.agent, std::nullopt, {});
  Hold membership = join(alone, "239.1.2.3");
  EXPECT_EQ(events, Events{});
  network.settle();
  membership.reset();
  EXPECT_EQ(events, (Events{"joined 1234567", "detached"}));
  EXPECT_EQ(network.sent.size(), 0U);
}

Octets counters_mad(uint8_t method, uint16_t attribute, uint16_t select = 0) {
  return with(mad_of(4, 1, method, attribute), {kPmaData + 1, 3, 1U << 16 | select});
}

TEST_F(Pma, DataIsCountedInWords) {
  totals = {4000, 8000, 30, 40, 3, 4, 5, 6, 7};
  // clang-format off
  expect_fields(ask(counters_mad(1, 0x12)), kPmaData, {
      {1, 1, 1}, {8, 2, 5}, {14, 2, 6}, {17, 1, 7}, {24, 4, 1000}, {28, 4, 2000}, {32, 4, 30},
      {36, 4, 40}});
  expect_fields(ask(counters_mad(1, 0x1d)), kPmaData, {
      {8, 8, 1000}, {16, 8, 2000}, {24, 8, 30}, {32, 8, 40}, {40, 8, 27}, {48, 8, 36}, {56, 8, 3},
      {64, 8, 4}});
  // clang-format on
}

TEST_F(Pma, NarrowCountersSaturate) {
  totals = {.sent_bytes = uint64_t{1} << 40, .receive_errors = 1 << 16, .partition_errors = 256};
  expect_fields(ask(counters_mad(1, 0x12)), kPmaData,
                {{8, 2, 0xffff}, {16, 2, 0xff}, {24, 4, 0xffffffff}, {28, 4, 0}});
  expect_fields(ask(counters_mad(1, 0x1d)), kPmaData, {{8, 8, uint64_t{1} << 38}});
}

TEST_F(Pma, ASetClearsTheSelectedCounters) {
  totals = {4000, 8000, 30, 40};
  expect_fields(ask(counters_mad(1, 0x12, 0xffff)), kPmaData, {{24, 4, 1000}});
  expect_fields(ask(counters_mad(2, 0x12, 1 << 12)), kPmaData, {{24, 4, 0}, {28, 4, 2000}});
  expect_fields(ask(counters_mad(2, 0x1d, 1 << 3)), kPmaData, {{24, 8, 30}, {32, 8, 0}});
  totals.sent_bytes += 40;
  expect_fields(ask(counters_mad(1, 0x12)), kPmaData, {{24, 4, 10}});
}

TEST_F(Pma, AdvertisesExtendedCountersAndHasOnePort) {
  expect_fields(ask(mad_of(4, 1, 1, 1)), kPmaData, {{0, 2, 0x0101}, {2, 2, 1 << 9}});
  EXPECT_EQ(status_of(with(counters_mad(1, 0x12), {kPmaData + 1, 1, 2})), 0x1cU);
}

}  // namespace
}  // namespace urnic::mad::test
