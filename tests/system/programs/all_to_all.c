// Usage: all_to_all BYTES
//
// Every device WRITEs that much to every other, all at once. One process drives them all, which is
// far cheaper than a rank on each of many hosts.
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(ok)   \
  do {             \
    if (!(ok)) {   \
      perror(#ok); \
      exit(1);     \
    }              \
  } while (0)

enum { kMaxDevices = 64, kIpv4Gid = 1 };

static struct device {
  struct ibv_cq* cq;
  struct ibv_mr* region;
  union ibv_gid gid;
  struct ibv_qp* qps[kMaxDevices];
} devices[kMaxDevices];

static void open_device(struct device* device, struct ibv_device* found, int peers, size_t bytes) {
  struct ibv_context* context = ibv_open_device(found);
  MUST(context != NULL && ibv_query_gid(context, 1, kIpv4Gid, &device->gid) == 0);
  struct ibv_pd* pd = ibv_alloc_pd(context);
  device->cq = ibv_create_cq(context, peers, NULL, NULL, 0);
  MUST(pd != NULL && device->cq != NULL);
  device->region =
      ibv_reg_mr(pd, calloc(1, bytes), bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  MUST(device->region != NULL);
  for (int peer = 0; peer < peers; ++peer) {
    struct ibv_qp_init_attr queues = {.send_cq = device->cq,
                                      .recv_cq = device->cq,
                                      .cap = {1, 1, 1, 1, 0},
                                      .qp_type = IBV_QPT_RC,
                                      .sq_sig_all = 1};
    device->qps[peer] = ibv_create_qp(pd, &queues);
    MUST(device->qps[peer] != NULL);
  }
}

static void connect_qp(int from, int to) {
  struct ibv_qp* qp = devices[from].qps[to];
  struct ibv_qp_attr attr = {
      .qp_state = IBV_QPS_INIT,
      .port_num = 1,
      .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
      .path_mtu = IBV_MTU_4096,
      .dest_qp_num = devices[to].qps[from]->qp_num,
      .ah_attr = {.grh = {.dgid = devices[to].gid, .sgid_index = kIpv4Gid, .hop_limit = 64},
                  .is_global = 1,
                  .port_num = 1},
      .timeout = 18,
      .retry_cnt = 7};
  const int to_init = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  const int to_rtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  const int to_rts = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
  MUST(ibv_modify_qp(qp, &attr, to_init) == 0);
  attr.qp_state = IBV_QPS_RTR;
  MUST(ibv_modify_qp(qp, &attr, to_rtr) == 0);
  attr.qp_state = IBV_QPS_RTS;
  MUST(ibv_modify_qp(qp, &attr, to_rts) == 0);
}

static void post_write(int from, int to) {
  const struct ibv_mr* source = devices[from].region;
  const struct ibv_mr* target = devices[to].region;
  struct ibv_sge data = {(uintptr_t)source->addr, source->length, source->lkey};
  struct ibv_send_wr request = {.sg_list = &data,
                                .num_sge = 1,
                                .opcode = IBV_WR_RDMA_WRITE,
                                .wr.rdma = {(uintptr_t)target->addr, target->rkey}};
  struct ibv_send_wr* refused = NULL;
  MUST(ibv_post_send(devices[from].qps[to], &request, &refused) == 0);
}

static void for_each_pair(int count, void (*action)(int from, int to)) {
  for (int offset = 1; offset < count; ++offset) {
    for (int from = 0; from < count; ++from) action(from, (from + offset) % count);
  }
}

static void await_write(int from, int to) {
  (void)to;
  struct ibv_wc done;
  int polled = 0;
  while (polled == 0) polled = ibv_poll_cq(devices[from].cq, 1, &done);
  MUST(polled == 1 && done.status == IBV_WC_SUCCESS);
}

int main(int argc, char** argv) {
  int count = 0;
  struct ibv_device** list = ibv_get_device_list(&count);
  MUST(argc == 2 && list != NULL && count <= kMaxDevices);
  for (int i = 0; i < count; ++i) open_device(&devices[i], list[i], count, atol(argv[1]));
  for_each_pair(count, connect_qp);
  for_each_pair(count, post_write);
  for_each_pair(count, await_write);
  return 0;
}
