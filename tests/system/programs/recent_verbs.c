// The verbs that came after rdma-core 44, through the headers of rdma-core 65 or later.

#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#define VERB(name) (name)
#include "ends.h"

#define REQUIRE(condition) require(condition, #condition)
#define REFUSED(call, error) require((errno = 0, (call) == NULL) && errno == (error), #call)

enum { kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, kOffset = 100 };

static void use_buffers(const struct end* from, const struct end* to) {
  struct ibv_buf* source = NULL;
  struct ibv_buf* target = NULL;
  char* source_bytes = ibv_alloc_buf(from->pd, kBytes, &source);
  char* target_bytes = ibv_alloc_buf(to->pd, kOffset + kBytes, &target);
  REQUIRE(source_bytes != NULL && target_bytes != NULL);
  REQUIRE((uintptr_t)source_bytes % sysconf(_SC_PAGESIZE) == 0);
  struct ibv_mr* whole = ibv_reg_buf_mr(from->pd, source, source_bytes, kBytes, 0);
  struct ibv_mr* part = ibv_reg_buf_mr(to->pd, target, target_bytes + kOffset, kBytes, kAccess);
  write_region(from, whole, part, (uintptr_t)target_bytes + kOffset);

  REFUSED(ibv_reg_buf_mr(from->pd, source, source_bytes + 1, kBytes, 0), EINVAL);
  REFUSED(ibv_reg_buf_mr(from->pd, source, source_bytes - 1, 2, 0), EINVAL);
  REFUSED(ibv_reg_buf_mr(ibv_alloc_pd(from->pd->context), source, source_bytes, 1, 0), EINVAL);
  REFUSED(ibv_reg_buf_mr(to->pd, source, source_bytes, 1, 0), EINVAL);
  REQUIRE(ibv_export_buf_dmabuf_fd(source) == -1 && errno == ENODATA);
  REQUIRE(ibv_dereg_mr(whole) == 0 && ibv_dereg_mr(part) == 0);
  ibv_free_buf(source);
  ibv_free_buf(target);
  REFUSED(ibv_reg_mr(from->pd, source_bytes, kBytes, 0), EFAULT);
  REFUSED(ibv_alloc_buf(from->pd, 0, &source), EINVAL);
  REFUSED(ibv_alloc_buf(from->pd, SIZE_MAX / 2, &source), ENOMEM);
}

static struct ibv_mr* register_with(const struct end* end, void* bytes, uint64_t mask) {
  struct ibv_mr_init_attr attributes = {
      .length = kBytes, .access = kAccess, .comp_mask = mask, .iova = 0x7000, .addr = bytes};
  return ibv_reg_mr_ex(end->pd, &attributes);
}

static void use_extended_registration(const struct end* from, const struct end* to) {
  static char source[kBytes];
  static _Alignas(4096) char target[kBytes];
  write_region(from, register_with(from, source, IBV_REG_MR_MASK_ADDR),
               register_with(to, target, IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA), 0x7000);

  const uint64_t dmabuf = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
  struct ibv_mr_init_attr in_file = {.length = kBytes,
                                     .access = kAccess,
                                     .comp_mask = dmabuf,
                                     .iova = 0x7000,
                                     .fd = memfd_create("target", 0),
                                     .fd_offset = 0x2000};
  REQUIRE(ftruncate(in_file.fd, 0x2000 + kBytes) == 0);
  struct ibv_mr* file_region = ibv_reg_mr_ex(to->pd, &in_file);
  REQUIRE(file_region != NULL && file_region->addr == (void*)0x2000);
  file_region->addr = mmap(NULL, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, in_file.fd, 0x2000);
  write_region(from, register_with(from, source, IBV_REG_MR_MASK_ADDR), file_region, 0x7000);

  REFUSED(register_with(to, target, dmabuf & ~IBV_REG_MR_MASK_IOVA), EINVAL);
  REFUSED(register_with(to, target, dmabuf & ~IBV_REG_MR_MASK_FD_OFFSET), EINVAL);
  REFUSED(register_with(to, target, dmabuf | IBV_REG_MR_MASK_ADDR), EINVAL);
  REFUSED(register_with(to, target, IBV_REG_MR_MASK_IOVA), EINVAL);
  REFUSED(register_with(to, target, IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_DMAH), EOPNOTSUPP);
  REFUSED(register_with(to, target, IBV_REG_MR_MASK_ADDR | 1ULL << 40), EOPNOTSUPP);
}

/// These headers' structures are larger than those that the shim may have been built with.
static void use_larger_structures(const struct end* end) {
  struct ibv_context* context = end->pd->context;
  REQUIRE(verbs_get_ctx_op(context, query_port) != NULL);
  REQUIRE(verbs_get_ctx_op(context, alloc_dmah) == NULL);
  REQUIRE(verbs_get_ctx_op(context, free_buf) == NULL);

  struct ibv_port_attr port;
  memset(&port, 0xee, sizeof(port));
  REQUIRE(ibv_query_port(context, 1, &port) == 0 && port.active_speed_ex == 0);

  struct ibv_qp_init_attr_ex flushing = {
      .send_cq = end->cq,
      .recv_cq = end->cq,
      .cap = {1, 1, 1, 1, 0},
      .qp_type = IBV_QPT_RC,
      .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
      .pd = end->pd,
      .send_ops_flags = IBV_QP_EX_WITH_FLUSH};
  REFUSED(ibv_create_qp_ex(context, &flushing), EOPNOTSUPP);
}

int main(void) {
  static struct end from;
  static struct end to;
  open_ends(&from, &to);
  use_buffers(&from, &to);
  use_extended_registration(&from, &to);
  use_larger_structures(&from);

  uint64_t speed = 0;
  REQUIRE(ibv_query_port_speed(from.pd->context, 2, &speed) == EINVAL);
  REQUIRE(ibv_query_port_speed(from.pd->context, 1, &speed) == 0);
  printf("%g Gb/sec\n", (double)speed / 10);
  return 0;
}
