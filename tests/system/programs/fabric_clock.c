// Prints the device's clock and the wall clock before a WRITE, in its completion, and after it, and
// then CLOCK_MONOTONIC.
#include <inttypes.h>
#include <time.h>

#define VERB(name) name
#include "ends.h"

static uint64_t now_on(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static void print_clocks(struct ibv_context* context) {
  struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
  require(ibv_query_rt_values_ex(context, &values) == 0, "the device's clock");
  printf("%ld %" PRIu64 "\n", values.raw_clock.tv_nsec, now_on(CLOCK_REALTIME));
}

int main(void) {
  static struct end from;
  static struct end to;
  static char source[kBytes];
  static char target[kBytes];
  open_ends(&from, &to);
  const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  write_region(&from, ibv_reg_mr(from.pd, source, kBytes, access),
               ibv_reg_mr(to.pd, target, kBytes, access), (uintptr_t)target);

  struct ibv_context* context = from.pd->context;
  struct ibv_cq_init_attr_ex stamped = {.cqe = 1,
                                        .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                                    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
  struct ibv_cq_ex* cq = ibv_create_cq_ex(context, &stamped);
  require(cq != NULL, "a CQ with timestamps");
  struct ibv_qp_init_attr wanted = {.send_cq = ibv_cq_ex_to_cq(cq),
                                    .recv_cq = from.cq,
                                    .cap = {1, 1, 1, 1, 0},
                                    .qp_type = IBV_QPT_RC};
  from.qp = ibv_create_qp(from.pd, &wanted);
  wanted.send_cq = wanted.recv_cq = to.cq;
  to.qp = ibv_create_qp(to.pd, &wanted);
  require(from.qp != NULL && to.qp != NULL, "two QPs");
  connect_end(&from, &to);
  connect_end(&to, &from);

  print_clocks(context);
  struct ibv_send_wr request = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  struct ibv_send_wr* refused = NULL;
  require(ibv_post_send(from.qp, &request, &refused) == 0, "post");
  struct ibv_poll_cq_attr polling = {0};
  while (ibv_start_poll(cq, &polling) != 0) continue;
  require(cq->status == IBV_WC_SUCCESS, "the completion");
  printf("%" PRIu64 " %" PRIu64 "\n", ibv_wc_read_completion_ts(cq),
         ibv_wc_read_completion_wallclock_ns(cq));
  ibv_end_poll(cq);
  print_clocks(context);
  printf("%" PRIu64 "\n", now_on(CLOCK_MONOTONIC));
  return 0;
}
