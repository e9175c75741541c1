// Holds idle RC QPs, connected in pairs between urnic0 and urnic1. Each has carried one message, so
// that state which is made on first use counts too.
//
// It prints "open" once the devices are, and makes the QPs when it has read a line. Then it prints
// "ready", and holds them until its input ends.

#include "device.h"

namespace bench {
namespace {

constexpr int kIpv4Gid = 1;
constexpr uint32_t kQueueDepth = 128;  // perftest's

class End {
 public:
  explicit End(const char* name)
      : device_(name), cq_(ibv_create_cq(device_.context, 1, nullptr, nullptr, 0)) {
    check(cq_ != nullptr, "create a completion queue");
  }

  [[nodiscard]] ibv_gid gid() const { return device_.gid(kIpv4Gid); }

  ibv_qp* make_qp() {
    ibv_qp_init_attr init{.send_cq = cq_,
                          .recv_cq = cq_,
                          .cap = {kQueueDepth, kQueueDepth, 1, 1},
                          .qp_type = IBV_QPT_RC};
    ibv_qp* qp = ibv_create_qp(device_.pd, &init);
    check(qp != nullptr, "create a QP");
    return qp;
  }

 private:
  Device device_;
  ibv_cq* cq_;
};

void connect_to(ibv_qp* qp, const ibv_gid& gid, uint32_t qpn) {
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

void write_nothing(ibv_qp* qp) {
  ibv_send_wr request{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  ibv_send_wr* bad = nullptr;
  check_status(ibv_post_send(qp, &request, &bad), "post a write");
  ibv_wc done{};
  int count = 0;
  while (count == 0) count = ibv_poll_cq(qp->send_cq, 1, &done);
  check(count > 0, "poll");
  if (done.status != IBV_WC_SUCCESS) fail("write", ibv_wc_status_str(done.status));
}

void say_and_wait(const char* word, int until) {
  std::puts(word);
  std::fflush(stdout);
  for (int read = 0; read != until && read != EOF;) read = std::getchar();
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  const auto count = static_cast<int>(positive_argument(argc, argv, "QPS"));
  End left("urnic0");
  End right("urnic1");
  const ibv_gid left_gid = left.gid();
  const ibv_gid right_gid = right.gid();
  say_and_wait("open", '\n');
  for (int made = 0; made < count; made += 2) {
    ibv_qp* one = left.make_qp();
    ibv_qp* other = right.make_qp();
    connect_to(one, right_gid, other->qp_num);
    connect_to(other, left_gid, one->qp_num);
    write_nothing(one);
    write_nothing(other);
  }
  say_and_wait("ready", EOF);
}
