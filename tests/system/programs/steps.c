// Takes the steps that its arguments name, for the tests of what urnic reports about a program.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define VERB(name) name
#include "ends.h"

enum { kThreads = 4, kNobody = 65534, kQkey = 7 };

static char source[kBytes], target[kBytes];

/// urnic's two come after the machine's.
static struct ibv_device* device_numbered(int number) {
  int count = 0;
  struct ibv_device** devices = ibv_get_device_list(&count);
  require(count >= 2, "two devices");
  return devices[count - 2 + number];
}

static struct end new_end(int device) {
  struct end end;
  open_end(&end, device_numbered(device));
  return end;
}

static struct ibv_qp* ready_qp(const struct end* end, enum ibv_qp_type type) {
  struct ibv_qp_init_attr wanted = {
      .send_cq = end->cq, .recv_cq = end->cq, .cap = {1, 1, 1, 1, 64}, .qp_type = type};
  struct ibv_qp* qp = ibv_create_qp(end->pd, &wanted);
  require(qp != NULL, "a QP");
  const int is_ud = type == IBV_QPT_UD;
  const int masks[] = {[IBV_QPS_INIT] = IBV_QP_PORT | (is_ud ? IBV_QP_PKEY_INDEX | IBV_QP_QKEY : 0),
                       [IBV_QPS_RTS] = is_ud ? IBV_QP_SQ_PSN : 0};
  for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; ++state) {
    struct ibv_qp_attr attributes = {.qp_state = state, .qkey = kQkey, .port_num = 1};
    require(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | masks[state]) == 0, "modify");
  }
  return qp;
}

/// Sends 60 inline bytes, and returns the completion's status.
static int send_inline(struct ibv_qp* qp, struct ibv_send_wr request) {
  struct ibv_sge entry = {(uintptr_t)source, 60, 0};
  request.sg_list = &entry;
  request.num_sge = 1;
  request.opcode = IBV_WR_SEND;
  request.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
  struct ibv_send_wr* refused = NULL;
  require(ibv_post_send(qp, &request, &refused) == 0, "post");
  struct ibv_wc done;
  while (ibv_poll_cq(qp->send_cq, 1, &done) == 0) usleep(1000);
  return done.status;
}

static void write_between(int is_on_one_device) {
  struct end from, to;
  if (is_on_one_device) {
    from = new_end(0);
    to = new_end(0);
    connect_end(&from, &to);
    connect_end(&to, &from);
  } else {
    open_ends(&from, &to);
  }
  const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  write_region(&from, ibv_reg_mr(from.pd, source, kBytes, 0),
               ibv_reg_mr(to.pd, target, kBytes, access), (uintptr_t)target);
}

static void send_unreceived_datagram(void) {
  const struct end from = new_end(0), to = new_end(1);
  struct ibv_ah_attr address = {
      .grh = {.dgid = to.gid, .sgid_index = kGidIndex}, .is_global = 1, .port_num = 1};
  const struct ibv_send_wr request = {
      .wr.ud = {ibv_create_ah(from.pd, &address), ready_qp(&to, IBV_QPT_UD)->qp_num, kQkey}};
  require(send_inline(ready_qp(&from, IBV_QPT_UD), request) == IBV_WC_SUCCESS, "the datagram");
  // Each query waits for a pass of the daemon's loop, so the QP is still there when it arrives.
  struct ibv_port_attr port;
  for (int i = 0; i < 3; ++i) require(ibv_query_port(to.pd->context, 1, &port) == 0, "a query");
}

static void send_frame(void) {
  const struct end end = new_end(0);
  memset(source, 0xff, sizeof(source));
  require(send_inline(ready_qp(&end, IBV_QPT_RAW_PACKET), (struct ibv_send_wr){0}) == 0, "a frame");
}

