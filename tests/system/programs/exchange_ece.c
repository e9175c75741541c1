// Usage: exchange_ece serve|ask ADDRESS
//
// Connects with ECE options and no QP, and prints the vendor id and the options of the other end.

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

int main(int count, char** words) {
  CHECK(count == 3);
  struct sockaddr_in server = {AF_INET, htons(7000), {inet_addr(words[2])}};
  struct rdma_conn_param parameters = {.qp_num = 0x100 + getpid()};
  struct rdma_cm_id* id = NULL;
  struct ibv_ece remote;
  CHECK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) == 0);

  if (strcmp(words[1], "serve") == 0) {
    struct ibv_ece own = {.vendor_id = 0x123456, .options = 0x0a0b0c0d};
    CHECK(rdma_bind_addr(id, (struct sockaddr*)&server) == 0 && rdma_listen(id, 1) == 0);
    CHECK(rdma_get_request(id, &id) == 0 && rdma_get_remote_ece(id, &remote) == 0);
    CHECK(rdma_set_local_ece(id, &own) == 0 && rdma_accept(id, &parameters) == 0);
  } else {
    struct ibv_ece own = {.vendor_id = 0x123456, .options = 0x01020304};
    CHECK(rdma_resolve_addr(id, NULL, (struct sockaddr*)&server, 20000) == 0);
    CHECK(rdma_resolve_route(id, 20000) == 0 && rdma_set_local_ece(id, &own) == 0);
    CHECK(rdma_connect(id, &parameters) == 0 && rdma_get_remote_ece(id, &remote) == 0);
    CHECK(rdma_establish(id) == 0);
  }
  printf("%06x %08x\n", remote.vendor_id, remote.options);
  return 0;
}
