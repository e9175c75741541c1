// Loads libibverbs at run time, as NCCL does, and writes from one device's memory to another's.
// Usage: load_verbs LIBRARY dlvsym|dlsym|load; the last only loads the library.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kGidIndex = 1, kBytes = 10007 };

struct end {
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  struct ibv_mr* mr;
  union ibv_gid gid;
  char bytes[kBytes];
};

static void* library;
static int uses_versions;

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(1);
}

static void* find(const char* name, const char* version) {
  void* symbol = uses_versions ? dlvsym(library, name, version) : dlsym(library, name);
  require(symbol != NULL, name);
  return symbol;
}

#define VERSIONED(name, version) ((__typeof__(&(name)))find(#name, version))
#define VERB(name) VERSIONED(name, "IBVERBS_1.1")

static void open_end(struct end* end, struct ibv_device* device) {
  char path[PATH_MAX];
  snprintf(path, sizeof(path), "/sys/class/infiniband/%s/device",
           VERB(ibv_get_device_name)(device));
  char* real = realpath(path, NULL);
  require(real != NULL, path);
  free(real);

  struct ibv_context* context = VERB(ibv_open_device)(device);
  require(context != NULL && VERB(ibv_query_gid)(context, 1, kGidIndex, &end->gid) == 0, "open");
  struct ibv_pd* pd = VERB(ibv_alloc_pd)(context);
  end->cq = VERB(ibv_create_cq)(context, 1, NULL, NULL, 0);
  require(pd != NULL && end->cq != NULL, "a PD and a CQ");
  end->mr = VERSIONED(ibv_reg_mr_iova2, "IBVERBS_1.8")(
      pd, end->bytes, kBytes, (uintptr_t)end->bytes,
      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING);
  struct ibv_qp_init_attr wanted = {
      .send_cq = end->cq, .recv_cq = end->cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  end->qp = VERB(ibv_create_qp)(pd, &wanted);
  require(end->mr != NULL && end->qp != NULL, "a region and a QP");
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
      .timeout = 18,
      .retry_cnt = 7};
  for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; ++state) {
    attributes.qp_state = state;
    require(VERB(ibv_modify_qp)(own->qp, &attributes, IBV_QP_STATE | masks[state]) == 0, "modify");
  }
}

int main(int argc, char** argv) {
  static struct end from;
  static struct end to;
  require(argc == 3, "two arguments");
  library = dlopen(argv[1], RTLD_NOW);
  require(library != NULL, argv[1]);
  if (strcmp(argv[2], "load") == 0) return 0;
  uses_versions = strcmp(argv[2], "dlvsym") == 0;
  require(VERB(ibv_fork_init)() == 0, "ibv_fork_init");
  int count = 0;
  struct ibv_device** devices = VERB(ibv_get_device_list)(&count);
  require(count >= 2, "two devices");
  open_end(&from, devices[count - 2]);
  open_end(&to, devices[count - 1]);
  connect_end(&from, &to);
  connect_end(&to, &from);

  for (int i = 0; i < kBytes; ++i) from.bytes[i] = (char)(i % 251 + 1);
  struct ibv_sge source = {(uintptr_t)from.bytes, kBytes, from.mr->lkey};
  struct ibv_send_wr request = {.sg_list = &source,
                                .num_sge = 1,
                                .opcode = IBV_WR_RDMA_WRITE,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {(uintptr_t)to.bytes, to.mr->rkey}};
  struct ibv_send_wr* refused = NULL;
  require(ibv_post_send(from.qp, &request, &refused) == 0, "post");
  struct ibv_wc done;
  while (ibv_poll_cq(from.cq, 1, &done) == 0) continue;
  require(done.status == IBV_WC_SUCCESS && memcmp(from.bytes, to.bytes, kBytes) == 0, "the data");
  printf("%d bytes arrived\n", kBytes);
  return dlclose(library);
}
