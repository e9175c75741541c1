// Two ends of an RC connection, and a WRITE between them. The file that includes this defines
// VERB(name), which gives the function to call.
#pragma once

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kGidIndex = 1, kBytes = 10007 };

struct end {
  struct ibv_pd* pd;
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  union ibv_gid gid;
  uint8_t timeout;
};

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(1);
}

static void open_end(struct end* end, struct ibv_device* device) {
  struct ibv_context* context = VERB(ibv_open_device)(device);
  require(context != NULL && VERB(ibv_query_gid)(context, 1, kGidIndex, &end->gid) == 0, "open");
  end->timeout = 18;
  end->pd = VERB(ibv_alloc_pd)(context);
  end->cq = VERB(ibv_create_cq)(context, 1, NULL, NULL, 0);
  require(end->pd != NULL && end->cq != NULL, "a PD and a CQ");
  struct ibv_qp_init_attr wanted = {
      .send_cq = end->cq, .recv_cq = end->cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  end->qp = VERB(ibv_create_qp)(end->pd, &wanted);
  require(end->qp != NULL, "a QP");
}

static void connect_end(const struct end* own, const struct end* peer) {
  static const int masks[] = {
      [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
      [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
      [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                      IBV_QP_MAX_QP_RD_ATOMIC};
  struct ibv_qp_attr attributes = {
      .path_mtu = IBV_MTU_1024,
      .dest_qp_num = peer->qp->qp_num,
      .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
      .ah_attr = {.grh = {.dgid = peer->gid, .sgid_index = kGidIndex, .hop_limit = 64},
                  .is_global = 1,
                  .port_num = 1},
      .port_num = 1,
      .timeout = own->timeout,
      .retry_cnt = 7};
  for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; ++state) {
    attributes.qp_state = state;
    require(VERB(ibv_modify_qp)(own->qp, &attributes, IBV_QP_STATE | masks[state]) == 0, "modify");
  }
}

/// Connects the last two devices of the list, which are urnic's.
static void open_ends(struct end* from, struct end* to) {
  int count = 0;
  struct ibv_device** devices = VERB(ibv_get_device_list)(&count);
  require(count >= 2, "two devices");
  open_end(from, devices[count - 2]);
  open_end(to, devices[count - 1]);
  VERB(ibv_free_device_list)(devices);
  connect_end(from, to);
  connect_end(to, from);
}

/// Fills the source region, writes it to the target, which the peer knows as `iova`, and compares.
static void write_region(const struct end* from, const struct ibv_mr* source,
                         const struct ibv_mr* target, uint64_t iova) {
  require(source != NULL && target != NULL, "two regions");
  for (int i = 0; i < kBytes; ++i) ((char*)source->addr)[i] = (char)(i % 251 + 1);
  struct ibv_sge entry = {(uintptr_t)source->addr, kBytes, source->lkey};
  struct ibv_send_wr request = {.sg_list = &entry,
                                .num_sge = 1,
                                .opcode = IBV_WR_RDMA_WRITE,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {iova, target->rkey}};
  struct ibv_send_wr* refused = NULL;
  require(ibv_post_send(from->qp, &request, &refused) == 0, "post");
  struct ibv_wc done;
  while (ibv_poll_cq(from->cq, 1, &done) == 0) continue;
  require(done.status == IBV_WC_SUCCESS, "the completion");
  require(memcmp(source->addr, target->addr, kBytes) == 0, "the data");
}
