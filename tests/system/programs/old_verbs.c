// Calls the IBVERBS_1.0 version of every verb that has two, and prints each one's name. Objects of
// that version have other layouts, so they are only passed on. The attributes used here are alike.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define OLD(name) ((__typeof__(&(name)))old_version(#name))
#define REQUIRE(condition) require(condition, #condition)

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(1);
}

static void* old_version(const char* name) {
  void* function = dlvsym(RTLD_DEFAULT, name, "IBVERBS_1.0");
  require(function != NULL, name);
  puts(name);
  return function;
}

static union ibv_gid query(struct ibv_context* context, __be64 guid) {
  struct ibv_device_attr device;
  struct ibv_port_attr port;
  union ibv_gid gid;
  __be16 pkey = 0;
  REQUIRE(OLD(ibv_query_device)(context, &device) == 0 && device.node_guid == guid);
  REQUIRE(OLD(ibv_query_port)(context, 1, (void*)&port) == 0 && port.state == IBV_PORT_ACTIVE);
  REQUIRE(OLD(ibv_query_pkey)(context, 1, 0, &pkey) == 0 && pkey == 0xffff);
  REQUIRE(OLD(ibv_query_gid)(context, 1, 0, &gid) == 0 && gid.global.interface_id == guid);
  return gid;
}

/// A channel needs a context of the current version, on which no event is waiting.
static void look_for_cq_event(void) {
  int count = 0;
  struct ibv_device** devices = ibv_get_device_list(&count);
  struct ibv_comp_channel* channel = ibv_create_comp_channel(ibv_open_device(devices[count - 1]));
  REQUIRE(channel != NULL && fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0);
  struct ibv_cq* cq = NULL;
  void* cq_context = NULL;
  REQUIRE(OLD(ibv_get_cq_event)(channel, &cq, &cq_context) == -1 && errno == EAGAIN);
}

/// A QP on an SRQ raises an event when it fails.
static void use_qp(struct ibv_context* context, struct ibv_pd* pd, struct ibv_cq* cq,
                   struct ibv_srq* srq) {
  struct ibv_qp_init_attr wanted = {
      .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {1, 0, 1, 0, 0}, .qp_type = IBV_QPT_UD};
  struct ibv_qp* qp = OLD(ibv_create_qp)(pd, &wanted);
  REQUIRE(qp != NULL);
  struct ibv_qp_attr state = {.qp_state = IBV_QPS_INIT, .port_num = 1};
  const int to_init = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
  REQUIRE(OLD(ibv_modify_qp)(qp, &state, to_init) == 0);
  const union ibv_gid group = {.raw = {0xff, 0x0e, [15] = 1}};
  REQUIRE(OLD(ibv_attach_mcast)(qp, &group, 0) == 0 && OLD(ibv_detach_mcast)(qp, &group, 0) == 0);

  state.qp_state = IBV_QPS_ERR;
  REQUIRE(OLD(ibv_modify_qp)(qp, &state, IBV_QP_STATE) == 0);
  struct ibv_async_event event;
  REQUIRE(OLD(ibv_get_async_event)(context, &event) == 0);
  REQUIRE(event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED && event.element.qp == qp);
  OLD(ibv_ack_async_event)(&event);
  REQUIRE(OLD(ibv_query_qp)(qp, &state, IBV_QP_STATE, &wanted) == 0 && wanted.srq == srq);
  REQUIRE(OLD(ibv_destroy_qp)(qp) == 0);
}

static void use_queues(struct ibv_context* context, struct ibv_pd* pd) {
  struct ibv_cq* cq = OLD(ibv_create_cq)(context, 1, NULL, NULL, 0);
  REQUIRE(cq != NULL && OLD(ibv_resize_cq)(cq, 64) == 0);
  OLD(ibv_ack_cq_events)(cq, 0);
  struct ibv_srq_init_attr sizes = {.attr = {4, 1, 0}};
  struct ibv_srq* srq = OLD(ibv_create_srq)(pd, &sizes);
  sizes.attr.max_wr = 64;
  REQUIRE(srq != NULL && OLD(ibv_modify_srq)(srq, &sizes.attr, IBV_SRQ_MAX_WR) == 0);
  struct ibv_srq_attr resized = {0};
  REQUIRE(OLD(ibv_query_srq)(srq, &resized) == 0 && resized.max_wr >= 64);
  use_qp(context, pd, cq, srq);
  REQUIRE(OLD(ibv_destroy_srq)(srq) == 0 && OLD(ibv_destroy_cq)(cq) == 0);
}

int main(void) {
  int count = 0;
  struct ibv_device** devices = OLD(ibv_get_device_list)(&count);
  REQUIRE(count > 0 && strcmp(OLD(ibv_get_device_name)(devices[count - 1]), "urnic1") == 0);
  struct ibv_context* context = OLD(ibv_open_device)(devices[count - 1]);
  REQUIRE(context != NULL);
  const union ibv_gid gid = query(context, OLD(ibv_get_device_guid)(devices[count - 1]));

  struct ibv_pd* pd = OLD(ibv_alloc_pd)(context);
  REQUIRE(pd != NULL);
  struct ibv_mr* mr = OLD(ibv_reg_mr)(pd, &count, sizeof(count), IBV_ACCESS_LOCAL_WRITE);
  struct ibv_ah_attr self = {.grh = {.dgid = gid}, .is_global = 1, .port_num = 1};
  struct ibv_ah* ah = OLD(ibv_create_ah)(pd, &self);
  REQUIRE(mr != NULL && ah != NULL);
  use_queues(context, pd);
  look_for_cq_event();

  REQUIRE(OLD(ibv_destroy_ah)(ah) == 0 && OLD(ibv_dereg_mr)(mr) == 0);
  REQUIRE(OLD(ibv_dealloc_pd)(pd) == 0 && OLD(ibv_close_device)(context) == 0);
  OLD(ibv_free_device_list)(devices);
  return 0;
}
