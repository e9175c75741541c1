#include "link.h"

#include <fcntl.h>
#include <net/ethernet.h>
#include <string.h>
#include <unistd.h>

#include "buffer.h"

enum { kGidIndex = 1, kRetryForEver = 7, kMaxReads = 16 };

static enum ibv_qp_type type_of(enum role role) {
  if (has("xrc")) return role == kSender ? IBV_QPT_XRC_SEND : IBV_QPT_XRC_RECV;
  if (has("raw")) return IBV_QPT_RAW_PACKET;
  if (has("ud")) return IBV_QPT_UD;
  return has("uc") ? IBV_QPT_UC : IBV_QPT_RC;
}

static uint64_t operations_of(enum ibv_qp_type type) {
  const uint64_t unreliable =
      IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
  if (type == IBV_QPT_UD || type == IBV_QPT_RAW_PACKET) return IBV_QP_EX_WITH_SEND;
  if (type == IBV_QPT_UC) return unreliable;
  return unreliable | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
}

static void find_address(struct end* end) {
  union ibv_gid link_local;
  REQUIRE(ibv_query_gid(end->context, 1, 0, &link_local) == 0);
  REQUIRE(ibv_query_gid(end->context, 1, kGidIndex, &end->own.gid) == 0);
  memcpy(end->own.mac, link_local.raw + 8, 3);
  memcpy(end->own.mac + 3, link_local.raw + 13, 3);
  end->own.mac[0] ^= 2;
}

static void make_xrc_srq(struct end* end, struct sizes sizes) {
  struct ibv_xrcd_init_attr domain = {
      .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1, .oflags = O_CREAT};
  end->xrcd = ibv_open_xrcd(end->context, &domain);
  REQUIRE(end->xrcd != NULL);
  struct ibv_srq_init_attr_ex wanted = {.attr = {sizes.receives, sizes.entries, 0},
                                        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                        .srq_type = IBV_SRQT_XRC,
                                        .pd = end->pd,
                                        .xrcd = end->xrcd,
                                        .cq = end->cq};
  end->srq = ibv_create_srq_ex(end->context, &wanted);
  REQUIRE(end->srq != NULL && ibv_get_srq_num(end->srq, &end->own.srq_number) == 0);
}

static void make_srq(struct end* end, struct sizes sizes) {
  struct ibv_srq_init_attr wanted = {.attr = {sizes.receives, sizes.entries, 0}};
  end->srq = ibv_create_srq(end->pd, &wanted);
  REQUIRE(end->srq != NULL);
}

static void make_work_queue(struct end* end, struct sizes sizes) {
  struct ibv_wq_init_attr wanted = {.wq_type = IBV_WQT_RQ,
                                    .max_wr = sizes.receives,
                                    .max_sge = sizes.entries,
                                    .pd = end->pd,
                                    .cq = end->cq};
  struct ibv_wq_attr ready = {.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_RDY};
  end->wq = ibv_create_wq(end->context, &wanted);
  REQUIRE(end->wq != NULL && ibv_modify_wq(end->wq, &ready) == 0);
  struct ibv_rwq_ind_table_init_attr layout = {.ind_tbl = &end->wq};
  end->table = ibv_create_rwq_ind_table(end->context, &layout);
  REQUIRE(end->table != NULL);
}

