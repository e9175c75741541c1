// Usage: changed_buffer ROUNDS [leak | kill | wait]
//
// Changes a WRITE's buffer before its completion, ROUNDS times. Then it destroys its objects,
// unless it is told to leak them, to kill itself, or to print a line and wait for its input to end.
#include <signal.h>
#include <unistd.h>

#define VERB(name) name
#include "ends.h"

static char source[4096], target[4096];

static inline __attribute__((always_inline)) int post(struct ibv_qp* qp, struct ibv_send_wr* wr) {
  struct ibv_send_wr* refused = NULL;
  return ibv_post_send(qp, wr, &refused);  // the post
}

__attribute__((noinline)) void write_and_change(const struct end* from, uint32_t lkey,
                                                uint32_t rkey) {
  struct ibv_sge entry = {(uintptr_t)source, sizeof(source), lkey};
  struct ibv_send_wr request = {.wr_id = 0xfedcba9876543211,
                                .sg_list = &entry,
                                .num_sge = 1,
                                .opcode = IBV_WR_RDMA_WRITE,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {(uintptr_t)target, rkey}};
  require(post(from->qp, &request) == 0, "post");  // the inlined call
  ++source[100];
  struct ibv_wc done;
  while (ibv_poll_cq(from->cq, 1, &done) == 0) continue;
  require(done.status == IBV_WC_SUCCESS, "the completion");
}

static void close_end(const struct end* end, struct ibv_mr* region) {
  struct ibv_context* context = end->pd->context;
  require(ibv_destroy_qp(end->qp) == 0 && ibv_dereg_mr(region) == 0 &&
              ibv_destroy_cq(end->cq) == 0 && ibv_dealloc_pd(end->pd) == 0 &&
              ibv_close_device(context) == 0,
          "close");
}

int main(int argc, char** argv) {
  require(argc > 1, "the number of rounds");
  const char* ending = argc > 2 ? argv[2] : "";
  // A host of a cluster has one device.
  struct ibv_device** devices = ibv_get_device_list(NULL);
  struct end from, to;
  open_end(&from, devices[0]);
  open_end(&to, devices[0]);
  ibv_free_device_list(devices);
  connect_end(&from, &to);
  connect_end(&to, &from);
  const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  struct ibv_mr* local = ibv_reg_mr(from.pd, source, sizeof(source), 0);
  struct ibv_mr* remote = ibv_reg_mr(to.pd, target, sizeof(target), access);
  require(local != NULL && remote != NULL, "two regions");

  for (int left = atoi(argv[1]); left > 0; --left) {
    write_and_change(&from, local->lkey, remote->rkey);  // the call in main
  }

  if (strcmp(ending, "leak") == 0) return 0;
  if (strcmp(ending, "kill") == 0) raise(SIGKILL);
  if (strcmp(ending, "wait") == 0) {
    puts("waiting");
    fflush(stdout);
    while (getchar() != EOF) continue;
  }
  close_end(&from, local);
  close_end(&to, remote);
  return 0;
}
