// Failed completions, events that are not acknowledged, and objects that are not destroyed.

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "../request.h"

/// It needs the word "extended".
void failed_completion_read(void) {
  struct link link = open_link(kAmple);
  struct ibv_cq_ex* cq = link.to.cq_ex;
  expect_report(link.to.qp->qp_num, kReceive, NULL, 0);

  post_receive(&link.to, kReceive, make_target(&link.to));
  enter_state(&link.to, IBV_QPS_ERR);
  struct ibv_poll_cq_attr attributes = {0};
  while (ibv_start_poll(cq, &attributes) != 0) usleep(1);
  REQUIRE(cq->status == IBV_WC_WR_FLUSH_ERR && cq->wr_id == kReceive);
  REQUIRE(ibv_wc_read_qp_num(cq) == link.to.qp->qp_num);
  ibv_wc_read_vendor_err(cq);
  if (has("wrong")) ibv_wc_read_opcode(cq);  // @read
  ibv_end_poll(cq);
  close_link(&link);
}

/// Gives the sender's CQ an event. It needs the word "channel".
static void cause_completion_event(const struct link* link) {
  REQUIRE(ibv_req_notify_cq(link->from.cq, 0) == 0);
  transfer(link, make_source(&link->from), make_target(&link->to));
}

/// The wrong program ends by destroying the CQ, or with "close" or "exit" in that way.
void completion_event_not_acknowledged(void) {
  struct link link = open_link(kAmple);
  expect_report(0, 0, NULL, 0);

  cause_completion_event(&link);
  take_event(&link.from);  // @event
  if (!has("wrong")) ibv_ack_cq_events(link.from.cq, 1);
  if (has("wrong") && has("exit")) exit(0);
  if (has("wrong") && has("close")) {
    ibv_close_device(link.from.context);  // @end
    return;
  }
  close_link(&link);  // @end
}

/// It needs the word "srq".
void asynchronous_event_not_acknowledged(void) {
  struct link link = open_link(kAmple);
  expect_report(0, 0, NULL, 0);

  enter_state(&link.to, IBV_QPS_ERR);
  struct ibv_async_event event;
  REQUIRE(ibv_get_async_event(link.to.context, &event) == 0);  // @event
  REQUIRE(event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED);
  if (has("wrong")) exit(0);
  ibv_ack_async_event(&event);
  close_link(&link);
}

static void* acknowledge_late(void* cq) {
  usleep(50000);
  ibv_ack_cq_events(cq, 1);
  return NULL;
}

void event_acknowledged_during_destruction(void) {
  struct link link = open_link(kAmple);
  cause_completion_event(&link);
  take_event(&link.from);
  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, acknowledge_late, link.from.cq) == 0);
  close_link(&link);
  pthread_join(thread, NULL);
}

void domains_not_destroyed(void) {
  struct link link = open_link(kAmple);
  for (int i = 0; i < 3; ++i) {
    struct ibv_pd* pd = ibv_alloc_pd(link.from.context);  // @creation
    if (!has("wrong")) REQUIRE(ibv_dealloc_pd(pd) == 0);
  }
  close_link(&link);
}
