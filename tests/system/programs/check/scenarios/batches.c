// Several requests in one post, and several completions in one poll.

#include <unistd.h>

#include "../request.h"

enum { kBatch = 8, kSlotBytes = 32 };

static struct ibv_sge slot_of(const struct buffer* buffer, uint32_t number) {
  return (struct ibv_sge){buffer->iova + number * kSlotBytes, kSlotBytes, buffer->lkey};
}

static void build_sends(struct ibv_qp_ex* qp, const struct buffer* source) {
  ibv_wr_start(qp);
  for (uint32_t i = 0; i < kBatch; ++i) {
    const struct ibv_sge slot = slot_of(source, i);
    qp->wr_id = i;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    ibv_wr_set_sge_list(qp, 1, &slot);
  }
}

static void post_sends(const struct end* end, const struct buffer* source) {
  if (has("extended")) {
    build_sends(ibv_qp_to_qp_ex(end->qp), source);
    REQUIRE(ibv_wr_complete(ibv_qp_to_qp_ex(end->qp)) == 0);
    return;
  }
  struct ibv_sge slots[kBatch];
  struct ibv_send_wr requests[kBatch];
  for (uint32_t i = 0; i < kBatch; ++i) {
    slots[i] = slot_of(source, i);
    requests[i] = (struct ibv_send_wr){.wr_id = i,
                                       .next = i + 1 < kBatch ? &requests[i + 1] : NULL,
                                       .sg_list = &slots[i],
                                       .num_sge = 1,
                                       .opcode = IBV_WR_SEND,
                                       .send_flags = IBV_SEND_SIGNALED};
  }
  struct ibv_send_wr* refused = NULL;
  REQUIRE(ibv_post_send(end->qp, requests, &refused) == 0);
}

static void post_receives(const struct end* end, const struct buffer* target) {
  struct ibv_sge slots[kBatch];
  struct ibv_recv_wr requests[kBatch];
  for (uint32_t i = 0; i < kBatch; ++i) {
    slots[i] = slot_of(target, i);
    requests[i] = (struct ibv_recv_wr){i, i + 1 < kBatch ? &requests[i + 1] : NULL, &slots[i], 1};
  }
  struct ibv_recv_wr* refused = NULL;
  REQUIRE((end->srq != NULL ? ibv_post_srq_recv(end->srq, requests, &refused)
                            : ibv_post_recv(end->qp, requests, &refused)) == 0);
}

/// Takes the completions from that number on, as many as one poll gives, and returns their count.
static uint32_t poll_several(const struct end* end, uint32_t first) {
  uint32_t count = 0;
  if (has("extended")) {
    struct ibv_poll_cq_attr attributes = {0};
    if (ibv_start_poll(end->cq_ex, &attributes) != 0) return 0;
    do {
      REQUIRE(end->cq_ex->status == IBV_WC_SUCCESS && end->cq_ex->wr_id == first + count++);
    } while (ibv_next_poll(end->cq_ex) == 0);
    ibv_end_poll(end->cq_ex);
    return count;
  }
  struct ibv_wc completions[kBatch];
  for (const int taken = ibv_poll_cq(end->cq, kBatch, completions); (int)count < taken; ++count)
    REQUIRE(completions[count].status == IBV_WC_SUCCESS &&
            completions[count].wr_id == first + count);
  return count;
}

static void finish_batch(const struct end* end) {
  for (uint32_t taken = 0; taken < kBatch; usleep(1)) taken += poll_several(end, taken);
}

static void require_batch(const struct buffer* target) {
  for (uint32_t i = 0; i < kBatch * kSlotBytes; ++i) REQUIRE(target->bytes[i] == message_byte(i));
}

void send_in_batch_changed(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);  // @registration
  struct buffer* target = make_target(&link.to);
  uint8_t* byte = source->bytes + 5 * kSlotBytes;
  expect_report(link.from.qp->qp_num, 5, byte, 1);

  post_sends(&link.from, source);  // @post
  post_receives(&link.to, target);
  finish_batch(&link.to);
  if (has("wrong")) *byte = kStray;
  finish_batch(&link.from);  // @poll
  *byte = kStray;
  require_batch(target);
  close_link(&link);
}

void receive_in_batch_written(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);  // @registration
  uint8_t* byte = target->bytes + 6 * kSlotBytes - 1;
  expect_report(receiving_number(&link.to), 5, byte, 1);

  post_receives(&link.to, target);  // @post
  post_sends(&link.from, source);
  finish_batch(&link.from);
  if (has("wrong")) *byte = kStray;
  finish_batch(&link.to);  // @poll
  if (!has("wrong")) require_batch(target);
  close_link(&link);
}

/// The requests of an aborted batch were never posted. It needs the word "extended".
void batch_aborted(void) {
  struct link link = open_link(kAmple);
  struct buffer* unused = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  build_sends(ibv_qp_to_qp_ex(link.from.qp), unused);
  ibv_wr_abort(ibv_qp_to_qp_ex(link.from.qp));
  free_bytes(unused);
  deregister(unused);
  transfer(&link, make_source(&link.from), target);
  REQUIRE(has_message(target));
  close_link(&link);
}
