// Makes RC QPs and connects them.
#pragma once

#include "device.h"

namespace bench {

inline constexpr int kIpv4Gid = 1;
inline constexpr uint32_t kQueueDepth = 128;  // perftest's

/// An open device, and one CQ for all of its QPs.
struct End {
  explicit End(const char* name)
      : device(name),
        gid(device.gid(kIpv4Gid)),
        cq(ibv_create_cq(device.context, 1, nullptr, nullptr, 0)) {
    check(cq != nullptr, "create a completion queue");
  }

  [[nodiscard]] ibv_qp* make_qp() const { return make_qp(cq, kQueueDepth); }

  [[nodiscard]] ibv_qp* make_qp(ibv_cq* send_cq, uint32_t send_depth) const {
    ibv_qp_init_attr init{.send_cq = send_cq,
                          .recv_cq = cq,
                          .cap = {send_depth, kQueueDepth, 1, 1},
                          .qp_type = IBV_QPT_RC};
    ibv_qp* qp = ibv_create_qp(device.pd, &init);
    check(qp != nullptr, "create a QP");
    return qp;
  }

  Device device;
  ibv_gid gid;
  ibv_cq* cq;
};

inline void connect_to(ibv_qp* qp, const ibv_gid& gid, uint32_t qpn) {
  ibv_qp_attr attr{.path_mtu = IBV_MTU_4096,
                   .dest_qp_num = qpn,
                   .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                   .ah_attr = {.grh = {.dgid = gid, .sgid_index = kIpv4Gid, .hop_limit = 64},
                               .is_global = 1,
                               .port_num = kPort},
                   .max_rd_atomic = 16,
                   .max_dest_rd_atomic = 16,
                   .min_rnr_timer = 12,
                   .port_num = kPort,
                   .timeout = 14,
                   .retry_cnt = 7,
                   .rnr_retry = 7};
  const auto move_to = [&](ibv_qp_state state, int mask) {
    attr.qp_state = state;
    check_status(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask), "connect a QP");
  };
  move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC);
}

inline void write_nothing(ibv_qp* qp) {
  ibv_send_wr request{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  ibv_send_wr* bad = nullptr;
  check_status(ibv_post_send(qp, &request, &bad), "post a write");
  ibv_wc done{};
  int count = 0;
  while (count == 0) count = ibv_poll_cq(qp->send_cq, 1, &done);
  check(count > 0, "poll");
  if (done.status != IBV_WC_SUCCESS) fail("write", ibv_wc_status_str(done.status));
}

/// Connects a new QP at each end, and has each carry a message, so that the state which the daemon
/// makes on first use exists.
inline void make_used_pair(const End& left, const End& right) {
  ibv_qp* one = left.make_qp();
  ibv_qp* other = right.make_qp();
  connect_to(one, right.gid, other->qp_num);
  connect_to(other, left.gid, one->qp_num);
  write_nothing(one);
  write_nothing(other);
}

}  // namespace bench
