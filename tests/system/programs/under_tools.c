// Usage: under_tools SCENARIO...
//
// Correct uses of verbs that Valgrind and the sanitizers must accept, and bugs that they must find.
// As in real programs, buffers come from malloc, and structures have only the fields that are used.

#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { kGidIndex = 1, kQkey = 7, kGrhBytes = 40, kSmall = 1000, kLarge = 256 << 10, kFill = 0x5a };
enum { kLocal = IBV_ACCESS_LOCAL_WRITE };
enum { kRemote = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };
/// How a link is made. With kExtended it posts through ibv_wr_* and polls through ibv_start_poll.
enum { kExtended = 1, kShared = 2, kDatagram = 4, kStyles = 8 };

struct end {
  struct ibv_pd* pd;
  struct ibv_comp_channel* channel;
  struct ibv_cq_ex* cq;
  struct ibv_srq* srq;
  struct ibv_qp* qp;
  struct ibv_ah* ah;
};

struct link {
  int style;
  struct end from;
  struct end to;
};

static struct ibv_pd* pds[2];

static struct ibv_pd* open_device(int index) {
  int count = 0;
  struct ibv_device** devices = ibv_get_device_list(&count);
  REQUIRE(count >= 2);
  struct ibv_context* context = ibv_open_device(devices[count - 2 + index]);
  ibv_free_device_list(devices);
  REQUIRE(context != NULL);
  return ibv_alloc_pd(context);
}

static void close_device(struct ibv_pd* pd) {
  struct ibv_context* context = pd->context;
  REQUIRE(ibv_dealloc_pd(pd) == 0 && ibv_close_device(context) == 0);
}

static struct end make_end(int index, int style, uint32_t depth) {
  if (pds[index] == NULL) pds[index] = open_device(index);
  struct end end = {pds[index], ibv_create_comp_channel(pds[index]->context), 0, 0, 0, 0};
  struct ibv_cq_init_attr_ex cq = {.cqe = 2 * depth, .channel = end.channel};
  REQUIRE((end.cq = ibv_create_cq_ex(end.pd->context, &cq)) != NULL);
  if (style & kShared)
    end.srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {depth, 2, 0}});
  struct ibv_qp_init_attr_ex qp = {.send_cq = ibv_cq_ex_to_cq(end.cq),
                                   .recv_cq = ibv_cq_ex_to_cq(end.cq),
                                   .srq = end.srq,
                                   .cap = {depth, depth, 2, 2, 0},
                                   .qp_type = style & kDatagram ? IBV_QPT_UD : IBV_QPT_RC,
                                   .sq_sig_all = 1,
                                   .comp_mask = IBV_QP_INIT_ATTR_PD,
                                   .pd = end.pd,
                                   .send_ops_flags = IBV_QP_EX_WITH_SEND};
  if (style & kExtended) qp.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  if (!(style & kDatagram)) {
    qp.send_ops_flags |=
        IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  }
  REQUIRE((end.qp = ibv_create_qp_ex(end.pd->context, &qp)) != NULL);
  return end;
}

