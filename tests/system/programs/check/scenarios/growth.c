// Long runs with few requests outstanding.

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../request.h"

enum { kBurst = 50, kSlotBytes = 16 };

static long resident_bytes(const char* process) {
  char path[64];
  snprintf(path, sizeof(path), "/proc/%s/statm", process);
  FILE* file = fopen(path, "r");
  long pages = 0;
  REQUIRE(file != NULL && fscanf(file, "%*s %ld", &pages) == 1);
  fclose(file);
  return pages * getpagesize();
}

/// Posts kBurst receives, and as many SENDs of which the last is signalled, then as many READs.
static void run_burst(const struct link* link, const struct buffer* local,
                      const struct buffer* remote) {
  for (uint32_t i = 0; i < kBurst; ++i) {
    const struct buffer source = part_of(local, i * kSlotBytes, 1 + i % kSlotBytes);
    const struct buffer target = part_of(remote, i * kSlotBytes, kSlotBytes);
    post_receive(&link->to, i, &target);
    post(&link->from, IBV_WR_SEND, i, &source, NULL, i + 1 == kBurst ? 0 : kUnsignalled);
  }
  finish(&link->from, kBurst - 1);
  struct ibv_wc completion;
  for (uint32_t taken = 0; taken < kBurst;) taken += try_poll(&link->to, &completion);
  for (uint32_t i = 0; i < kBurst; ++i) {
    const struct buffer target = part_of(local, i * kSlotBytes, kSlotBytes);
    post(&link->from, IBV_WR_RDMA_READ, i, &target, remote, i + 1 == kBurst ? 0 : kUnsignalled);
  }
  finish(&link->from, kBurst - 1);
}

/// Prints the resident bytes of this process and of $DAEMON_PID, early and at the end.
void many_requests(void) {
  struct link link = open_link(kAmple);
  struct buffer* local = make_source(&link.from);
  struct buffer* remote = make_target(&link.to);
  const int checkpoints[] = {10000, 200000};
  int requests = 0;
  for (int i = 0; i < 2; ++i) {
    for (; requests < checkpoints[i]; requests += 3 * kBurst) run_burst(&link, local, remote);
    printf("%ld %ld\n", resident_bytes("self"), resident_bytes(getenv("DAEMON_PID")));
  }
  close_link(&link);
}

/// The queues' 16-bit indices have wrapped around before the mistake.
void receive_buffer_written_late(void) {
  struct link link = open_link(kAmple);
  struct buffer* local = make_source(&link.from);
  struct buffer* remote = make_target(&link.to);  // @registration
  expect_report(receiving_number(&link.to), kReceive, remote->bytes, 1);

  for (int receives = 0; receives <= UINT16_MAX; receives += kBurst)
    run_burst(&link, local, remote);
  post_receive(&link.to, kReceive, remote);  // @post
  if (has("wrong")) remote->bytes[0] = kStray;
  post_send(&link.from, kFirst, local);
  finish(&link.from, kFirst);
  finish(&link.to, kReceive);  // @poll
  close_link(&link);
}