void make_qp(struct end* end, enum role role, struct sizes sizes) {
  static uint8_t hash_key[40];
  struct ibv_qp_init_attr_ex wanted = {
      .qp_type = type_of(role), .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = end->pd};
  if (end->xrcd != NULL) {
    wanted.comp_mask = IBV_QP_INIT_ATTR_XRCD;
    wanted.xrcd = end->xrcd;
  } else if (end->table != NULL) {
    wanted.comp_mask |= IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH;
    wanted.rwq_ind_tbl = end->table;
    wanted.rx_hash_conf = (struct ibv_rx_hash_conf){IBV_RX_HASH_FUNC_TOEPLITZ, sizeof(hash_key),
                                                    hash_key, IBV_RX_HASH_SRC_IPV4};
  } else {
    wanted.send_cq = wanted.recv_cq = end->cq;
    wanted.srq = end->srq;
    wanted.cap = (struct ibv_qp_cap){sizes.sends, sizes.receives, sizes.entries, sizes.entries,
                                     sizes.inline_bytes};
    if (has("extended")) {
      wanted.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
      wanted.send_ops_flags = operations_of(wanted.qp_type);
    }
  }
  end->qp = ibv_create_qp_ex(end->context, &wanted);
  REQUIRE(end->qp != NULL);
  end->own.qp_number = end->qp->qp_num;
}

struct end open_end(enum role role, struct sizes sizes) {
  int count = 0;
  struct ibv_device** devices = ibv_get_device_list(&count);
  REQUIRE(count >= 2);
  // The machine's own devices come first.
  struct end end = {.context = ibv_open_device(devices[count - 2 + role])};
  ibv_free_device_list(devices);
  REQUIRE(end.context != NULL);
  find_address(&end);
  end.pd = ibv_alloc_pd(end.context);
  if (has("channel")) end.channel = ibv_create_comp_channel(end.context);
  if (has("extended")) {
    struct ibv_cq_init_attr_ex wanted = {
        .cqe = sizes.completions, .channel = end.channel, .wc_flags = IBV_WC_EX_WITH_QP_NUM};
    end.cq_ex = ibv_create_cq_ex(end.context, &wanted);
    end.cq = ibv_cq_ex_to_cq(end.cq_ex);
  } else {
    end.cq = ibv_create_cq(end.context, (int)sizes.completions, NULL, end.channel, 0);
  }
  REQUIRE(end.pd != NULL && end.cq != NULL);
  if (role == kReceiver && has("xrc")) make_xrc_srq(&end, sizes);
  if (role == kReceiver && has("srq")) make_srq(&end, sizes);
  if (role == kReceiver && has("wq")) make_work_queue(&end, sizes);
  make_qp(&end, role, sizes);
  return end;
}

/// The attributes that a QP needs to enter that state.
static int mask_of(enum ibv_qp_type type, enum ibv_qp_state state) {
  const bool is_raw = type == IBV_QPT_RAW_PACKET;
  const bool is_connected = !is_raw && type != IBV_QPT_UD;
  int mask = IBV_QP_STATE;
  if (state == IBV_QPS_INIT) {
    mask |= IBV_QP_PORT;
    if (!is_raw) mask |= IBV_QP_PKEY_INDEX | (is_connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
  } else if (state == IBV_QPS_RTR && is_connected) {
    mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV)
      mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  } else if (state == IBV_QPS_RTS && !is_raw) {
    mask |= IBV_QP_SQ_PSN;
    if (type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND)
      mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }
  return mask;
}

static struct ibv_ah_attr path_to_peer(const struct end* end) {
  return (struct ibv_ah_attr){
      .grh = {.dgid = end->peer.gid, .sgid_index = kGidIndex, .hop_limit = 64},
      .is_global = 1,
      .port_num = 1};
}

void enter_state(const struct end* end, enum ibv_qp_state state) {
  struct ibv_qp_attr attributes = {.qp_state = state,
                                   .path_mtu = IBV_MTU_1024,
                                   .qkey = kQKey,
                                   .dest_qp_num = end->peer.qp_number,
                                   .qp_access_flags = IBV_ACCESS_REMOTE_WRITE |
                                                      IBV_ACCESS_REMOTE_READ |
                                                      IBV_ACCESS_REMOTE_ATOMIC,
                                   .ah_attr = path_to_peer(end),
                                   .max_rd_atomic = kMaxReads,
                                   .max_dest_rd_atomic = kMaxReads,
                                   .min_rnr_timer = 1,
                                   .port_num = 1,
                                   .timeout = 18,
                                   .retry_cnt = 7,
                                   .rnr_retry = kRetryForEver};
  REQUIRE(ibv_modify_qp(end->qp, &attributes, mask_of(end->qp->qp_type, state)) == 0);
}

