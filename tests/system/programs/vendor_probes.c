// Asks the vendors' libraries about a device that is not theirs, as UCX, NCCL and libfabric do.
// It prints each answer.

#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>
#include <stdio.h>

static void show_error(const char* name, int error) { printf("%s: %s\n", name, strerror(error)); }

#define ERRNO_FROM(name, ...) show_error(#name, name(__VA_ARGS__))
#define OBJECT_FROM(name, ...) show_error(#name, name(__VA_ARGS__) == NULL ? errno : 0)

int main(void) {
  int count = 0;
  struct ibv_device** devices = ibv_get_device_list(&count);
  struct ibv_device* device = devices[count - 1];
  struct ibv_context* context = ibv_open_device(device);
  struct ibv_pd* pd = ibv_alloc_pd(context);
  if (pd == NULL || mlx5dv_is_supported(device)) return 1;

  static char in[64];
  static char out[64];
  struct ibv_cq_init_attr_ex cq = {.cqe = 1};
  struct ibv_qp_init_attr_ex qp = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
  struct mlx5dv_pd raw_pd = {0};
  OBJECT_FROM(mlx5dv_open_device, device, &(struct mlx5dv_context_attr){0});
  ERRNO_FROM(mlx5dv_query_device, context, &(struct mlx5dv_context){0});
  ERRNO_FROM(mlx5dv_query_port, context, 1, &(struct mlx5dv_port){0});
  ERRNO_FROM(mlx5dv_devx_general_cmd, context, in, sizeof(in), out, sizeof(out));
  ERRNO_FROM(mlx5dv_init_obj, &(struct mlx5dv_obj){.pd = {pd, &raw_pd}}, MLX5DV_OBJ_PD);
  OBJECT_FROM(mlx5dv_devx_alloc_uar, context, 0);
  OBJECT_FROM(mlx5dv_create_cq, context, &cq, &(struct mlx5dv_cq_init_attr){0});
  OBJECT_FROM(mlx5dv_create_qp, context, &qp, &(struct mlx5dv_qp_init_attr){0});
  struct efadv_device_attr efa = {0};
  ERRNO_FROM(efadv_query_device, context, &efa, sizeof(efa));
  struct efadv_qp_init_attr efa_qp = {0};
  OBJECT_FROM(efadv_create_qp_ex, context, &qp, &efa_qp, sizeof(efa_qp));
  return 0;
}
