// Steers two tenants' VXLAN traffic to a raw packet queue pair each, and prints the flow tags.
// It uses nothing but libibverbs.
//
//   urnic run -- urnic-vxlan-example [RECEIVING-DEVICE [SENDING-DEVICE]]

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PORT = 1, DEPTH = 8, TENANTS = 2, VXLAN_PORT = 4789, WAIT_MS = 5000 };

struct flow {
  int tenant;  // -1 for traffic that has no rule
  uint32_t vni;
  uint16_t inner_port;
  uint32_t tag;
};

// The stray frame goes first, so that a queue pair that wrongly gets it sees it before its own.
static const struct flow flows[] = {
    {.tenant = -1, .vni = 300, .inner_port = 53},
    {.tenant = 0, .vni = 100, .inner_port = 53, .tag = 0x100053},
    {.tenant = 0, .vni = 100, .inner_port = 443, .tag = 0x100443},
    {.tenant = 1, .vni = 200, .inner_port = 53, .tag = 0x200053},
};
enum { FLOWS = sizeof(flows) / sizeof(flows[0]) };

struct __attribute__((packed)) headers {
  struct ether_header eth;
  struct iphdr ip;
  struct udphdr udp;
};

struct __attribute__((packed)) frame {
  struct headers outer;
  uint32_t vxlan_flags;
  uint32_t vxlan_vni;
  struct headers inner;
};

struct device {
  struct ibv_context* context;
  struct ibv_pd* pd;
  uint8_t mac[ETH_ALEN];
};

struct queue {
  struct ibv_cq_ex* cq;
  struct ibv_qp* qp;
  struct ibv_mr* mr;
  struct frame frames[DEPTH];
};

static void check(int ok, const char* what) {
  if (ok) return;
  fprintf(stderr, "cannot %s: %s\n", what, strerror(errno));
  exit(EXIT_FAILURE);
}

// For the verbs that return an errno.
static void check_status(int status, const char* what) {
  errno = status;
  check(status == 0, what);
}

static struct device open_device(const char* name) {
  struct device device = {0};
  struct ibv_device** list = ibv_get_device_list(NULL);
  for (int i = 0; list != NULL && list[i] != NULL && device.context == NULL; ++i) {
    if (strcmp(ibv_get_device_name(list[i]), name) != 0) continue;
    device.context = ibv_open_device(list[i]);
    check(device.context != NULL, "open the device");
  }
  if (device.context == NULL) {
    fprintf(stderr, "there is no device %s; try: urnic run -- urnic-vxlan-example\n", name);
    exit(EXIT_FAILURE);
  }
  ibv_free_device_list(list);
  device.pd = ibv_alloc_pd(device.context);
  check(device.pd != NULL, "allocate a protection domain");

  // GID 0 is the link-local address, which ends in the MAC's modified EUI-64.
  union ibv_gid gid;
  check(ibv_query_gid(device.context, PORT, 0, &gid) == 0, "read GID 0");
  memcpy(device.mac, &gid.raw[8], 3);
  memcpy(device.mac + 3, &gid.raw[13], 3);
  device.mac[0] ^= 2;
  return device;
}

static void open_queue(struct queue* queue, const struct device* device) {
  struct ibv_cq_init_attr_ex cq = {.cqe = DEPTH, .wc_flags = IBV_WC_EX_WITH_FLOW_TAG};
  queue->cq = ibv_create_cq_ex(device->context, &cq);
  check(queue->cq != NULL, "create a completion queue");
  queue->mr = ibv_reg_mr(device->pd, queue->frames, sizeof(queue->frames), IBV_ACCESS_LOCAL_WRITE);
  check(queue->mr != NULL, "register memory");

  struct ibv_qp_init_attr init = {
      .send_cq = ibv_cq_ex_to_cq(queue->cq),
      .recv_cq = ibv_cq_ex_to_cq(queue->cq),
      .cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
      .qp_type = IBV_QPT_RAW_PACKET};
  queue->qp = ibv_create_qp(device->pd, &init);
  check(queue->qp != NULL, "create a raw packet queue pair");
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = PORT};
  check_status(ibv_modify_qp(queue->qp, &attr, IBV_QP_STATE | IBV_QP_PORT), "move to INIT");
  attr.qp_state = IBV_QPS_RTR;
  check_status(ibv_modify_qp(queue->qp, &attr, IBV_QP_STATE), "move to RTR");
  attr.qp_state = IBV_QPS_RTS;
  check_status(ibv_modify_qp(queue->qp, &attr, IBV_QP_STATE), "move to RTS");
}

static struct ibv_sge slot(struct queue* queue, int index) {
  return (struct ibv_sge){(uintptr_t)&queue->frames[index], sizeof(struct frame), queue->mr->lkey};
}

static void post_receives(struct queue* queue) {
  for (int i = 0; i < DEPTH; ++i) {
    struct ibv_sge sge = slot(queue, i);
    struct ibv_recv_wr wr = {.wr_id = i, .sg_list = &sge, .num_sge = 1};
    struct ibv_recv_wr* bad = NULL;
    check_status(ibv_post_recv(queue->qp, &wr, &bad), "post a receive");
  }
}

