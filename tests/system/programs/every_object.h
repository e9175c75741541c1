// What the program that harness/exports.py writes has to call functions with: one of each of a
// device's objects.
#pragma once

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

// Exported under public versions, but in no installed header.
void ibv_copy_ah_attr_from_kern(void* to, void* from);
void ibv_copy_path_rec_from_kern(void* to, void* from);
void ibv_copy_path_rec_to_kern(void* to, void* from);
void ibv_copy_qp_attr_from_kern(void* to, void* from);
int ibv_dofork_range(void* start, size_t size);
int ibv_dontfork_range(void* start, size_t size);
const char* ibv_get_sysfs_path(void);
int ibv_read_sysfs_file(const char* folder, const char* file, char* text, size_t size);
void ibv_register_driver(const char* name, void* function);

static struct {
  struct ibv_device* ibv_device;
  struct ibv_context* ibv_context;
  struct ibv_pd* ibv_pd;
  struct ibv_mr* ibv_mr;
  struct ibv_mw* ibv_mw;
  struct ibv_dm* ibv_dm;
  struct ibv_cq* ibv_cq;
  struct ibv_srq* ibv_srq;
  struct ibv_qp* ibv_qp;
  struct ibv_ah* ibv_ah;
  struct ibv_comp_channel* ibv_comp_channel;
  struct ibv_async_event* ibv_async_event;
  struct ibv_buf* ibv_buf;
} objects;

static inline void* made(void* object) {
  if (object == NULL) abort();
  return object;
}

static inline void* zeros(void) { return made(calloc(1, 4096)); }

/// An object of a kind that urnic cannot make. Each starts with its context.
static inline void* stand_in(void) {
  struct ibv_context** object = zeros();
  *object = objects.ibv_context;
  return object;
}

static inline void make_objects(void) {
  int count = 0;
  struct ibv_device** devices = made(ibv_get_device_list(&count));
  objects.ibv_device = devices[count - 1];
  struct ibv_context* context = objects.ibv_context = made(ibv_open_device(objects.ibv_device));
  struct ibv_pd* pd = objects.ibv_pd = made(ibv_alloc_pd(context));
  objects.ibv_mr = made(ibv_reg_mr(pd, zeros(), 64, 0));
  objects.ibv_mw = made(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
  objects.ibv_dm = made(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 64}));
  objects.ibv_comp_channel = made(ibv_create_comp_channel(context));
  struct ibv_cq* cq = objects.ibv_cq = made(ibv_create_cq(context, 1, NULL, NULL, 0));
  objects.ibv_srq = made(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}}));
  struct ibv_qp_init_attr qp = {
      .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  objects.ibv_qp = made(ibv_create_qp(pd, &qp));
  struct ibv_ah_attr self = {.is_global = 1, .port_num = 1};
  ibv_query_gid(context, 1, 0, &self.grh.dgid);
  objects.ibv_ah = made(ibv_create_ah(pd, &self));
  objects.ibv_async_event = zeros();
  *objects.ibv_async_event = (struct ibv_async_event){{.cq = cq}, IBV_EVENT_CQ_ERR};
#ifdef HAS_BUFFERS
  made(ibv_alloc_buf(pd, 64, &objects.ibv_buf));
#endif
}
