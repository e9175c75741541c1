// Raw packet QPs, flow rules, RSS and multicast, as a program sees them.

#include <arpa/inet.h>

#include "support/frames.h"
#include "verbs/fixture.h"

namespace urnic::verbs {
namespace {

using test::ethernet;
using test::Frame;
using test::ipv4;
using test::udp;
using test::vxlan;

constexpr uint32_t kFrameRoom = 2048;

struct Arrival {
  Frame frame;
  uint32_t tag;
  uint16_t vlan;
  bool checksums_ok;
};

Owned<ibv_cq_ex> tagging_cq(const Device& device) {
  ibv_cq_init_attr_ex attributes{
      .cqe = 4,
      .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_FLOW_TAG | IBV_WC_EX_WITH_CVLAN};
  return own(ibv_create_cq_ex(device.context.get(), &attributes));
}

/// A raw packet QP with one receive always posted.
struct RawPort {
  explicit RawPort(const Device& device, uint32_t create_flags = 0)
      : cq(tagging_cq(device)), room(device.buffer(Bytes(kFrameRoom))) {
    ibv_qp_init_attr_ex attributes =
        device.qp_attributes(IBV_QPT_RAW_PACKET, ibv_cq_ex_to_cq(cq.get()), {1, 1, 1, 1, 512});
    attributes.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
    attributes.create_flags = create_flags;
    qp = device.qp(attributes);
    activate(qp.get());
    post_receive(qp.get(), {room.sge()});
  }

  void transmit(const Frame& frame, unsigned flags = 0) const {
    const ibv_sge data{address_of(frame.data()), static_cast<uint32_t>(frame.size())};
    must(send({data}).flag(IBV_SEND_INLINE | flags).post(qp.get()));
    next_success(ibv_cq_ex_to_cq(cq.get()));
  }

  [[nodiscard]] Arrival next() const {
    ibv_poll_cq_attr none{};
    if (!eventually([&] { return ibv_start_poll(cq.get(), &none) == 0; })) must(ETIMEDOUT);
    EXPECT_EQ(cq->status, IBV_WC_SUCCESS);
    Arrival arrival{room.slice(0, ibv_wc_read_byte_len(cq.get())), ibv_wc_read_flow_tag(cq.get()),
                    ibv_wc_read_cvlan(cq.get()),
                    (ibv_wc_read_wc_flags(cq.get()) & IBV_WC_IP_CSUM_OK) != 0};
    ibv_end_poll(cq.get());
    post_receive(qp.get(), {room.sge()});
    return arrival;
  }
  [[nodiscard]] bool is_quiet() const { return stays_empty(ibv_cq_ex_to_cq(cq.get())); }

