// Usage: at_limits STEP PID files|bytes LIMIT
// Opens a device, lowers the limit that the process PID has on descriptors or on file size, and
// then takes one step. PID 0 is this process. It prints "done" or the name of the errno.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static struct ibv_context* context;
static struct ibv_pd* pd;
static int own_file;

static void* open_device(void) { return ibv_open_device(context->device); }
static void* create_cq(void) { return ibv_create_cq(context, 1, NULL, NULL, 0); }
static void* create_comp_channel(void) { return ibv_create_comp_channel(context); }

static void* alloc_dm(void) {
  return ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 4096});
}

static void* open_xrcd(void) {
  struct ibv_xrcd_init_attr attributes = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                                          own_file, O_CREAT};
  return ibv_open_xrcd(context, &attributes);
}

static void* reg_mr(void) {
  enum { kBytes = 1 << 20 };
  void* pages = mmap(NULL, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return ibv_reg_mr(pd, pages, kBytes, IBV_ACCESS_LOCAL_WRITE);
}

static const struct {
  const char* name;
  void* (*take)(void);
} steps[] = {{"open_device", open_device}, {"create_cq", create_cq},
             {"alloc_dm", alloc_dm},       {"create_comp_channel", create_comp_channel},
             {"open_xrcd", open_xrcd},     {"reg_mr", reg_mr}};

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  own_file = open("/proc/self/exe", O_RDONLY);
  struct ibv_device** devices = ibv_get_device_list(NULL);
  if (!devices || !(context = ibv_open_device(devices[0])) || !(pd = ibv_alloc_pd(context))) {
    return 2;
  }
  const pid_t pid = atoi(argv[2]);
  const int resource = strcmp(argv[3], "files") == 0 ? RLIMIT_NOFILE : RLIMIT_FSIZE;
  struct rlimit before;
  if (prlimit(pid, resource, NULL, &before) != 0) return 2;
  const struct rlimit lowered = {atoi(argv[4]), before.rlim_max};
  for (size_t i = 0; i < sizeof(steps) / sizeof(steps[0]); ++i) {
    if (strcmp(steps[i].name, argv[1]) != 0) continue;
    if (prlimit(pid, resource, &lowered, NULL) != 0) return 2;
    const char* outcome = steps[i].take() != NULL ? "done" : strerrorname_np(errno);
    if (prlimit(pid, resource, &before, NULL) != 0) return 2;
    puts(outcome);
    return 0;
  }
  return 2;
}
