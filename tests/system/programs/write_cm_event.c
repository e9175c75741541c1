// Uses the calls that librdmacm gained in rdma-core 60: an event of the program's own, and a name
// that is resolved without blocking on the result.

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static struct rdma_cm_event next_event(struct rdma_event_channel* channel) {
  struct rdma_cm_event* event = NULL;
  CHECK(rdma_get_cm_event(channel, &event) == 0);
  const struct rdma_cm_event copy = *event;
  rdma_ack_cm_event(event);
  return copy;
}

int main(void) {
  struct rdma_event_channel* channel = rdma_create_event_channel();
  struct rdma_cm_id* id = NULL;
  CHECK(channel != NULL && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);

  CHECK(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 7, 0x0102030405060708) == 0);
  const struct rdma_cm_event own = next_event(channel);
  CHECK(own.event == RDMA_CM_EVENT_USER && own.id == id);
  printf("event %d %llx\n", own.status, (unsigned long long)own.param.arg);

  const struct rdma_addrinfo hints = {.ai_flags = RAI_DNS | RAI_NUMERICHOST,
                                      .ai_port_space = RDMA_PS_TCP};
  struct rdma_addrinfo* found = NULL;
  CHECK(rdma_resolve_addrinfo(id, getenv("URNIC1_ADDR"), "7000", &hints) == 0);
  CHECK(next_event(channel).event == RDMA_CM_EVENT_ADDRINFO_RESOLVED);
  CHECK(rdma_query_addrinfo(id, &found) == 0);
  CHECK(rdma_resolve_addr(id, NULL, found->ai_dst_addr, 3000) == 0);
  CHECK(next_event(channel).event == RDMA_CM_EVENT_ADDR_RESOLVED);
  printf("resolved on %s\n", id->verbs->device->name);
  CHECK(rdma_destroy_id(id) == 0);
  return 0;
}
