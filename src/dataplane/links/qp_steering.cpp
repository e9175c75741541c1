#include "dataplane/links/qp_steering.h"

#include <rte_flow.h>
#include <rte_version.h>

#include <array>

#include "transport/number_table.h"
#include "wire/net_headers.h"

namespace urnic::dataplane {

// The item for the base transport header came with this release.
#if RTE_VERSION >= RTE_VERSION_NUM(23, 7, 0, 0)

namespace {

rte_flow_item_ib_bth bth_with_qp(uint32_t number) {
  rte_flow_item_ib_bth bth{};
  bth.hdr.dst_qp[0] = number >> 16;
  bth.hdr.dst_qp[1] = number >> 8;
  bth.hdr.dst_qp[2] = number;
  return bth;
}

bool add_qp_rule(uint16_t port, rte_flow_item_type ip, unsigned lcore, unsigned lcores) {
  const unsigned serial_bits = transport::serial_bits_for(lcores);
  const rte_flow_item_ib_bth value = bth_with_qp(lcore << serial_bits);
  const rte_flow_item_ib_bth mask = bth_with_qp(wire::kMask24 << serial_bits);
  rte_flow_item_udp roce{};
  roce.hdr.dst_port = rte_cpu_to_be_16(wire::kRocePort);
  rte_flow_item_udp whole_port{};
  whole_port.hdr.dst_port = UINT16_MAX;
  const std::array<rte_flow_item, 5> pattern{{{RTE_FLOW_ITEM_TYPE_ETH},
                                              {ip},
                                              {RTE_FLOW_ITEM_TYPE_UDP, &roce, nullptr, &whole_port},
                                              {RTE_FLOW_ITEM_TYPE_IB_BTH, &value, nullptr, &mask},
                                              {RTE_FLOW_ITEM_TYPE_END}}};
  const rte_flow_action_queue queue{static_cast<uint16_t>(lcore)};
  const std::array<rte_flow_action, 2> actions{
      {{RTE_FLOW_ACTION_TYPE_QUEUE, &queue}, {RTE_FLOW_ACTION_TYPE_END}}};
  rte_flow_attr attributes{};
  attributes.ingress = 1;
  rte_flow_error error{};
  return rte_flow_create(port, &attributes, pattern.data(), actions.data(), &error) != nullptr;
}

}  // namespace

bool steer_by_qp_number(uint16_t port, unsigned lcores) {
  for (unsigned lcore = 0; lcore < lcores; ++lcore) {
    for (const rte_flow_item_type ip : {RTE_FLOW_ITEM_TYPE_IPV4, RTE_FLOW_ITEM_TYPE_IPV6}) {
      if (add_qp_rule(port, ip, lcore, lcores)) continue;
      rte_flow_error error{};
      rte_flow_flush(port, &error);
      return false;
    }
  }
  return true;
}

#else

bool steer_by_qp_number(uint16_t /*port*/, unsigned /*lcores*/) { return false; }

#endif

}  // namespace urnic::dataplane