// Match fields are in network order, with the VNI in the low 24 bits. The tag is in host order.
static void steer(const struct flow* flow, struct ibv_qp* qp) {
  struct {
    struct ibv_flow_attr attr;
    struct ibv_flow_spec_tunnel vxlan;
    struct ibv_flow_spec_tcp_udp inner_udp;
    struct ibv_flow_spec_action_tag tag;
  } rule = {
      .attr = {.type = IBV_FLOW_ATTR_NORMAL, .size = sizeof(rule), .num_of_specs = 3, .port = PORT},
      .vxlan = {.type = IBV_FLOW_SPEC_VXLAN_TUNNEL,
                .size = sizeof(rule.vxlan),
                .val.tunnel_id = htonl(flow->vni),
                .mask.tunnel_id = htonl(0xffffff)},
      .inner_udp = {.type = IBV_FLOW_SPEC_UDP | IBV_FLOW_SPEC_INNER,
                    .size = sizeof(rule.inner_udp),
                    .val.dst_port = htons(flow->inner_port),
                    .mask.dst_port = 0xffff},
      .tag = {.type = IBV_FLOW_SPEC_ACTION_TAG, .size = sizeof(rule.tag), .tag_id = flow->tag},
  };
  check(ibv_create_flow(qp, &rule.attr) != NULL, "create a flow rule");
}

// Ethernet, IPv4 and UDP headers from 192.0.2.1 to 192.0.2.2, for a frame of `bytes`.
static struct headers make_headers(const struct device* from, const struct device* to,
                                   uint16_t port, size_t bytes) {
  struct iphdr ip = {.version = 4,
                     .ihl = 5,
                     .tot_len = htons(bytes - ETH_HLEN),
                     .ttl = 64,
                     .protocol = IPPROTO_UDP,
                     .saddr = inet_addr("192.0.2.1"),
                     .daddr = inet_addr("192.0.2.2")};
  uint16_t words[sizeof(ip) / 2];
  memcpy(words, &ip, sizeof(ip));
  uint32_t sum = 0;
  for (size_t i = 0; i < sizeof(ip) / 2; ++i) sum += words[i];
  ip.check = ~(sum % 0xffff);

  struct headers headers = {
      .eth.ether_type = htons(ETHERTYPE_IP),
      .ip = ip,
      .udp = {.source = htons(49152),
              .dest = htons(port),
              .len = htons(bytes - ETH_HLEN - sizeof(ip))},
  };
  memcpy(headers.eth.ether_shost, from->mac, ETH_ALEN);
  memcpy(headers.eth.ether_dhost, to->mac, ETH_ALEN);
  return headers;
}

static void send_frames(struct queue* queue, const struct device* from, const struct device* to) {
  for (int i = 0; i < FLOWS; ++i) {
    queue->frames[i] = (struct frame){
        .outer = make_headers(from, to, VXLAN_PORT, sizeof(struct frame)),
        .vxlan_flags = htonl(0x08000000),
        .vxlan_vni = htonl(flows[i].vni << 8),
        .inner = make_headers(from, to, flows[i].inner_port, sizeof(struct headers))};
    struct ibv_sge sge = slot(queue, i);
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
    struct ibv_send_wr* bad = NULL;
    check_status(ibv_post_send(queue->qp, &wr, &bad), "post a send");
  }
}

// Waits for the queue's next frame, prints it and says whether it is `flow`'s.
static int receive(struct queue* queue, const struct flow* flow) {
  struct ibv_poll_cq_attr attr = {0};
  int status = 0;
  for (int ms = 0; (status = ibv_start_poll(queue->cq, &attr)) == ENOENT && ms < WAIT_MS; ++ms) {
    usleep(1000);
  }
  check_status(status == ENOENT ? ETIMEDOUT : status, "receive a frame");
  if (queue->cq->status != IBV_WC_SUCCESS) {
    fprintf(stderr, "a receive failed: %s\n", ibv_wc_status_str(queue->cq->status));
    exit(EXIT_FAILURE);
  }
  const struct frame* frame = &queue->frames[queue->cq->wr_id];
  const uint32_t tag = ibv_wc_read_flow_tag(queue->cq);
  ibv_end_poll(queue->cq);

  const uint32_t vni = ntohl(frame->vxlan_vni) >> 8;
  const uint16_t port = ntohs(frame->inner.udp.dest);
  printf("tenant %d: VNI %u, inner UDP port %u, tag 0x%06x\n", flow->tenant, vni, port, tag);
  return vni == flow->vni && port == flow->inner_port && tag == flow->tag;
}

int main(int argc, char** argv) {
  if (argc > 3 || (argc > 1 && argv[1][0] == '-')) {
    fprintf(stderr, "usage: %s [RECEIVING-DEVICE [SENDING-DEVICE]]\n", argv[0]);
    return EXIT_FAILURE;
  }
  const struct device receiver = open_device(argc > 1 ? argv[1] : "urnic1");
  const struct device sender = open_device(argc > 2 ? argv[2] : "urnic0");

  static struct queue tenants[TENANTS];
  for (int i = 0; i < TENANTS; ++i) {
    open_queue(&tenants[i], &receiver);
    post_receives(&tenants[i]);
  }
  for (int i = 0; i < FLOWS; ++i) {
    if (flows[i].tenant >= 0) steer(&flows[i], tenants[flows[i].tenant].qp);
  }

  static struct queue out;
  open_queue(&out, &sender);
  send_frames(&out, &sender, &receiver);

  for (int i = 0; i < FLOWS; ++i) {
    if (flows[i].tenant < 0 || receive(&tenants[flows[i].tenant], &flows[i])) continue;
    fprintf(stderr, "expected VNI %u, inner UDP port %u, tag 0x%06x\n", flows[i].vni,
            flows[i].inner_port, flows[i].tag);
    return EXIT_FAILURE;
  }
  printf("VNI %u matched no rule and reached no tenant\n", flows[0].vni);
  return EXIT_SUCCESS;  // exiting releases the rules, queues and devices
}
