#include "provider/verbs/address.h"

#include <netinet/ip.h>

#include <algorithm>
#include <cstring>

namespace urnic::provider {
namespace {

ibv_gid gid_of_ipv4(uint32_t address) {
  ibv_gid gid{.raw = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};
  std::memcpy(&gid.raw[12], &address, sizeof(address));
  return gid;
}

/// The route back to a datagram's sender, and the local address at which the datagram arrived.
ibv_global_route read_header(const ibv_grh& grh, ibv_gid& local) {
  constexpr uint8_t kHopLimit = 0xff;
  // The device zeroes what an IPv4 header leaves unused, so the first nibble tells the two apart.
  const uint32_t first_word = be32toh(grh.version_tclass_flow);
  if (first_word >> 28 == 6) {
    local = grh.dgid;
    return {.dgid = grh.sgid,
            .flow_label = first_word & IB_GRH_FLOWLABEL_MASK,
            .hop_limit = kHopLimit,
            .traffic_class = static_cast<uint8_t>(first_word >> 20)};
  }
  iphdr ip{};
  std::memcpy(&ip, reinterpret_cast<const uint8_t*>(&grh + 1) - sizeof(ip), sizeof(ip));
  if (ip.version != 4) throw abi::Error(EPROTONOSUPPORT, "the 40 bytes hold no IP header");
  local = gid_of_ipv4(ip.daddr);
  return {.dgid = gid_of_ipv4(ip.saddr), .hop_limit = kHopLimit, .traffic_class = ip.tos};
}

}  // namespace
}  // namespace urnic::provider

using namespace urnic;
using namespace urnic::provider;

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  URNIC_FORWARD(pd->context, ibv_create_ah, pd, attr);
  return object_or_null("create_ah", [&] {
    const auto created =
        Context::of(pd->context).connection().call(abi::CreateAh{pd->handle, *attr});
    return new Ah{{pd->context, pd, created.handle}, created.vector, Pd::of(pd).uses.acquire()};
  });
}

int ibv_destroy_ah(ibv_ah* ah) {
  URNIC_FORWARD(ah->context, ibv_destroy_ah, ah);
  return Context::of(ah->context).destroy("destroy_ah", ah->handle, [&] {
    delete static_cast<Ah*>(ah);
  });
}

int ibv_init_ah_from_wc(ibv_context* context, uint8_t port_num, ibv_wc* wc, ibv_grh* grh,
                        ibv_ah_attr* ah_attr) {
  URNIC_FORWARD(context, ibv_init_ah_from_wc, context, port_num, wc, grh, ah_attr);
  return zero_or_minus_one("init_ah_from_wc", [&] {
    // wc->sl holds the type of header, not a service level.
    *ah_attr = {.port_num = port_num};
    if ((wc->wc_flags & IBV_WC_GRH) == 0) return;
    ibv_gid local{};
    ah_attr->is_global = 1;
    ah_attr->grh = read_header(*grh, local);
    const auto gids = Context::of(context).connection().call(abi::QueryPort{}).gids;
    const auto* found = std::ranges::find_if(
        gids, [&](const ibv_gid& gid) { return std::ranges::equal(gid.raw, local.raw); });
    if (found == gids.end())
      throw abi::Error(ENOENT, "the datagram was not sent to one of the port's GIDs");
    ah_attr->grh.sgid_index = found - gids.begin();
  });
}

ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* wc, ibv_grh* grh, uint8_t port_num) {
  URNIC_FORWARD(pd->context, ibv_create_ah_from_wc, pd, wc, grh, port_num);
  ibv_ah_attr attributes{};
  if (ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &attributes) != 0) return nullptr;
  return ibv_create_ah(pd, &attributes);
}

int ibv_resolve_eth_l2_from_gid(ibv_context* context, ibv_ah_attr* attr,
                                uint8_t eth_mac[ETHERNET_LL_SIZE], uint16_t* vid) {
  URNIC_FORWARD(context, ibv_resolve_eth_l2_from_gid, context, attr, eth_mac, vid);
  return -errno_of("resolve_eth_l2_from_gid", [&] {
    const auto resolved = Context::of(context).connection().call(abi::CreateAh{0, *attr});
    std::ranges::copy(resolved.vector.mac, eth_mac);
    if (vid != nullptr) *vid = resolved.vlan;
  });
}
