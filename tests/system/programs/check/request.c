#include "request.h"

#include <errno.h>
#include <unistd.h>

enum { kMaxEntries = 3 };

static void list_entries(const struct buffer* buffer, struct ibv_sge* list) {
  const uint32_t each = buffer->length / buffer->entries;
  for (uint32_t i = 0; i < buffer->entries; ++i) {
    const uint64_t offset = byte_at(buffer, i * each) - buffer->bytes;
    list[i] = (struct ibv_sge){buffer->iova + offset, each, buffer->lkey};
  }
}

static int post_extended(const struct end* end, const struct ibv_send_wr* request,
                         const struct buffer* remote) {
  struct ibv_qp_ex* qp = ibv_qp_to_qp_ex(end->qp);
  ibv_wr_start(qp);
  qp->wr_id = request->wr_id;
  qp->wr_flags = request->send_flags & ~IBV_SEND_INLINE;
  switch (request->opcode) {
    case IBV_WR_SEND: ibv_wr_send(qp); break;
    case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, remote->rkey, remote->iova); break;
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      ibv_wr_rdma_write_imm(qp, remote->rkey, remote->iova, 0);
      break;
    case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, remote->rkey, remote->iova); break;
    default: ibv_wr_atomic_fetch_add(qp, remote->rkey, remote->iova, 1);
  }
  if (end->ah != NULL) ibv_wr_set_ud_addr(qp, end->ah, end->peer.qp_number, kQKey);
  if (has("xrc")) ibv_wr_set_xrc_srqn(qp, end->peer.srq_number);
  const struct ibv_sge* list = request->sg_list;
  if ((request->send_flags & IBV_SEND_INLINE) != 0) {
    ibv_wr_set_inline_data(qp, (void*)(uintptr_t)list->addr, list->length);
  } else if (request->num_sge == 1) {
    ibv_wr_set_sge(qp, list->lkey, list->addr, list->length);
  } else {
    ibv_wr_set_sge_list(qp, request->num_sge, list);
  }
  return ibv_wr_complete(qp);
}

int try_post(const struct end* end, enum ibv_wr_opcode opcode, uint64_t wr_id,
             const struct buffer* local, const struct buffer* remote, unsigned flags) {
  struct ibv_sge list[kMaxEntries];
  list_entries(local, list);
  struct ibv_send_wr request = {
      .wr_id = wr_id,
      .sg_list = list,
      .num_sge = (int)local->entries,
      .opcode = opcode,
      .send_flags = (flags & kUnsignalled) != 0 ? flags & ~kUnsignalled : flags | IBV_SEND_SIGNALED,
      .qp_type.xrc.remote_srqn = end->peer.srq_number};
  if (has("extended")) return post_extended(end, &request, remote);
  if (end->ah != NULL) {
    request.wr.ud.ah = end->ah;
    request.wr.ud.remote_qpn = end->peer.qp_number;
    request.wr.ud.remote_qkey = kQKey;
  } else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    request.wr.atomic.remote_addr = remote->iova;
    request.wr.atomic.rkey = remote->rkey;
    request.wr.atomic.compare_add = 1;
  } else if (opcode != IBV_WR_SEND) {
    request.wr.rdma.remote_addr = remote->iova;
    request.wr.rdma.rkey = remote->rkey;
  }
  struct ibv_send_wr* refused = NULL;
  return ibv_post_send(end->qp, &request, &refused);
}

void post(const struct end* end, enum ibv_wr_opcode opcode, uint64_t wr_id,
          const struct buffer* local, const struct buffer* remote, unsigned flags) {
  REQUIRE(try_post(end, opcode, wr_id, local, remote, flags) == 0);
}

void post_send(const struct end* end, uint64_t wr_id, const struct buffer* source) {
  post(end, IBV_WR_SEND, wr_id, source, NULL, 0);
}

int try_post_receive(const struct end* end, uint64_t wr_id, const struct buffer* target) {
  struct ibv_sge list[kMaxEntries];
  list_entries(target, list);
  struct ibv_recv_wr request = {.wr_id = wr_id, .sg_list = list, .num_sge = (int)target->entries};
  struct ibv_recv_wr* refused = NULL;
  if (end->srq != NULL) return ibv_post_srq_recv(end->srq, &request, &refused);
  if (end->wq != NULL) return ibv_post_wq_recv(end->wq, &request, &refused);
  return ibv_post_recv(end->qp, &request, &refused);
}

void post_receive(const struct end* end, uint64_t wr_id, const struct buffer* target) {
  REQUIRE(try_post_receive(end, wr_id, target) == 0);
}

enum ibv_wr_opcode chosen_opcode(void) {
  if (has("write")) return IBV_WR_RDMA_WRITE;
  if (has("read")) return IBV_WR_RDMA_READ;
  return has("atomic") ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_SEND;
}

bool try_poll(const struct end* end, struct ibv_wc* completion) {
  if (end->cq_ex == NULL) {
    const int count = ibv_poll_cq(end->cq, 1, completion);
    REQUIRE(count >= 0);
    return count == 1;
  }
  struct ibv_poll_cq_attr attributes = {0};
  const int error = ibv_start_poll(end->cq_ex, &attributes);
  if (error == ENOENT) return false;
  REQUIRE(error == 0);
  *completion = (struct ibv_wc){.wr_id = end->cq_ex->wr_id, .status = end->cq_ex->status};
  ibv_end_poll(end->cq_ex);
  return true;
}

struct ibv_wc await_completion(const struct end* end) {
  struct ibv_wc completion;
  while (!try_poll(end, &completion)) usleep(1);
  return completion;
}

void finish(const struct end* end, uint64_t wr_id) {
  const struct ibv_wc completion = await_completion(end);
  REQUIRE(completion.status == IBV_WC_SUCCESS);
  REQUIRE(completion.wr_id == wr_id);
}

void take_event(const struct end* end) {
  struct ibv_cq* cq = NULL;
  void* cq_context = NULL;
  REQUIRE(ibv_get_cq_event(end->channel, &cq, &cq_context) == 0 && cq == end->cq);
}

void transfer(const struct link* link, const struct buffer* source, const struct buffer* target) {
  post_receive(&link->to, kReceive, target);
  post_send(&link->from, kFirst, source);
  finish(&link->from, kFirst);
  finish(&link->to, kReceive);
}
