// Writes from one device's memory to another's, and prints which libibverbs it used.
//
// Usage: load_verbs LIBRARY dlvsym|dlsym. It loads the library at run time, as NCCL does. Built
// with -DLINKED, it calls the library that it is linked to and takes no arguments.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>

#ifdef LINKED
#define VERSIONED(name, version) (name)
#else
static void* find(const char* name, const char* version);
#define VERSIONED(name, version) ((__typeof__(&(name)))find(#name, version))
#endif
#define VERB(name) VERSIONED(name, "IBVERBS_1.1")

#include "ends.h"

#ifndef LINKED
static void* library;
static int uses_versions;

static void* find(const char* name, const char* version) {
  void* symbol = uses_versions ? dlvsym(library, name, version) : dlsym(library, name);
  require(symbol != NULL && dlerror() == NULL, name);
  return symbol;
}

static void load(int argc, char** argv) {
  require(argc == 3, "two arguments");
  library = dlopen(argv[1], RTLD_NOW);
  require(library != NULL, argv[1]);
  uses_versions = strcmp(argv[2], "dlvsym") == 0;
  require(dlsym(library, "ibv_absent") == NULL && dlerror() != NULL, "a lookup that must fail");
}
#endif

static struct ibv_mr* register_bytes(const struct end* end, char* bytes) {
  return VERSIONED(ibv_reg_mr_iova2, "IBVERBS_1.8")(
      end->pd, bytes, kBytes, (uintptr_t)bytes,
      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING);
}

static void find_in_sysfs(struct ibv_device* device) {
  char path[PATH_MAX];
  snprintf(path, sizeof(path), "/sys/class/infiniband/%s/device",
           VERB(ibv_get_device_name)(device));
  char* real = realpath(path, NULL);
  require(real != NULL, path);
  free(real);
}

int main(__attribute__((unused)) int argc, __attribute__((unused)) char** argv) {
  static char source[kBytes];
  static char target[kBytes];
  static struct end from;
  static struct end to;
#ifndef LINKED
  load(argc, argv);
#endif
  require(VERB(ibv_fork_init)() == 0, "ibv_fork_init");
  open_ends(&from, &to);
  find_in_sysfs(from.pd->context->device);
  struct ibv_mr* source_region = register_bytes(&from, source);
  struct ibv_mr* target_region = register_bytes(&to, target);
  write_region(&from, source_region, target_region, (uintptr_t)target);
  require(VERB(ibv_dereg_mr)(source_region) == 0 && VERB(ibv_dereg_mr)(target_region) == 0,
          "dereg");

  Dl_info owner;
  require(dladdr((void*)VERB(ibv_get_device_name), &owner) != 0, "dladdr");
  printf("%d bytes arrived through %s\n", kBytes, owner.dli_fname);
#ifndef LINKED
  require(dlclose(library) == 0, "dlclose");
#endif
  return fflush(stdout);
}
