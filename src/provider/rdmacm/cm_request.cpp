#include "provider/rdmacm/cm_request.h"

namespace urnic::provider {
namespace {

template <typename Address>
sockaddr_storage as_storage(const Address& address) {
  sockaddr_storage storage{};
  std::memcpy(&storage, &address, sizeof(address));
  return storage;
}

}  // namespace

std::optional<CmRequest> CmRequest::parse(std::span<const uint8_t> bytes) {
  CmRequest request;
  if (bytes.size() < sizeof(header_) || bytes.data() == nullptr) return std::nullopt;
  std::memcpy(&request.header_, bytes.data(), sizeof(header_));
  bytes = bytes.subspan(sizeof(header_));
  if (request.header_.in > bytes.size() || bytes.size() > sizeof(fields_)) return std::nullopt;
  std::memcpy(request.fields_.data(), bytes.data(), bytes.size());
  request.size_ = bytes.size();
  return request;
}

uint32_t& CmRequest::subject() {
  switch (command()) {
    case RDMA_USER_CM_CMD_DESTROY_ID:
    case RDMA_USER_CM_CMD_LEAVE_MCAST: return as<rdma_ucm_destroy_id>().id;
    case RDMA_USER_CM_CMD_BIND_IP: return as<rdma_ucm_bind_ip>().id;
    case RDMA_USER_CM_CMD_RESOLVE_IP: return as<rdma_ucm_resolve_ip>().id;
    case RDMA_USER_CM_CMD_QUERY_ROUTE:
    case RDMA_USER_CM_CMD_QUERY: return as<rdma_ucm_query>().id;
    case RDMA_USER_CM_CMD_CONNECT: return as<rdma_ucm_connect>().id;
    case RDMA_USER_CM_CMD_ACCEPT: return as<rdma_ucm_accept>().id;
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: return as<rdma_ucm_init_qp_attr>().id;
    case RDMA_USER_CM_CMD_SET_OPTION: return as<rdma_ucm_set_option>().id;
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST: return as<rdma_ucm_join_ip_mcast>().id;
    case RDMA_USER_CM_CMD_MIGRATE_ID: return as<rdma_ucm_migrate_id>().id;
    case RDMA_USER_CM_CMD_JOIN_MCAST: return as<rdma_ucm_join_mcast>().id;
    // Every other command starts with its id.
    default: return as<uint32_t>();
  }
}

std::pair<sockaddr_storage, sockaddr_storage> CmRequest::addresses() {
  switch (command()) {
    case RDMA_USER_CM_CMD_BIND_IP: return {as_storage(as<rdma_ucm_bind_ip>().addr), {}};
    case RDMA_USER_CM_CMD_BIND: return {as_storage(as<rdma_ucm_bind>().addr), {}};
    case RDMA_USER_CM_CMD_RESOLVE_IP: {
      const auto& fields = as<rdma_ucm_resolve_ip>();
      return {as_storage(fields.src_addr), as_storage(fields.dst_addr)};
    }
    case RDMA_USER_CM_CMD_RESOLVE_ADDR: {
      const auto& fields = as<rdma_ucm_resolve_addr>();
      return {as_storage(fields.src_addr), as_storage(fields.dst_addr)};
    }
    default: return {};
  }
}

}  // namespace urnic::provider
