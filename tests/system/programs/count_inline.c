// Preloaded before the shim, it counts the requests that a program posts, and those with inline
// data, and prints both as the program ends.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

static int (*next_post_send)(struct ibv_qp*, struct ibv_send_wr*, struct ibv_send_wr**);
static unsigned long posted, inlined;

static int post_send(struct ibv_qp* qp, struct ibv_send_wr* first, struct ibv_send_wr** refused) {
  const int error = next_post_send(qp, first, refused);
  for (const struct ibv_send_wr* one = first; error == 0 && one != NULL; one = one->next) {
    ++posted;
    inlined += (one->send_flags & IBV_SEND_INLINE) != 0;
  }
  return error;
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  __typeof__(&ibv_open_device) next = dlsym(RTLD_NEXT, "ibv_open_device");
  struct ibv_context* context = next(device);
  if (context == NULL) return NULL;
  next_post_send = context->ops.post_send;
  context->ops.post_send = post_send;
  return context;
}

__attribute__((destructor)) static void print_counts(void) {
  if (posted != 0) printf("%lu of %lu requests were inline\n", inlined, posted);
}
