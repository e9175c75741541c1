// Delivers the numbers 0 to 99 over rdma_cm, and connects again whenever the connection fails.
//
//   urnic-reconnect-example receive ADDRESS
//   urnic-reconnect-example send ADDRESS FROM_ADDRESS

#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kMessages = 100, kAttempts = 50, kAckTimeoutCode = 14 };

static const char kPort[] = "7471";

static void must(bool succeeded, const char* what) {
  if (succeeded) return;
  perror(what);
  exit(EXIT_FAILURE);
}

static struct rdma_addrinfo* look_up(const char* address, struct rdma_addrinfo hints) {
  struct rdma_addrinfo* found = NULL;
  hints.ai_port_space = RDMA_PS_TCP;
  must(rdma_getaddrinfo(address, kPort, &hints, &found) == 0, address);
  return found;
}

// Null if the address cannot be reached just now.
static struct rdma_cm_id* make_endpoint(struct rdma_addrinfo* address) {
  struct ibv_qp_init_attr attributes = {.cap = {1, kMessages + 1, 1, 1, sizeof(uint32_t)},
                                        .sq_sig_all = 1};
  struct rdma_cm_id* id = NULL;
  return rdma_create_ep(&id, address, NULL, &attributes) == 0 ? id : NULL;
}

// Returns the next number that is wanted, once the connection has ended.
static uint32_t receive_from(struct rdma_cm_id* id, uint32_t wanted) {
  uint32_t numbers[kMessages + 1];
  struct ibv_mr* region = rdma_reg_msgs(id, numbers, sizeof(numbers));
  must(region != NULL, "rdma_reg_msgs");
  for (int i = 0; i <= kMessages; ++i) {
    must(rdma_post_recv(id, NULL, &numbers[i], sizeof(numbers[i]), region) == 0, "rdma_post_recv");
  }
  // This waits for the peer's disconnect. The messages pile up in the completion queue meanwhile.
  struct rdma_cm_event* event = NULL;
  if (rdma_accept(id, NULL) == 0 && rdma_get_cm_event(id->channel, &event) == 0) {
    rdma_ack_cm_event(event);
  }
  struct ibv_wc done;
  for (int i = 0; ibv_poll_cq(id->recv_cq, 1, &done) == 1 && done.status == IBV_WC_SUCCESS; ++i) {
    // A message whose ACK was lost comes again on the next connection.
    if (numbers[i] == wanted) ++wanted;
  }
  rdma_dereg_mr(region);
  rdma_destroy_ep(id);
  return wanted;
}

static int receive_all(const char* address) {
  struct rdma_cm_id* listener =
      make_endpoint(look_up(address, (struct rdma_addrinfo){.ai_flags = RAI_PASSIVE}));
  must(listener != NULL && rdma_listen(listener, 0) == 0, "rdma_listen");
  int connections = 0;
  for (uint32_t wanted = 0; wanted < kMessages; ++connections) {
    struct rdma_cm_id* id = NULL;
    must(rdma_get_request(listener, &id) == 0, "rdma_get_request");
    wanted = receive_from(id, wanted);
  }
  printf("received all %d messages over %d connections\n", kMessages, connections);
  return EXIT_SUCCESS;
}

// Returns the first number that is not known to have arrived.
static uint32_t send_on(struct rdma_cm_id* id, uint32_t next) {
  uint8_t timeout = kAckTimeoutCode;
  rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof(timeout));
  if (rdma_connect(id, NULL) != 0) return next;
  for (struct ibv_wc done; next < kMessages; ++next) {
    must(rdma_post_send(id, NULL, &next, sizeof(next), NULL, IBV_SEND_INLINE) == 0 &&
             rdma_get_send_comp(id, &done) == 1,
         "rdma_post_send");
    if (done.status == IBV_WC_SUCCESS) continue;
    printf("message %u: %s; connecting again\n", next, ibv_wc_status_str(done.status));
    break;
  }
  rdma_disconnect(id);
  return next;
}

static int send_all(const char* address, const char* from) {
  const struct rdma_addrinfo* source =
      look_up(from, (struct rdma_addrinfo){.ai_flags = RAI_PASSIVE});
  // The port is the listener's, and rdma_cm is to choose another.
  ((struct sockaddr_in*)source->ai_src_addr)->sin_port = 0;
  struct rdma_addrinfo* destination = look_up(
      address,
      (struct rdma_addrinfo){.ai_src_len = source->ai_src_len, .ai_src_addr = source->ai_src_addr});
  uint32_t next = 0;
  for (int attempt = 0; attempt < kAttempts && next < kMessages; ++attempt) {
    if (attempt != 0) usleep(100 * 1000);
    struct rdma_cm_id* id = make_endpoint(destination);
    if (id == NULL) continue;
    next = send_on(id, next);
    rdma_destroy_ep(id);
  }
  printf("sent %u of %d messages\n", next, kMessages);
  return next == kMessages ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char** argv) {
  setlinebuf(stdout);
  if (argc == 3 && strcmp(argv[1], "receive") == 0) return receive_all(argv[2]);
  if (argc == 4 && strcmp(argv[1], "send") == 0) return send_all(argv[2], argv[3]);
  fprintf(stderr, "usage: %s receive ADDRESS | send ADDRESS FROM_ADDRESS\n", argv[0]);
  return 2;
}
