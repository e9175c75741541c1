// Changes what is at a region's address, and then writes to the region. Link it with -no-pie, so
// that `table` has the same address after an exec.
//
// Usage: changed_memory exec|protect|protect_on_demand

#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define VERB(name) name
#include "ends.h"

#define CHECK(condition) require(condition, #condition)

enum { kWritable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, kTableBytes = 1 << 16 };

static char table[kTableBytes] __attribute__((aligned(kTableBytes)));
static char source[kTableBytes] __attribute__((aligned(kTableBytes)));

static void post_write(const struct end* from, uint32_t local_key, uint32_t remote_key) {
  struct ibv_sge entry = {(uintptr_t)source, kBytes, local_key};
  struct ibv_send_wr request = {.sg_list = &entry,
                                .num_sge = 1,
                                .opcode = IBV_WR_RDMA_WRITE,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {(uintptr_t)table, remote_key}};
  struct ibv_send_wr* refused = NULL;
  CHECK(ibv_post_send(from->qp, &request, &refused) == 0);
}

static int is_table_clear(void) { return memchr(table, 'w', sizeof(table)) == NULL; }

static void write_to_protected(int on_demand) {
  struct end from, to;
  open_ends(&from, &to);
  const struct ibv_mr* local = ibv_reg_mr(from.pd, source, kTableBytes, 0);
  const struct ibv_mr* remote =
      ibv_reg_mr_iova2(to.pd, table, kTableBytes, (uintptr_t)table,
                       kWritable | (on_demand ? IBV_ACCESS_ON_DEMAND : 0));
  write_region(&from, local, remote, (uintptr_t)table);
  memset(source, 'w', kBytes);
  memset(table, 0, kBytes);
  CHECK(mprotect(source, kTableBytes, PROT_NONE) == 0);
  CHECK(mprotect(table, kTableBytes, PROT_READ) == 0);
  post_write(&from, local->lkey, remote->rkey);
  struct ibv_wc done;
  while (ibv_poll_cq(from.cq, 1, &done) == 0) continue;
  CHECK(mprotect(source, kTableBytes, PROT_READ) == 0);
  CHECK(done.status == (on_demand ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS));
  CHECK(on_demand ? is_table_clear() : memcmp(table, source, kBytes) == 0);
}

/// Opens one device, and connects it to the other process's. Returns the other's key.
static uint32_t meet(struct end* own, int device, char* memory, struct ibv_mr** region) {
  open_end(own, ibv_get_device_list(NULL)[device]);
  CHECK((*region = ibv_reg_mr(own->pd, memory, kTableBytes, kWritable)) != NULL);
  struct {
    union ibv_gid gid;
    uint32_t qp_number, key;
  } card = {own->gid, own->qp->qp_num, (*region)->rkey};
  CHECK(write(STDIN_FILENO, &card, sizeof(card)) == sizeof(card));
  CHECK(read(STDIN_FILENO, &card, sizeof(card)) == sizeof(card));
  struct ibv_qp qp = {.qp_num = card.qp_number};
  connect_end(own, &(struct end){.qp = &qp, .gid = card.gid});
  return card.key;
}

static long packets_received(void) {
  long packets = -1;
  FILE* file = fopen("/sys/class/infiniband/urnic1/ports/1/hw_counters/rx_roce_packets", "r");
  CHECK(file != NULL && fscanf(file, "%ld", &packets) == 1 && fclose(file) == 0);
  return packets;
}

/// The key outlives an exec only until the daemon sees the connection close. Leaving the
/// descriptors open makes that moment last.
static void write_after_exec(const char* program) {
  int pair[2], status = 0;
  struct end own;
  struct ibv_mr* region = NULL;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
  const pid_t child = fork();
  CHECK(dup2(pair[child == 0], STDIN_FILENO) == 0 && close(pair[0]) == 0 && close(pair[1]) == 0);
  if (child == 0) {
    meet(&own, 1, table, &region);
    for (int fd = 0; fd < 1024; ++fd) fcntl(fd, F_SETFD, 0);
    CHECK(execl(program, program, "after_exec", NULL) == 0);
  }
  const uint32_t key = meet(&own, 0, memset(source, 'w', kTableBytes), &region);
  const char* address = NULL;
  CHECK(read(STDIN_FILENO, &address, sizeof(address)) == sizeof(address) && address == table);
  const long before = packets_received();
  post_write(&own, region->lkey, key);
  while (packets_received() <= before + kBytes / 1024) usleep(1000);
  CHECK(write(STDIN_FILENO, "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
}

static void be_the_next_program(void) {
  const char* address = table;
  char cue = 0;
  CHECK(write(STDIN_FILENO, &address, sizeof(address)) == sizeof(address));
  CHECK(read(STDIN_FILENO, &cue, 1) == 1 && is_table_clear());
}

int main(int count, char** words) {
  CHECK(count == 2);
  if (strcmp(words[1], "exec") == 0) {
    write_after_exec(words[0]);
  } else if (strcmp(words[1], "after_exec") == 0) {
    be_the_next_program();
  } else {
    write_to_protected(strcmp(words[1], "protect_on_demand") == 0);
  }
}
