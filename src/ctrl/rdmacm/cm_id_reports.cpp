// What an id tells its program: events, addresses, and the attributes for its QP.

#include <infiniband/ib.h>

#include "ctrl/rdmacm/cm_id.h"

namespace urnic::ctrl {
namespace {

using mad::CmEvent;
using mad::Transport;

uint8_t within_limit(uint8_t reads) { return std::min<uint8_t>(reads, abi::kMaxReadsInFlight); }

}  // namespace

ib_uverbs_ah_attr CmId::address_of(const mad::PathRecord& path) const {
  const std::vector<wire::IpAddress>& gids = route_.adapter->device().engine().port().gids;
  ib_uverbs_ah_attr address{.grh = {.flow_label = path.flow_label(),
                                    .sgid_index = static_cast<uint8_t>(
                                        std::ranges::find(gids, path.source) - gids.begin()),
                                    .hop_limit = path.hop_limit(),
                                    .traffic_class = path.traffic_class},
                            .sl = path.service_level(),
                            .static_rate = path.rate.value(),
                            .is_global = 1,
                            .port_num = abi::kPortNumber};
  std::ranges::copy(path.destination.bytes, address.grh.dgid);
  return address;
}

rdma_ucm_event_resp CmId::event_with(CmEventType type, wire::Bytes private_data) const {
  rdma_ucm_event_resp event{.event = static_cast<uint32_t>(type)};
  const mad::Offer& remote = connection_->remote();
  const auto add_private_data = [&](auto& parameters) {
    std::ranges::copy(private_data, parameters.private_data);
    parameters.private_data_len = private_data.size();
  };
  if (transport_ == Transport::kUd) {
    event.param.ud = {value_of(remote.qpn), remote.qkey, address_of(path_.value())};
    add_private_data(event.param.ud);
    return event;
  }
  // What the peer may start is what this end must answer, and the reverse.
  event.param.conn = {.qp_num = value_of(remote.qpn),
                      .srq = remote.srq ? uint8_t{1} : uint8_t{0},
                      .responder_resources = remote.initiator_depth,
                      .initiator_depth = remote.responder_resources,
                      .flow_control = remote.flow_control ? uint8_t{1} : uint8_t{0},
                      .retry_count = remote.retry_count,
                      .rnr_retry_count = remote.rnr_retry_count};
  add_private_data(event.param.conn);
  return event;
}

void CmId::report(const CmEvent& event) const {
  // In the order of CmEvent::Kind.
  constexpr CmEventType kTypes[] = {CmEventType::kConnectResponse, CmEventType::kEstablished,
                                    CmEventType::kRejected,        CmEventType::kUnreachable,
                                    CmEventType::kDisconnected,    CmEventType::kTimeWaitExit};
  rdma_ucm_event_resp result = event_with(kTypes[event.kind], event.private_data);
  result.status = event.status;
  post_(result);
}

rdma_ucm_query_addr_resp CmId::describe_device() const {
  // The kernel has no index for the device, so the library finds it by its GUID.
  rdma_ucm_query_addr_resp result{.ibdev_index = UINT32_MAX};
  if (route_.adapter == nullptr) return result;
  result.node_guid = route_.adapter->guid();
  result.port_num = abi::kPortNumber;
  result.pkey = wire::kDefaultPkey;
  return result;
}

rdma_ucm_query_addr_resp CmId::describe_addresses() const {
  rdma_ucm_query_addr_resp result = describe_device();
  result.src_size = binding_.address.to_sockaddr(&result.src_addr);
  result.dst_size = destination_.to_sockaddr(&result.dst_addr);
  return result;
}

rdma_ucm_query_addr_resp CmId::describe_gids() const {
  const auto write = [&](void* storage, const wire::IpAddress& gid, uint16_t port) {
    const sockaddr_ib address{.sib_family = AF_IB,
                              .sib_pkey = wire::kDefaultPkey,
                              .sib_addr = std::bit_cast<ib_addr>(gid),
                              .sib_sid = htobe64(uint64_t{binding_.port_space} << 16 | port)};
    std::memcpy(storage, &address, sizeof(address));
    return sizeof(address);
  };
  rdma_ucm_query_addr_resp result = describe_device();
  result.src_size = write(&result.src_addr, route_.source, binding_.address.port);
  result.dst_size = write(&result.dst_addr, route_.destination, destination_.port);
  return result;
}

ib_uverbs_qp_attr CmId::qp_attributes(uint32_t state) const {
  require(route_.adapter != nullptr, "set up a QP, having no device,");
  ib_uverbs_qp_attr result{
      .qp_attr_mask = IBV_QP_STATE, .qp_state = state, .port_num = abi::kPortNumber};
  if (transport_ == Transport::kUd) {
    result.qp_attr_mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    result.qkey = mad::McMemberRecord::kDefaultQkey;
    return result;
  }
  const mad::Offer remote = connection_ ? connection_->remote() : mad::Offer{};
  if (state == IBV_QPS_INIT) {
    result.qp_attr_mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    if (connection_) result.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (remote.initiator_depth != 0)
      result.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    return result;
  }

  require(remote.qpn != wire::Qpn{} && (state == IBV_QPS_RTR || state == IBV_QPS_RTS),
          "give those QP attributes, which need the peer's,");
  const bool is_reliable = transport_ != Transport::kUc;
  if (state == IBV_QPS_RTR) {
    result.qp_attr_mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (is_reliable) result.qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    result.ah_attr = address_of(path_.value());
    result.path_mtu = path_->mtu.value();
    result.dest_qp_num = value_of(remote.qpn);
    result.rq_psn = starting_psn_.value();
    result.max_dest_rd_atomic = within_limit(remote.initiator_depth);
    return result;
  }
  result.qp_attr_mask |= IBV_QP_SQ_PSN;
  if (is_reliable) {
    result.qp_attr_mask |=
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }
  result.sq_psn = remote.starting_psn.value();
  result.timeout = ack_timeout_.value_or(connection_->ack_timeout());
  result.retry_cnt = remote.retry_count;
  result.rnr_retry = remote.rnr_retry_count;
  result.max_rd_atomic = within_limit(remote.responder_resources);
  return result;
}

CmId::Summary CmId::summarize() const {
  // In the order of their enumerations.
  constexpr std::array kIdStates{"idle",     "bound",  "listening", "resolving",
                                 "resolved", "routed", "closed"};
  constexpr std::array kConnectionStates{"request_sent",   "request_received", "reply_sent",
                                         "reply_received", "established",      "disconnect_sent",
                                         "time_wait",      "answered",         "closed"};
  Summary summary{owner_, transport_, kIdStates.at(static_cast<size_t>(state_)), binding_.address,
                  destination_};
  if (connection_) {
    summary.state = kConnectionStates.at(static_cast<size_t>(connection_->state()));
    summary.qp = connection_->local().qpn;
    summary.peer_qp = connection_->remote().qpn;
  }
  return summary;
}

}  // namespace urnic::ctrl