/// The peer is destroyed first, and was connected in turn only if `is_mutual`.
static void send_to_destroyed_qp(int is_mutual) {
  struct end from = new_end(0), to = new_end(1);
  from.timeout = 8;
  connect_end(&from, &to);
  if (is_mutual) connect_end(&to, &from);
  require(ibv_destroy_qp(to.qp) == 0, "destroy");
  require(send_inline(from.qp, (struct ibv_send_wr){0}) == IBV_WC_RETRY_EXC_ERR, "no answer");
}

/// The daemon refuses the first call, and the shim the second.
static void* make_two_mistakes(void* device) {
  const struct end end = new_end((intptr_t)device);
  struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTS};
  require(ibv_modify_qp(end.qp, &attributes, IBV_QP_STATE) != 0, "a skipped state");
  struct ibv_recv_wr request = {0}, *refused = NULL;
  require(ibv_post_recv(end.qp, &request, &refused) != 0, "a receive in RESET");
  return NULL;
}

static void make_mistakes_in_threads(void) {
  pthread_t threads[kThreads];
  for (intptr_t i = 0; i < kThreads; ++i) {
    require(pthread_create(&threads[i], NULL, make_two_mistakes, (void*)(i % 2)) == 0, "a thread");
  }
  for (int i = 0; i < kThreads; ++i) pthread_join(threads[i], NULL);
}

static void probe(void) {
  const struct end end = new_end(0);
  struct ibv_cq* cq = NULL;
  for (int size = 1 << 30; size > 1 << 27; size /= 2) {
    cq = ibv_create_cq(end.pd->context, size, NULL, NULL, 0);
  }
  struct ibv_qp_init_attr wanted = {
      .send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_DRIVER};
  require(cq == NULL && ibv_create_qp(end.pd, &wanted) == NULL, "two refusals");
  require(ibv_destroy_cq(end.cq) != 0, "a CQ that is in use");
}

/// Stays behind, and calls a verb once the daemon has gone.
static void outlive_the_run(void) {
  int ready[2];
  require(pipe(ready) == 0, "a pipe");
  if (fork() != 0) exit(read(ready[0], source, 1) != 1);
  const struct end end = new_end(0);
  require(write(ready[1], "", 1) == 1, "ready");
  struct ibv_async_event event;
  require(ibv_get_async_event(end.pd->context, &event) == 0, "an event");
  while (ibv_alloc_pd(end.pd->context) != NULL) usleep(1000);
  puts("outlived");
}

static void take_step(const char* step) {
  if (strcmp(step, "list") == 0) {
    ibv_get_device_list(NULL);
  } else if (strcmp(step, "open") == 0) {
    ibv_open_device(device_numbered(0));
  } else if (strcmp(step, "qp") == 0) {
    new_end(0);
  } else if (strcmp(step, "write") == 0) {
    write_between(/*is_on_one_device=*/0);
  } else if (strcmp(step, "write-to-self") == 0) {
    write_between(/*is_on_one_device=*/1);
  } else if (strcmp(step, "datagram") == 0) {
    send_unreceived_datagram();
  } else if (strcmp(step, "frame") == 0) {
    send_frame();
  } else if (strcmp(step, "send-late") == 0) {
    send_to_destroyed_qp(1);
  } else if (strcmp(step, "send-astray") == 0) {
    send_to_destroyed_qp(0);
  } else if (strcmp(step, "mistakes") == 0) {
    make_mistakes_in_threads();
  } else if (strcmp(step, "probe") == 0) {
    probe();
  } else if (strcmp(step, "outlive") == 0) {
    outlive_the_run();
  } else if (strcmp(step, "fork") == 0) {
    if (fork() == 0) exit(0);
    wait(NULL);
  } else if (strcmp(step, "close-all") == 0) {
    closefrom(0);
  } else if (strcmp(step, "chdir") == 0) {
    require(chdir("/") == 0, step);
  } else if (strcmp(step, "setuid") == 0) {
    require(setuid(kNobody) == 0, step);
  } else if (strcmp(step, "die") == 0) {
    raise(SIGKILL);
  } else {
    require(0, step);
  }
}

int main(int count, char** steps) {
  for (int i = 1; i < count; ++i) take_step(steps[i]);
  return 0;
}