  Owned<ibv_cq_ex> cq;
  Buffer room;
  Owned<ibv_qp> qp;
};

template <typename... Specs>
ibv_flow* add_rule(ibv_qp* qp, ibv_flow_attr attributes, Specs... specs) {
  attributes.port = kPort;
  attributes.num_of_specs = sizeof...(specs);
  ((specs.size = sizeof(specs)), ...);
  Frame bytes = test::joined(wire::bytes_of(attributes), {});
  ((bytes = test::joined(bytes, wire::bytes_of(specs))), ...);
  return ibv_create_flow(qp, reinterpret_cast<ibv_flow_attr*>(bytes.data()));
}

ibv_flow_spec_tcp_udp to_port(uint16_t port, unsigned inner = 0) {
  return {static_cast<ibv_flow_spec_type>(IBV_FLOW_SPEC_UDP | inner), 0, {htons(port)}, {0xffff}};
}
ibv_flow_spec_tunnel with_vni(uint32_t vni, uint32_t mask = 0xffffff) {
  return {IBV_FLOW_SPEC_VXLAN_TUNNEL, 0, {htonl(vni)}, {htonl(mask)}};
}
ibv_flow_spec_action_tag tagged(uint32_t tag) { return {IBV_FLOW_SPEC_ACTION_TAG, 0, tag}; }

Frame datagram_to(uint16_t port) { return ethernet(ipv4(udp(1000, port, Frame(20, 7)))); }
Frame tunnelled(uint32_t vni, uint16_t port) {
  return ethernet(ipv4(vxlan(vni, datagram_to(port))));
}

struct Steering : TwoDevices {
  RawPort sender{local};
  RawPort one{remote};
  RawPort other{remote};
};

TEST_F(Steering, AMaskedVniTakesItsRangeAndNothingElse) {
  const auto rule = own(add_rule(one.qp.get(), {}, with_vni(0x1200, 0xffff00), tagged(5)));
  for (const uint32_t vni : {0x1200, 0x12ff}) {
    sender.transmit(tunnelled(vni, 53));
    EXPECT_EQ(one.next().frame, tunnelled(vni, 53));
  }
  sender.transmit(tunnelled(0x1300, 53));
  sender.transmit(datagram_to(53));
  EXPECT_TRUE(one.is_quiet());
}

TEST_F(Steering, InnerAndOuterPortsAreToldApart) {
  const auto outer = own(add_rule(one.qp.get(), {}, to_port(53), tagged(1)));
  const auto inner = own(add_rule(other.qp.get(), {}, to_port(53, IBV_FLOW_SPEC_INNER), tagged(2)));
  sender.transmit(datagram_to(53));
  sender.transmit(tunnelled(9, 53));
  EXPECT_EQ(one.next().tag, 1);
  EXPECT_EQ(other.next().tag, 2);
  EXPECT_TRUE(one.is_quiet() && other.is_quiet());
}

TEST_F(Steering, TagsKeepAllTheirBitsAndDoNotLingerInTheirSlot) {
  for (const uint32_t tag : {1U, 0xfffffU, 0x100000U, 0xabcdefU, 0xffffffU}) {
    const auto rule = own(add_rule(one.qp.get(), {}, to_port(1), tagged(tag)));
    sender.transmit(datagram_to(1));
    EXPECT_EQ(one.next().tag, tag);
  }
  EXPECT_EQ(refusal(add_rule(one.qp.get(), {}, to_port(1), tagged(0x1000000))), EINVAL);
  const auto untagged = own(add_rule(one.qp.get(), {}, to_port(1)));
  sender.transmit(datagram_to(1));
  EXPECT_EQ(one.next().tag, 0);
}

TEST_F(Steering, EqualRulesEachGetACopyUnlessTheirTagsDiffer) {
  auto first = own(add_rule(one.qp.get(), {}, to_port(1), tagged(1)));
  EXPECT_EQ(refusal(add_rule(other.qp.get(), {}, to_port(1), tagged(2))), EEXIST);
  const auto second = own(add_rule(other.qp.get(), {}, to_port(1), tagged(1)));
  sender.transmit(datagram_to(1));
  EXPECT_EQ(one.next().tag, 1);
  EXPECT_EQ(other.next().tag, 1);

  EXPECT_EQ(ibv_destroy_qp(one.qp.get()), EBUSY);
  first.reset();
  sender.transmit(datagram_to(1));
  EXPECT_EQ(other.next().tag, 1);
  EXPECT_TRUE(one.is_quiet());
}

TEST_F(Steering, ClosingAContextTakesItsRulesAway) {
  ibv_context* context = open_device(device_name(1)).release();
  ibv_cq* cq = ibv_create_cq(context, 1, nullptr, nullptr, 0);
  ibv_qp_init_attr attributes{.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RAW_PACKET};
  ASSERT_NE(add_rule(ibv_create_qp(ibv_alloc_pd(context), &attributes), {}, to_port(1), tagged(1)),
            nullptr);
  EXPECT_EQ(refusal(add_rule(one.qp.get(), {}, to_port(1), tagged(2))), EEXIST);
  must(ibv_close_device(context));
  EXPECT_EQ(refusal(add_rule(one.qp.get(), {}, to_port(1), tagged(2))), 0);
}

TEST_F(Steering, ADefaultRuleGetsOnlyWhatNobodyElseTook) {
  const auto rule = own(add_rule(one.qp.get(), {}, to_port(1)));
  const auto rest = own(add_rule(other.qp.get(), {.type = IBV_FLOW_ATTR_ALL_DEFAULT}));
  sender.transmit(datagram_to(1));
  sender.transmit(datagram_to(2));
  EXPECT_EQ(one.next().frame, datagram_to(1));
  EXPECT_EQ(other.next().frame, datagram_to(2));
}

TEST_F(Steering, ASnifferSeesWhatIsSentEvenIfAnEgressRuleDropsIt) {
  const RawPort sniffer(local);
  const auto sniffing = own(add_rule(sniffer.qp.get(), {.type = IBV_FLOW_ATTR_SNIFFER}));
  const auto dropping =
      own(add_rule(sender.qp.get(), {.flags = IBV_FLOW_ATTR_FLAGS_EGRESS}, to_port(1),
                   ibv_flow_spec_action_drop{IBV_FLOW_SPEC_ACTION_DROP}));
  const auto taking = own(add_rule(one.qp.get(), {}, to_port(1)));
  sender.transmit(datagram_to(1));
  EXPECT_EQ(sniffer.next().frame, datagram_to(1));
  EXPECT_TRUE(one.is_quiet());
}

TEST_F(Steering, AFrameComesBackOnlyToTheDevicesOtherContexts) {
  const Device again(device_name(0));
  const RawPort stranger(again);
  const RawPort sibling(local, IBV_QP_CREATE_BLOCK_SELF_MCAST_LB);
  std::vector<Owned<ibv_flow>> rules;
  for (const RawPort* port : {&std::as_const(sender), &sibling, &stranger}) {
    rules.push_back(own(add_rule(port->qp.get(), {}, to_port(1))));
  }
  ibv_ah_attr self = local.address();
  std::array<uint8_t, ETHERNET_LL_SIZE> own_mac{};
  must(-ibv_resolve_eth_l2_from_gid(local.context.get(), &self, own_mac.data(), nullptr));
  for (const auto& destination : {own_mac, {0x01, 0x00, 0x5e, 1, 2, 3}}) {
    Frame frame = datagram_to(1);
    std::ranges::copy(destination, frame.begin());
    sender.transmit(frame);
    EXPECT_EQ(stranger.next().frame, frame);
    EXPECT_TRUE(sender.is_quiet() && sibling.is_quiet());
  }
}

TEST_F(Steering, CountersSumPacketsAndBytesAndOutliveTheirFlow) {
  ibv_counters_init_attr none{};
  const auto counters = own(ibv_create_counters(remote.context.get(), &none));
  ibv_counter_attach_attr packets{IBV_COUNTER_PACKETS, 0};
  ibv_counter_attach_attr bytes{IBV_COUNTER_BYTES, 1};
  must(ibv_attach_counters_point_flow(counters.get(), &packets, nullptr));
  must(ibv_attach_counters_point_flow(counters.get(), &bytes, nullptr));
  std::array<uint64_t, 2> values{};
  EXPECT_EQ(ibv_read_counters(counters.get(), values.data(), 2, 0), EINVAL);

  auto rule =
      own(add_rule(one.qp.get(), {}, to_port(1),
                   ibv_flow_spec_counter_action{IBV_FLOW_SPEC_ACTION_COUNT, 0, counters.get()}));
  for (int i = 0; i < 3; ++i) {
    sender.transmit(datagram_to(1));
    EXPECT_EQ(one.next().frame, datagram_to(1));
  }
  EXPECT_EQ(ibv_attach_counters_point_flow(counters.get(), &bytes, nullptr), EBUSY);
  EXPECT_EQ(ibv_destroy_counters(counters.get()), EBUSY);
  rule.reset();
  must(ibv_read_counters(counters.get(), values.data(), 2, 0));
  EXPECT_EQ(values, (std::array<uint64_t, 2>{3, 3 * datagram_to(1).size()}));
}

TEST_F(Steering, StrippingMovesTheVlanTagIntoTheCompletion) {
  const RawPort stripping(remote, IBV_QP_CREATE_CVLAN_STRIPPING);
  const auto stripped = own(add_rule(stripping.qp.get(), {}, to_port(1)));
  const auto kept = own(add_rule(one.qp.get(), {}, to_port(1)));
  const Frame frame = ethernet(test::vlan(0x6123, ipv4(udp(1000, 1, Frame(20, 7)))));
  sender.transmit(frame);
  const Arrival arrival = stripping.next();
  EXPECT_EQ(arrival.frame, datagram_to(1));
  EXPECT_EQ(arrival.vlan, 0x6123);
  EXPECT_EQ(one.next().frame, frame);
}

TEST_F(Steering, ChecksumsAreFilledInOnRequestAndVouchedFor) {
  const auto rule = own(add_rule(one.qp.get(), {}, to_port(1)));
  constexpr size_t kIpChecksum = 24;
  constexpr size_t kUdpChecksum = 40;
  Frame damaged = datagram_to(1);
  damaged.at(kUdpChecksum) = 0x55;
  sender.transmit(damaged);
  EXPECT_FALSE(one.next().checksums_ok);

  damaged.at(kIpChecksum) ^= 0xff;
  sender.transmit(damaged, IBV_SEND_IP_CSUM);
  const Arrival arrival = one.next();
  EXPECT_TRUE(arrival.checksums_ok);
  EXPECT_EQ(arrival.frame.at(kIpChecksum), datagram_to(1).at(kIpChecksum));
  // The ones' complement of c000+0201 + c000+0202 + 0011+001c + 03e8+0001+001c + 10 x 0707.
  EXPECT_EQ(arrival.frame.at(kUdpChecksum) << 8 | arrival.frame.at(kUdpChecksum + 1), 0x3183);
}

TEST_F(Steering, RssPicksTheWorkQueueThatThePublishedHashNames) {
  // Microsoft's verification key. The flow below hashes to 0x51ccc178 with its ports.
  Bytes key = test::from_hex(
      "6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa");
  const Frame flow = ethernet(ipv4(udp(2794, 1766), "66.9.149.187", "161.142.100.80"));
  constexpr uint64_t kFields = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4 |
                               IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP;
  const auto cq = remote.cq();
  const Buffer room = remote.buffer(Bytes(kFrameRoom));
  std::vector<Owned<ibv_wq>> queues;
  std::vector<ibv_wq*> entries;
  for (uint64_t i = 0; i < 16; ++i) {
    ibv_wq_init_attr attributes{.max_wr = 2, .max_sge = 1, .pd = remote.pd.get(), .cq = cq.get()};
    entries.push_back(
        queues.emplace_back(own(ibv_create_wq(remote.context.get(), &attributes))).get());
    ibv_wq_attr ready{IBV_WQ_ATTR_STATE, IBV_WQS_RDY};
    must(ibv_modify_wq(entries.back(), &ready));
    ibv_sge sge = room.sge();
    ibv_recv_wr second{i, nullptr, &sge, 1};
    ibv_recv_wr first{i, &second, &sge, 1};
    ibv_recv_wr* bad = nullptr;
    must(ibv_post_wq_recv(entries.back(), &first, &bad));
  }
  ibv_rwq_ind_table_init_attr layout{4, entries.data()};
  const auto table = own(ibv_create_rwq_ind_table(remote.context.get(), &layout));
  EXPECT_EQ(ibv_destroy_wq(entries.front()), EBUSY);

  for (const bool inner : {false, true}) {
    const auto spreader = remote.qp(
        {.qp_type = IBV_QPT_RAW_PACKET,
         .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
         .pd = remote.pd.get(),
         .rwq_ind_tbl = table.get(),
         .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, 40, key.data(),
                          kFields | (inner ? uint64_t{IBV_RX_HASH_INNER} : 0)}});
    const auto rule =
        own(add_rule(spreader.get(), {}, to_port(1766, inner ? IBV_FLOW_SPEC_INNER : 0)));
    sender.transmit(inner ? ethernet(ipv4(vxlan(1, flow))) : flow);
    const ibv_wc completion = next_success(cq.get());
    EXPECT_EQ(completion.wr_id, 0x8);
    EXPECT_EQ(completion.qp_num, entries[0x8]->wq_num);
  }

