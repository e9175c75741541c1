// A copy of libibverbs that has one device of its own, called NAME, whose GUID is GUID. It is older
// than ibv_query_port_speed.

#include <infiniband/verbs.h>
#include <stdlib.h>

static struct ibv_device own = {.name = NAME};
static struct ibv_context context = {.device = &own};
int references;

void* _verbs_init_and_alloc_context(void) { return NULL; }

struct ibv_device** ibv_get_device_list(int* count) {
  struct ibv_device** list = calloc(2, sizeof(void*));
  list[0] = &own;
  ++references;
  if (count != NULL) *count = 1;
  return list;
}

void ibv_free_device_list(struct ibv_device** list) {
  for (struct ibv_device** device = list; *device != NULL; ++device) {
    if (*device != &own) abort();
    --references;
  }
  free(list);
}

const char* ibv_get_device_name(struct ibv_device* device) { return device->name; }

__be64 ibv_get_device_guid(struct ibv_device* device) { return device == &own ? GUID : 0; }

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  return device == &own ? &context : NULL;
}