static void connect_end(struct end* own, const struct end* peer) {
  static const int connected[] = {
      [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
      [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
      [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                      IBV_QP_MAX_QP_RD_ATOMIC};
  static const int datagram[] = {[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
                                 [IBV_QPS_RTS] = IBV_QP_SQ_PSN};
  struct ibv_qp_attr* attr = malloc(sizeof(*attr));
  attr->ah_attr = (struct ibv_ah_attr){
      .grh = {.sgid_index = kGidIndex, .hop_limit = 64}, .is_global = 1, .port_num = 1};
  REQUIRE(ibv_query_gid(peer->pd->context, 1, kGidIndex, &attr->ah_attr.grh.dgid) == 0);
  attr->pkey_index = attr->rq_psn = attr->sq_psn = 0;
  attr->port_num = attr->max_rd_atomic = attr->max_dest_rd_atomic = attr->min_rnr_timer = 1;
  attr->retry_cnt = attr->rnr_retry = 7;
  attr->timeout = 18;
  attr->qkey = kQkey;
  attr->qp_access_flags = kRemote;
  attr->path_mtu = IBV_MTU_1024;
  attr->dest_qp_num = peer->qp->qp_num;
  const int* masks = own->qp->qp_type == IBV_QPT_UD ? datagram : connected;
  for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; ++state) {
    attr->qp_state = state;
    REQUIRE(ibv_modify_qp(own->qp, attr, IBV_QP_STATE | masks[state]) == 0);
  }
  REQUIRE((own->ah = ibv_create_ah(own->pd, &attr->ah_attr)) != NULL);
  free(attr);
}

static struct link make_deep_link(int style, uint32_t depth) {
  struct link link = {style, make_end(0, style, depth), make_end(1, style, depth)};
  connect_end(&link.from, &link.to);
  connect_end(&link.to, &link.from);
  return link;
}

static struct link make_link(int style) { return make_deep_link(style, 4); }

static void destroy_end(const struct end* end) {
  REQUIRE(ibv_destroy_qp(end->qp) == 0 && ibv_destroy_ah(end->ah) == 0);
  REQUIRE(end->srq == NULL || ibv_destroy_srq(end->srq) == 0);
  REQUIRE(ibv_destroy_cq(ibv_cq_ex_to_cq(end->cq)) == 0);
  REQUIRE(ibv_destroy_comp_channel(end->channel) == 0);
}

static void destroy_link(const struct link* link) {
  destroy_end(&link->from);
  destroy_end(&link->to);
}

static struct ibv_mr* register_bytes(const struct end* end, void* start, size_t size, int access) {
  struct ibv_mr* mr = ibv_reg_mr(end->pd, start, size, (unsigned)access);
  REQUIRE(mr != NULL);
  return mr;
}

/// A large block is whole pages, which the shim may share with the daemon.
static struct ibv_mr* new_region(const struct end* end, size_t size, int access) {
  return register_bytes(end, size == kLarge ? aligned_alloc(4096, size) : malloc(size), size,
                        access);
}

static struct ibv_mr* new_filled_region(const struct end* end, size_t size) {
  struct ibv_mr* mr = new_region(end, size, IBV_ACCESS_REMOTE_READ);
  memset(mr->addr, kFill, size);
  return mr;
}

static void free_region(struct ibv_mr* mr) {
  void* block = mr->addr;
  REQUIRE(ibv_dereg_mr(mr) == 0);
  free(block);
}

static struct ibv_sge all_of(const struct ibv_mr* mr) {
  return (struct ibv_sge){(uintptr_t)mr->addr, mr->length, mr->lkey};
}

static void require_filled(const void* start, size_t size) {
  const unsigned char* bytes = start;
  REQUIRE(bytes[0] == kFill && memcmp(bytes, bytes + 1, size - 1) == 0);
}

static void post_receive(const struct end* end, struct ibv_sge* list, int count) {
  struct ibv_recv_wr request = {.sg_list = list, .num_sge = count};
  struct ibv_recv_wr* refused;
  REQUIRE((end->srq != NULL ? ibv_post_srq_recv(end->srq, &request, &refused)
                            : ibv_post_recv(end->qp, &request, &refused)) == 0);
}

static void post_extended(const struct link* link, enum ibv_wr_opcode opcode, struct ibv_sge local,
                          struct ibv_sge remote) {
  struct ibv_qp_ex* qp = ibv_qp_to_qp_ex(link->from.qp);
  ibv_wr_start(qp);
  qp->wr_id = qp->wr_flags = 0;
  if (opcode == IBV_WR_SEND) ibv_wr_send(qp);
  if (opcode == IBV_WR_RDMA_WRITE) ibv_wr_rdma_write(qp, remote.lkey, remote.addr);
  if (opcode == IBV_WR_RDMA_READ) ibv_wr_rdma_read(qp, remote.lkey, remote.addr);
  if (link->style & kDatagram) ibv_wr_set_ud_addr(qp, link->from.ah, link->to.qp->qp_num, kQkey);
  if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    ibv_wr_atomic_fetch_add(qp, remote.lkey, remote.addr, 1);
    ibv_wr_set_sge_list(qp, 1, &local);
  } else {
    ibv_wr_set_sge(qp, local.lkey, local.addr, local.length);
  }
  REQUIRE(ibv_wr_complete(qp) == 0);
}

static void post(const struct link* link, enum ibv_wr_opcode opcode, struct ibv_sge local,
                 const struct ibv_mr* peers) {
  const struct ibv_sge remote = {peers ? (uintptr_t)peers->addr : 0, 0, peers ? peers->rkey : 0};
  if (link->style & kExtended) return post_extended(link, opcode, local, remote);
  struct ibv_send_wr request;
  request.wr_id = request.send_flags = 0;
  request.next = NULL;
  request.sg_list = &local;
  request.num_sge = 1;
  request.opcode = opcode;
  if (link->style & kDatagram) {
    request.wr.ud.ah = link->from.ah;
    request.wr.ud.remote_qpn = link->to.qp->qp_num;
    request.wr.ud.remote_qkey = kQkey;
  } else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    request.wr.atomic.remote_addr = remote.addr;
    request.wr.atomic.rkey = remote.lkey;
    request.wr.atomic.compare_add = 1;
  } else if (opcode != IBV_WR_SEND) {
    request.wr.rdma.remote_addr = remote.addr;
    request.wr.rdma.rkey = remote.lkey;
  }
  struct ibv_send_wr* refused;
  REQUIRE(ibv_post_send(link->from.qp, &request, &refused) == 0);
}

static int has_completed(const struct link* link, const struct end* end) {
  if (link->style & kExtended) {
    if (ibv_start_poll(end->cq, &(struct ibv_poll_cq_attr){0}) != 0) return 0;
    REQUIRE(end->cq->status == IBV_WC_SUCCESS && end->cq->wr_id == 0);
    ibv_end_poll(end->cq);
    return 1;
  }
  struct ibv_wc done;
  if (ibv_poll_cq(ibv_cq_ex_to_cq(end->cq), 1, &done) == 0) return 0;
  REQUIRE(done.status == IBV_WC_SUCCESS && done.wr_id == 0 && done.qp_num == end->qp->qp_num);
  return 1;
}

static void await(const struct link* link, const struct end* end) {
  while (!has_completed(link, end)) continue;
}

static void perform(const struct link* link, enum ibv_wr_opcode opcode, struct ibv_sge local,
                    const struct ibv_mr* peers) {
  post(link, opcode, local, peers);
  await(link, &link->from);
}

static void receive_in_two_parts(const struct link* link, size_t size) {
  const size_t header = link->style & kDatagram ? kGrhBytes : 0;
  struct ibv_mr* source = new_filled_region(&link->from, size);
  struct ibv_mr* target = new_region(&link->to, header + size, kLocal);
  struct ibv_sge parts[] = {all_of(target), all_of(target)};
  parts[0].length = 101;
  parts[1].addr += 101;
  parts[1].length -= 101;
  post_receive(&link->to, parts, 2);
  struct ibv_cq* cq = ibv_cq_ex_to_cq(link->to.cq);
  REQUIRE(ibv_req_notify_cq(cq, 0) == 0);
  perform(link, IBV_WR_SEND, all_of(source), NULL);
  struct ibv_cq* woken;
  void* unused;
  REQUIRE(ibv_get_cq_event(link->to.channel, &woken, &unused) == 0 && woken == cq);
  ibv_ack_cq_events(cq, 1);
  await(link, &link->to);
  require_filled((char*)target->addr + header, size);
  free_region(source);
  free_region(target);
}

static void use_one_sided(const struct link* link, size_t size) {
  struct ibv_mr* source = new_filled_region(&link->from, size);
  struct ibv_mr* peers = new_region(&link->to, size, kLocal | kRemote);
  struct ibv_mr* fetched = new_region(&link->from, size, kLocal);
  struct ibv_mr* word = new_region(&link->from, sizeof(uint64_t), kLocal);
  perform(link, IBV_WR_RDMA_WRITE, all_of(source), peers);
  require_filled(peers->addr, size);
  perform(link, IBV_WR_RDMA_READ, all_of(fetched), peers);
  require_filled(fetched->addr, size);
  perform(link, IBV_WR_ATOMIC_FETCH_AND_ADD, all_of(word), peers);
  require_filled(word->addr, sizeof(uint64_t));
  REQUIRE(*(uint64_t*)peers->addr == *(uint64_t*)word->addr + 1);
  free_region(source);
  free_region(peers);
  free_region(fetched);
  free_region(word);
}

static void transfers(void) {
  for (int style = 0; style < kStyles; ++style) {
    const struct link link = make_link(style);
    receive_in_two_parts(&link, kSmall - kGrhBytes);
    if (!(style & kDatagram)) {
      receive_in_two_parts(&link, kLarge);
      use_one_sided(&link, kSmall);
      use_one_sided(&link, kLarge);
    }
    destroy_link(&link);
  }
}

/// Regions whose addresses in requests are not the program's.
static void other_addresses(void) {
  const struct link link = make_link(0);
  struct ibv_mr* peers = new_filled_region(&link.to, kSmall);
  char* block = malloc(kSmall);
  const uint64_t iova = (uintptr_t)block % 4096 + (1 << 20);
  struct ibv_mr* moved = ibv_reg_mr_iova(link.from.pd, block, kSmall, iova, kLocal);
  perform(&link, IBV_WR_RDMA_READ, (struct ibv_sge){iova, kSmall, moved->lkey}, peers);
  require_filled(block, kSmall);

  char* other = malloc(kSmall);
  REQUIRE(ibv_rereg_mr(moved, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, other, kSmall, 0) == 0);
  free(block);
  perform(&link, IBV_WR_RDMA_READ, all_of(moved), peers);
  require_filled(other, kSmall);
  free_region(moved);

  struct ibv_mr* all = register_bytes(&link.from, NULL, SIZE_MAX, kLocal | IBV_ACCESS_ON_DEMAND);
  block = malloc(kSmall);
  perform(&link, IBV_WR_RDMA_READ, (struct ibv_sge){(uintptr_t)block, kSmall, all->lkey}, peers);
  require_filled(block, kSmall);
  REQUIRE(ibv_dereg_mr(all) == 0);

  struct ibv_dm* memory =
      ibv_alloc_dm(link.from.pd->context, &(struct ibv_alloc_dm_attr){.length = kSmall});
  struct ibv_mr* in_device =
      ibv_reg_dm_mr(link.from.pd, memory, 0, kSmall, kLocal | IBV_ACCESS_ZERO_BASED);
  free(block);
  block = malloc(kSmall);
  perform(&link, IBV_WR_RDMA_READ, (struct ibv_sge){0, kSmall, in_device->lkey}, peers);
  REQUIRE(ibv_memcpy_from_dm(block, memory, 0, kSmall) == 0);
  require_filled(block, kSmall);
  REQUIRE(ibv_dereg_mr(in_device) == 0 && ibv_free_dm(memory) == 0);
  free(block);
  free_region(peers);
  destroy_link(&link);
}

static char* map_pages(size_t size) {
  char* pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(pages != MAP_FAILED);
  return pages;
}

/// As a registration cache does, it lets go of memory before it deregisters.
static void changed_memory(void) {
  const struct link link = make_link(0);
  for (size_t skipped = 0; skipped <= 1; ++skipped) {
    char* pages = map_pages(kLarge);
    struct ibv_mr* mr = register_bytes(&link.to, pages + skipped, kLarge - skipped, kLocal);
    char* unset = malloc(kSmall);
    memcpy(pages, unset, kSmall);
    free(unset);
    REQUIRE(madvise(pages, kLarge / 4, MADV_DONTNEED) == 0);
    REQUIRE(munmap(pages + kLarge / 2, kLarge / 2) == 0);
    pages = mremap(pages, kLarge / 2, 4 * kLarge, MREMAP_MAYMOVE);
    REQUIRE(pages != MAP_FAILED && munmap(pages, 4 * kLarge) == 0 && ibv_dereg_mr(mr) == 0);
  }
  struct ibv_mr* freed = new_region(&link.to, kLarge, kLocal);
  free(freed->addr);
  struct ibv_mr* grown = new_filled_region(&link.to, kLarge);
  char* block = realloc(grown->addr, 2 * kLarge + 1);
  require_filled(block, kLarge);
  REQUIRE(ibv_dereg_mr(freed) == 0 && ibv_dereg_mr(grown) == 0);

  // Whole pages around a block, which hold its red zones.
  char* first_page = (char*)((uintptr_t)block / 4096 * 4096);
  struct ibv_mr* around = register_bytes(&link.to, first_page, 2 * kLarge + 4096, kLocal | kRemote);
  require_filled(block, kLarge);
  REQUIRE(ibv_dereg_mr(around) == 0);
  free(block);
  destroy_link(&link);
}

static void forks(void) {
  // The child leaves its parent's objects alone, and must still have pointers to them as it exits.
  static struct link link;
  static struct ibv_mr* volatile source;
  static struct ibv_mr* volatile peers;
  link = make_link(0);
  source = new_filled_region(&link.from, kLarge);
  peers = new_region(&link.to, kLarge, kLocal | kRemote);
  const pid_t child = fork();
  if (child == 0) {
    require_filled(source->addr, kLarge);
    close_device(open_device(0));
    rdma_destroy_event_channel(rdma_create_event_channel());
    exit(0);
  }
  int status;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  perform(&link, IBV_WR_RDMA_WRITE, all_of(source), peers);
  require_filled(peers->addr, kLarge);
  free_region(source);
  free_region(peers);
  destroy_link(&link);
}

/// Large queues' memory is cleared in another way than small ones', and then goes to other queues.
static void reused_queues(void) {
  for (uint32_t depth = 1024; depth >= 512; depth /= 2) {
    const struct link link = make_deep_link(0, depth);
    struct ibv_mr* source = new_filled_region(&link.from, 8);
    struct ibv_mr* peers = new_region(&link.to, 8, kLocal | kRemote);
    for (int i = 0; i < 8; ++i) perform(&link, IBV_WR_RDMA_WRITE, all_of(source), peers);
    for (int i = 0; i < 2000; ++i)
      REQUIRE(!has_completed(&link, &link.from) && !has_completed(&link, &link.to));
    free_region(source);
    free_region(peers);
    destroy_link(&link);
  }
}

/// The shim's hook of syscall() is given registers that hold no argument.
static void unset_arguments(void) {
  long* volatile unset = malloc(sizeof(long));
  REQUIRE(syscall(SYS_getpid, *unset, *unset, *unset, *unset, *unset, *unset) == getpid());
  free(unset);
}

static pthread_t start(void* (*function)(void*), void* argument) {
  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, function, argument) == 0);
  return thread;
}

