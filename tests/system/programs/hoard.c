// Usage: hoard qps|cqs|regions|contexts COUNT
// Makes that many objects, prints a line, and exits without destroying them when its input ends.
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

static void* made(void* object) {
  if (object == NULL) exit(1);
  return object;
}

int main(int argc, char** argv) {
  struct rlimit files;
  if (argc != 3 || getrlimit(RLIMIT_NOFILE, &files) != 0) return 2;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  struct ibv_device** devices = made(ibv_get_device_list(NULL));
  struct ibv_context* context = made(ibv_open_device(devices[0]));
  struct ibv_pd* pd = made(ibv_alloc_pd(context));
  struct ibv_cq* cq = made(ibv_create_cq(context, 1, NULL, NULL, 0));
  struct ibv_qp_init_attr qp = {
      .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  static char bytes[64];
  for (int i = atoi(argv[2]); i > 0; --i) {
    if (strcmp(argv[1], "qps") == 0) made(ibv_create_qp(pd, &qp));
    if (strcmp(argv[1], "cqs") == 0) made(ibv_create_cq(context, 1, NULL, NULL, 0));
    if (strcmp(argv[1], "regions") == 0) made(ibv_reg_mr(pd, bytes, sizeof(bytes), 0));
    if (strcmp(argv[1], "contexts") == 0) made(ibv_open_device(devices[0]));
  }
  puts("made");
  fflush(stdout);
  while (getchar() != EOF) continue;
}
