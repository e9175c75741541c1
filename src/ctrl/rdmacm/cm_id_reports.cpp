// What an id tells its program: events, addresses, and the attributes for its QP.

#include "ctrl/rdmacm/cm_id.h"

namespace urnic::ctrl {
namespace {

uint8_t within_limit(uint8_t reads) { return std::min<uint8_t>(reads, abi::kMaxReadsInFlight); }

ib_user_path_rec unpacked(const mad::PathRecord& path) {
  const auto selector = [](mad::Selected field) { return static_cast<uint8_t>(field.bits >> 6); };
  ib_user_path_rec record{.dlid = htobe16(path.destination_lid.get()),
                          .slid = htobe16(path.source_lid.get()),
                          .flow_label = htobe32(path.flow_label()),
                          .reversible = static_cast<uint32_t>(path.reversible_and_count >> 7),
                          .mtu = path.mtu.value(),
                          .pkey = htobe16(path.pkey.get()),
                          .hop_limit = path.hop_limit(),
                          .traffic_class = path.traffic_class,
                          .numb_path = static_cast<uint8_t>(path.reversible_and_count & 0x7f),
                          .sl = path.service_level(),
                          .mtu_selector = selector(path.mtu),
                          .rate_selector = selector(path.rate),
                          .rate = path.rate.value(),
                          .packet_life_time_selector = selector(path.packet_lifetime),
                          .packet_life_time = path.packet_lifetime.value(),
                          .preference = path.preference};
  std::ranges::copy(path.destination.bytes, record.dgid);
  std::ranges::copy(path.source.bytes, record.sgid);
  return record;
}

}  // namespace

ib_uverbs_ah_attr CmId::address_of(const mad::PathRecord& path) const {
  const std::vector<wire::IpAddress>& gids = route_.adapter->device().port().gids;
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

/// Only the events that bring the peer's offer have more than private data.
rdma_ucm_event_resp CmId::event_with(CmEventType type, wire::Bytes private_data) const {
  rdma_ucm_event_resp event = plain_event(type);
  const mad::Offer& remote = connection_->remote();
  const auto add_private_data = [&](auto& parameters) {
    std::ranges::copy(private_data, parameters.private_data);
    parameters.private_data_len = private_data.size();
  };
  if (is_datagram()) {
    if (type == CmEventType::kEstablished)
      event.param.ud = {value_of(remote.qpn), remote.qkey, address_of(path_.value())};
    add_private_data(event.param.ud);
    return event;
  }
  const bool is_request = type == CmEventType::kConnectRequest;
  if (is_request || type == CmEventType::kConnectResponse) {
    // What the peer may start is what this end must answer, and the reverse.
    event.param.conn = {.qp_num = value_of(remote.qpn),
                        .srq = remote.srq ? uint8_t{1} : uint8_t{0},
                        .responder_resources = remote.initiator_depth,
                        .initiator_depth = remote.responder_resources,
                        .flow_control = remote.flow_control ? uint8_t{1} : uint8_t{0},
                        .retry_count = is_request ? remote.retry_count : uint8_t{0},
                        .rnr_retry_count = remote.rnr_retry_count};
    event.ece = {remote.ece.vendor, remote.ece.options};
  }
  add_private_data(event.param.conn);
  return event;
}

/// A bound id that has no destination shows the wildcard of its own family.
SocketAddress CmId::shown_destination() const {
  return destination_.family != AF_UNSPEC ? destination_
                                          : SocketAddress::wildcard(binding_.address.family);
}

rdma_ucm_query_addr_resp CmId::describe_device() const {
  if (device() == nullptr) return {};
  return {.node_guid = device()->guid(),
          .port_num = abi::kPortNumber,
          .pkey = wire::kDefaultPkey,
          .ibdev_index = host_.index_of(*device())};
}

rdma_ucm_query_addr_resp CmId::describe_addresses() const {
  rdma_ucm_query_addr_resp result = describe_device();
  result.src_size = binding_.address.to_sockaddr(&result.src_addr);
  result.dst_size = shown_destination().to_sockaddr(&result.dst_addr);
  return result;
}

rdma_ucm_query_addr_resp CmId::describe_gids() const {
  rdma_ucm_query_addr_resp result = describe_device();
  const auto as_gid = [&](const SocketAddress& address, const wire::IpAddress& gid) {
    if (address.family == AF_IB) return address;
    return SocketAddress{.family = AF_IB,
                         .ip = device() != nullptr ? gid : wire::IpAddress{},
                         .pkey = result.pkey,
                         .service_id = uint64_t{binding_.port_space} << 16 | address.port};
  };
  result.src_size = as_gid(binding_.address, route_.source).to_sockaddr(&result.src_addr);
  result.dst_size = as_gid(shown_destination(), route_.destination).to_sockaddr(&result.dst_addr);
  return result;
}

rdma_ucm_query_route_resp CmId::describe_route() const {
  const rdma_ucm_query_addr_resp addresses = describe_addresses();
  rdma_ucm_query_route_resp result{.node_guid = addresses.node_guid,
                                   .port_num = addresses.port_num,
                                   .ibdev_index = addresses.ibdev_index};
  // An AF_IB address is cut short.
  std::memcpy(&result.src_addr, &addresses.src_addr, sizeof(result.src_addr));
  std::memcpy(&result.dst_addr, &addresses.dst_addr, sizeof(result.dst_addr));
  if (device() == nullptr) return result;
  result.num_paths = path_ ? 1 : 0;
  result.ib_route[0] =
      unpacked(path_.value_or(mad::PathRecord{.destination = route_.destination,
                                              .source = route_.source,
                                              .pkey = wire::Be16(wire::kDefaultPkey)}));
  return result;
}

ib_uverbs_qp_attr CmId::qp_attributes(uint32_t state) const {
  require(device() != nullptr, "set up a QP, having no device,");
  ib_uverbs_qp_attr result{.qp_attr_mask = IBV_QP_STATE, .qp_state = state};
  if (state == IBV_QPS_RTR) result.rq_psn = starting_psn_.value();
  if (connection_ && !is_datagram()) {
    add_connection_attributes(result);
    return result;
  }
  // As in Linux, these are the attributes for INIT, whichever state was asked for.
  require(state_ != State::kListening || is_datagram(), "set up a QP");
  result.qp_attr_mask |=
      IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_datagram() ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  result.port_num = abi::kPortNumber;
  if (is_datagram()) result.qkey = mad::McMemberRecord::kDefaultQkey;
  return result;
}

void CmId::add_connection_attributes(ib_uverbs_qp_attr& attributes) const {
  using Phase = mad::Connection::State;
  const Phase phase = connection_->state();
  const mad::Offer& local = connection_->local();
  const mad::Offer& remote = connection_->remote();
  abi::check_range("qp_state", attributes.qp_state, IBV_QPS_INIT, IBV_QPS_RTS);
  require(phase <= Phase::kEstablished, "set up a QP");
  // The later of the two offers settles how many reads each end has in flight.
  const bool own_offer_is_later =
      connection_->is_passive() ? phase != Phase::kRequestReceived : phase == Phase::kRequestSent;
  const uint8_t reads_in = own_offer_is_later ? local.responder_resources : remote.initiator_depth;
  const uint8_t reads_out = own_offer_is_later ? local.initiator_depth : remote.responder_resources;

  if (attributes.qp_state == IBV_QPS_INIT) {
    attributes.qp_attr_mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    attributes.port_num = abi::kPortNumber;
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (reads_in != 0)
      attributes.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    return;
  }
  require(phase != Phase::kRequestSent, "give those QP attributes, which need the peer's,");
  if (attributes.qp_state == IBV_QPS_RTR) {
    attributes.qp_attr_mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    attributes.ah_attr = address_of(path_.value());
    attributes.path_mtu = path_->mtu.value();
    attributes.dest_qp_num = value_of(remote.qpn);
    if (qp_type_ != IBV_QPT_RC && qp_type_ != IBV_QPT_XRC_RECV) return;
    attributes.qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    attributes.max_dest_rd_atomic = within_limit(reads_in);
    return;
  }
  attributes.qp_attr_mask |= IBV_QP_SQ_PSN;
  attributes.sq_psn = remote.starting_psn.value();
  if (qp_type_ == IBV_QPT_UC) return;
  attributes.qp_attr_mask |= IBV_QP_TIMEOUT;
  attributes.timeout = ack_timeout_.value_or(connection_->ack_timeout());
  if (qp_type_ == IBV_QPT_XRC_RECV) return;
  attributes.qp_attr_mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  attributes.retry_cnt = remote.retry_count;
  attributes.rnr_retry = remote.rnr_retry_count;
  attributes.max_rd_atomic = within_limit(reads_out);
}

CmId::Summary CmId::summarize() const {
  // In the order of their enumerations.
  constexpr std::array kIdStates{"idle",   "resolving", "resolved", "resolving", "routed",
                                 "closed", "closed",    "bound",    "listening", "closed"};
  constexpr std::array kConnectionStates{"request_sent",   "request_received", "reply_sent",
                                         "reply_received", "established",      "disconnect_sent",
                                         "time_wait",      "answered",         "closed"};
  Summary summary{owner_.pid,
                  transport(),
                  kIdStates.at(static_cast<size_t>(state_)),
                  binding_.address,
                  destination_,
                  binding_.port_space,
                  state_};
  if (connection_) {
    summary.state = kConnectionStates.at(static_cast<size_t>(connection_->state()));
    summary.qp = connection_->local().qpn;
    summary.peer_qp = connection_->remote().qpn;
  }
  return summary;
}

}  // namespace urnic::ctrl