static void* open_and_close(void* unused) {
  for (int i = 0; i < 4; ++i) {
    const struct end end = {.pd = open_device(i % 2)};
    free_region(new_region(&end, kLarge, kLocal));
    struct rdma_event_channel* channel = rdma_create_event_channel();
    REQUIRE(channel != NULL);
    rdma_destroy_event_channel(channel);
    close_device(end.pd);
  }
  return unused;
}

/// Run first, it has several threads make the process's first calls.
static void unrelated_threads(void) {
  pthread_t threads[3];
  for (int i = 0; i < 3; ++i) threads[i] = start(open_and_close, NULL);
  for (int i = 0; i < 3; ++i) pthread_join(threads[i], NULL);
}

/// Only completions order the accesses to these numbers.
struct handover {
  struct link link;
  struct ibv_mr* target;
  long before_receive;
  long before_send;
  atomic_int has_posted_receive;
};

static void* post_one_receive(void* argument) {
  struct handover* handover = argument;
  struct ibv_sge buffer = all_of(handover->target);
  handover->before_receive = 1;
  post_receive(&handover->link.to, &buffer, 1);
  atomic_store_explicit(&handover->has_posted_receive, 1, memory_order_relaxed);
  return NULL;
}

static void* await_receive(void* argument) {
  struct handover* handover = argument;
  await(&handover->link, &handover->link.to);
  REQUIRE(handover->before_receive == 1 && handover->before_send == 1);
  return NULL;
}