  ibv_wq_attr failed{IBV_WQ_ATTR_STATE, IBV_WQS_ERR};
  must(ibv_modify_wq(entries.front(), &failed));
  EXPECT_EQ(next_completion(cq.get()).status, IBV_WC_WR_FLUSH_ERR);
}

/// A UD QP with two receives posted.
struct Member {
  explicit Member(const Device& device, uint32_t create_flags = 0)
      : cq(device.cq()), room(device.buffer(Bytes(256))) {
    ibv_qp_init_attr_ex attributes = device.qp_attributes(IBV_QPT_UD, cq.get());
    if (create_flags != 0) attributes.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
    attributes.create_flags = create_flags;
    qp = device.qp(attributes);
    activate(qp.get());
    for (int i = 0; i < 2; ++i) post_receive(qp.get(), {room.sge()});
  }

  [[nodiscard]] unsigned copies() const {
    unsigned count = 0;
    while (!stays_empty(cq.get())) ++count;
    return count;
  }

  Owned<ibv_cq> cq;
  Buffer room;
  Owned<ibv_qp> qp;
};

ibv_gid group_gid(std::string_view text) { return std::bit_cast<ibv_gid>(test::ip(text)); }

using Multicast = TwoDevices;

TEST_F(Multicast, AQpCanAskNotToHearItself) {
  const ibv_gid group = group_gid("239.1.2.3");
  const Member source(local, IBV_QP_CREATE_BLOCK_SELF_MCAST_LB);
  const Member near(local);
  for (const Member* member : {&source, &near}) must(ibv_attach_mcast(member->qp.get(), &group, 0));
  const auto ah =
      local.ah({.grh = {.dgid = group, .sgid_index = kIpv4}, .is_global = 1, .port_num = kPort});
  must(send().unsignalled().to(ah.get(), 0xffffff).post(source.qp.get()));
  EXPECT_EQ(next_success(near.cq.get()).src_qp, source.qp->qp_num);
  EXPECT_EQ(source.copies(), 0);
  for (const Member* member : {&source, &near}) must(ibv_detach_mcast(member->qp.get(), &group, 0));
}

TEST_F(Multicast, EachAttachedQpGetsOneCopyAndAGroupWithTheSameMacGetsNone) {
  for (const auto& [index, name, twin_name] : {std::tuple{kIpv4, "239.1.2.3", "239.129.2.3"},
                                               std::tuple{kIpv6, "ff15::1:2", "ff18::1:2"}}) {
    const ibv_gid group = group_gid(name);
    const ibv_gid twin = group_gid(twin_name);
    const Member source(local);
    const Member near(local);
    const Member far(remote);
    const Member stranger(remote);
    for (const Member* member : {&source, &near, &far, &far})
      must(ibv_attach_mcast(member->qp.get(), &group, 0));
    must(ibv_attach_mcast(stranger.qp.get(), &twin, 0));
    const auto ah =
        local.ah({.grh = {.dgid = group, .sgid_index = index}, .is_global = 1, .port_num = kPort});
    must(send().unsignalled().to(ah.get(), 0xffffff).post(source.qp.get()));

    for (const Member* member : {&far, &near, &source})
      EXPECT_EQ(next_success(member->cq.get()).src_qp, source.qp->qp_num);
    for (const Member* member : {&source, &near, &far, &stranger}) EXPECT_EQ(member->copies(), 0);
    EXPECT_EQ(ibv_destroy_qp(far.qp.get()), EBUSY);
    for (const Member* member : {&source, &near, &far})
      must(ibv_detach_mcast(member->qp.get(), &group, 0));
    EXPECT_EQ(ibv_detach_mcast(stranger.qp.get(), &group, 0), EINVAL);
    must(ibv_detach_mcast(stranger.qp.get(), &twin, 0));
  }
}

TEST_F(Multicast, OnlyAUdQpAttachesAndOnlyToAGroup) {
  const Member member(local);
  const ibv_gid group = group_gid("239.1.2.3");
  const ibv_gid unicast = remote.gid(kIpv4);
  EXPECT_EQ(ibv_attach_mcast(member.qp.get(), &unicast, 0), EINVAL);
  EXPECT_EQ(ibv_attach_mcast(local.qp(IBV_QPT_RC, member.cq.get()).get(), &group, 0), EINVAL);
}

}  // namespace
}  // namespace urnic::verbs
