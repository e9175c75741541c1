// Two threads use rdma_cm while librdmacm is still starting in a third, so that it sends the
// kernel's older commands for them. Their ids then exchange a connection request.
//
// librdmacm starts by making an id of its own, to learn whether it may use the newer commands. This
// program's write() holds it there until the other threads have sent theirs. Link it with
// -rdynamic.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { CREATE_ID = 0, BIND_IP = 2, RESOLVE_IP = 3, QUERY_ROUTE = 5 };

static struct rdma_cm_id *listener, *client;
static pthread_t binder, resolver;
static sem_t old_command_sent;

static struct sockaddr_in address_of(const char* variable, uint16_t port) {
  return (struct sockaddr_in){
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(getenv(variable))}};
}

static struct rdma_cm_id* new_id(void) {
  struct rdma_event_channel* channel = rdma_create_event_channel();
  struct rdma_cm_id* id = NULL;
  CHECK(channel != NULL && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
  return id;
}

static void expect_event(struct rdma_cm_id* id, enum rdma_cm_event_type type) {
  struct rdma_cm_event* event = NULL;
  CHECK(rdma_get_cm_event(id->channel, &event) == 0 && event->event == type);
  rdma_ack_cm_event(event);
}

static void* bind_early(void* unused) {
  struct sockaddr_in own = address_of("URNIC0_ADDR", 7000);
  listener = new_id();
  CHECK(rdma_bind_addr(listener, (struct sockaddr*)&own) == 0);
  return unused;
}

static void* resolve_early(void* unused) {
  struct sockaddr_in own = address_of("URNIC1_ADDR", 0);
  struct sockaddr_in peer = address_of("URNIC0_ADDR", 7000);
  client = new_id();
  CHECK(rdma_resolve_addr(client, (struct sockaddr*)&own, (struct sockaddr*)&peer, 3000) == 0);
  return unused;
}

ssize_t write(int fd, const void* bytes, size_t size) {
  static atomic_flag started = ATOMIC_FLAG_INIT;
  uint32_t command = UINT32_MAX;
  if (size >= sizeof(command)) memcpy(&command, bytes, sizeof(command));
  if (command == CREATE_ID && !atomic_flag_test_and_set(&started)) {
    CHECK(pthread_create(&binder, NULL, bind_early, NULL) == 0);
    CHECK(pthread_create(&resolver, NULL, resolve_early, NULL) == 0);
    for (int old_commands = 0; old_commands < 3; ++old_commands) sem_wait(&old_command_sent);
  }
  ssize_t (*next_write)(int, const void*, size_t) = dlsym(RTLD_NEXT, "write");
  const ssize_t result = next_write(fd, bytes, size);
  if (command == BIND_IP || command == RESOLVE_IP || command == QUERY_ROUTE)
    sem_post(&old_command_sent);
  return result;
}

int main(void) {
  sem_init(&old_command_sent, 0, 0);
  CHECK(rdma_create_event_channel() != NULL);
  pthread_join(binder, NULL);
  pthread_join(resolver, NULL);

  struct rdma_conn_param parameters = {.qp_num = 0x100};
  CHECK(rdma_listen(listener, 1) == 0);
  expect_event(client, RDMA_CM_EVENT_ADDR_RESOLVED);
  CHECK(rdma_resolve_route(client, 3000) == 0);
  expect_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
  CHECK(rdma_connect(client, &parameters) == 0);
  expect_event(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
  printf("%s asked %s\n", client->verbs->device->name, listener->verbs->device->name);
  return 0;
}