static void* await_send(void* argument) {
  struct handover* handover = argument;
  await(&handover->link, &handover->link.from);
  REQUIRE(handover->before_send == 1);
  return NULL;
}

static void handovers(void) {
  for (int style = 0; style < kStyles; ++style) {
    struct handover handover = {.link = make_link(style)};
    handover.target = new_region(&handover.link.to, kLarge, kLocal);
    struct ibv_mr* source = new_filled_region(&handover.link.from, 8);
    const pthread_t threads[] = {start(await_receive, &handover), start(await_send, &handover),
                                 start(post_one_receive, &handover)};
    while (!atomic_load_explicit(&handover.has_posted_receive, memory_order_relaxed)) usleep(100);
    handover.before_send = 1;
    post(&handover.link, IBV_WR_SEND, all_of(source), NULL);
    for (int i = 0; i < 3; ++i) pthread_join(threads[i], NULL);
    free_region(source);
    free_region(handover.target);
    destroy_link(&handover.link);
  }
}

static long before_connect;

static void echo(struct rdma_cm_id* id, int is_server) {
  char* buffer = malloc(2 * kSmall);
  struct ibv_mr* mr = rdma_reg_msgs(id, buffer, 2 * kSmall);
  REQUIRE(mr != NULL && rdma_post_recv(id, NULL, buffer, kSmall, mr) == 0);
  REQUIRE((is_server ? rdma_accept(id, NULL) : rdma_connect(id, NULL)) == 0);
  memset(buffer + kSmall, kFill, kSmall);
  REQUIRE(rdma_post_send(id, NULL, buffer + kSmall, kSmall, mr, IBV_SEND_SIGNALED) == 0);
  struct ibv_wc done;
  REQUIRE(rdma_get_send_comp(id, &done) == 1 && rdma_get_recv_comp(id, &done) == 1);
  require_filled(buffer, kSmall);
  free_region(mr);
}