/// Several programs share the devices, so each has a source address of its own.
static void write_source_mac(uint8_t* mac) {
  const uint32_t process = getpid();
  mac[0] = 2;
  mac[1] = 0;
  memcpy(mac + 2, &process, sizeof(process));
}

void write_frame_header(const struct end* end, uint8_t* frame) {
  struct ether_header header = {.ether_type = htobe16(ETH_P_802_EX1)};
  memcpy(header.ether_dhost, end->peer.mac, ETH_ALEN);
  write_source_mac(header.ether_shost);
  memcpy(frame, &header, sizeof(header));
}

static void steer_frames(struct end* end) {
  struct {
    struct ibv_flow_attr rule;
    struct ibv_flow_spec_eth ethernet;
  } flow = {{.size = sizeof(flow), .num_of_specs = 1, .port = 1},
            {.type = IBV_FLOW_SPEC_ETH, .size = sizeof(flow.ethernet)}};
  write_source_mac(flow.ethernet.val.src_mac);
  memset(flow.ethernet.mask.src_mac, 0xff, ETH_ALEN);
  end->flow = ibv_create_flow(end->qp, &flow.rule);
  REQUIRE(end->flow != NULL);
}

void connect_end(struct end* end, struct address peer) {
  end->peer = peer;
  if (end->table == NULL) {
    enter_state(end, IBV_QPS_INIT);
    enter_state(end, IBV_QPS_RTR);
    if (end->xrcd == NULL) enter_state(end, IBV_QPS_RTS);
  }
  if (has("raw") && end->flow == NULL) steer_frames(end);
  if (has("ud") && end->ah == NULL) {
    struct ibv_ah_attr path = path_to_peer(end);
    end->ah = ibv_create_ah(end->pd, &path);
    REQUIRE(end->ah != NULL);
  }
}

struct end open_end_to(int socket, enum role role) {
  struct end end = open_end(role, kAmple);
  struct address peer;
  tell(socket, &end.own, sizeof(end.own));
  hear(socket, &peer, sizeof(peer));
  connect_end(&end, peer);
  meet(socket);
  return end;
}

#define DESTROY(verb, object)                       \
  do {                                              \
    REQUIRE((object) == NULL || verb(object) == 0); \
    (object) = NULL;                                \
  } while (0)

void destroy_queues(struct end* end) {
  DESTROY(ibv_destroy_flow, end->flow);
  DESTROY(ibv_destroy_qp, end->qp);
  DESTROY(ibv_destroy_rwq_ind_table, end->table);
  DESTROY(ibv_destroy_wq, end->wq);
  DESTROY(ibv_destroy_srq, end->srq);
}

void close_end(struct end* end) {
  destroy_queues(end);
  release_buffers(end->pd);
  DESTROY(ibv_destroy_ah, end->ah);
  DESTROY(ibv_close_xrcd, end->xrcd);
  DESTROY(ibv_destroy_cq, end->cq);
  DESTROY(ibv_destroy_comp_channel, end->channel);
  DESTROY(ibv_dealloc_pd, end->pd);
  DESTROY(ibv_close_device, end->context);
}

void connect_link(struct link* link) {
  connect_end(&link->from, link->to.own);
  connect_end(&link->to, link->from.own);
}

struct link open_link(struct sizes sizes) {
  struct link link = {open_end(kSender, sizes), open_end(kReceiver, sizes)};
  connect_link(&link);
  return link;
}

void close_link(struct link* link) {
  close_end(&link->from);
  close_end(&link->to);
}

uint32_t receiving_number(const struct end* end) {
  if (end->srq != NULL) return 0;
  return end->wq != NULL ? end->wq->wq_num : end->qp->qp_num;
}