static void* serve(void* listener) {
  struct rdma_cm_id* id;
  REQUIRE(rdma_get_request(listener, &id) == 0 && before_connect == 1);
  echo(id, 1);
  return id;
}

static struct rdma_cm_id* endpoint(int flags) {
  struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  struct rdma_addrinfo* found;
  struct ibv_qp_init_attr wanted = {.cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  struct rdma_cm_id* id;
  REQUIRE(rdma_getaddrinfo(getenv("URNIC0_ADDR"), "7012", &hints, &found) == 0);
  REQUIRE(rdma_create_ep(&id, found, NULL, &wanted) == 0);
  rdma_freeaddrinfo(found);
  return id;
}

static void connections(void) {
  struct rdma_cm_id* listener = endpoint(RAI_PASSIVE);
  struct rdma_cm_id* client = endpoint(0);
  REQUIRE(rdma_listen(listener, 1) == 0);
  const pthread_t thread = start(serve, listener);
  before_connect = 1;
  echo(client, 0);
  void* server;
  pthread_join(thread, &server);
  rdma_destroy_ep(client);
  rdma_destroy_ep(server);
  rdma_destroy_ep(listener);
}

static void bug_overflow(void) {
  const struct link link = make_link(0);
  char* block = aligned_alloc(4096, kLarge);
  struct ibv_mr* mr = register_bytes(&link.to, block, kLarge + 4096, kLocal | kRemote);
  ((volatile char*)mr->addr)[kLarge] = 1;
  free_region(mr);
  destroy_link(&link);
}

static void bug_use_after_free(void) {
  const struct link link = make_link(0);
  struct ibv_mr* mr = new_region(&link.to, kLarge, kLocal | kRemote);
  char* volatile block = mr->addr;
  free(mr->addr);
  REQUIRE(ibv_dereg_mr(mr) == 0);
  printf("%d\n", block[kLarge / 2]);
  destroy_link(&link);
}

/// A READ into the null region names the byte, and another READ ends just before it.
static void bug_uninitialised(void) {
  const struct link link = make_link(0);
  struct ibv_mr* peers = new_filled_region(&link.to, kSmall);
  struct ibv_mr* mr = new_region(&link.from, kLarge, kLocal);
  struct ibv_mr* null = ibv_alloc_null_mr(link.from.pd);
  const uintptr_t start = (uintptr_t)mr->addr;
  perform(&link, IBV_WR_RDMA_READ, (struct ibv_sge){start, kSmall, mr->lkey}, peers);
  perform(&link, IBV_WR_RDMA_READ, (struct ibv_sge){start + kSmall, 1, null->lkey}, peers);
  if (((char*)mr->addr)[kSmall] == kFill) puts("filled");
  REQUIRE(ibv_dereg_mr(null) == 0);
  free_region(mr);
  free_region(peers);
  destroy_link(&link);
}

struct racer {
  struct link link;
  struct ibv_mr* source;
  struct ibv_mr* target;
  int turn;
};
static atomic_int turn;
static volatile long unguarded;

static void exchange_message(const struct racer* racer) {
  struct ibv_sge buffer = all_of(racer->target);
  post_receive(&racer->link.to, &buffer, 1);
  perform(&racer->link, IBV_WR_SEND, all_of(racer->source), NULL);
  await(&racer->link, &racer->link.to);
}

static void* race(void* argument) {
  const struct racer* racer = argument;
  while (atomic_load_explicit(&turn, memory_order_relaxed) != racer->turn) usleep(100);
  exchange_message(racer);
  ++unguarded;
  exchange_message(racer);
  atomic_fetch_add_explicit(&turn, 1, memory_order_relaxed);
  return NULL;
}

/// The threads take turns, and share their devices but no queue.
static void bug_race(void) {
  struct racer racers[2];
  for (int i = 0; i < 2; ++i) {
    const struct link link = make_link(0);
    racers[i] =
        (struct racer){link, new_filled_region(&link.from, 8), new_region(&link.to, 8, kLocal), i};
  }
  const pthread_t threads[] = {start(race, &racers[0]), start(race, &racers[1])};
  for (int i = 0; i < 2; ++i) pthread_join(threads[i], NULL);
  for (int i = 0; i < 2; ++i) {
    free_region(racers[i].source);
    free_region(racers[i].target);
    destroy_link(&racers[i].link);
  }
}

#define SCENARIO(name) {#name, name}
static const struct {
  const char* name;
  void (*run)(void);
} scenarios[] = {SCENARIO(unrelated_threads),
                 SCENARIO(transfers),
                 SCENARIO(other_addresses),
                 SCENARIO(changed_memory),
                 SCENARIO(forks),
                 SCENARIO(reused_queues),
                 SCENARIO(unset_arguments),
                 SCENARIO(handovers),
                 SCENARIO(connections),
                 SCENARIO(bug_overflow),
                 SCENARIO(bug_use_after_free),
                 SCENARIO(bug_uninitialised),
                 SCENARIO(bug_race)};

int main(int count, char** names) {
  for (int i = 1; i < count; ++i) {
    size_t found = 0;
    while (strcmp(scenarios[found].name, names[i]) != 0)
      REQUIRE(++found < sizeof(scenarios) / sizeof(*scenarios));
    scenarios[found].run();
  }
  for (int i = 0; i < 2; ++i) {
    if (pds[i] != NULL) close_device(pds[i]);
  }
  puts("done");
  return 0;
}
