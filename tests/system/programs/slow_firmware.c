// Preloaded into the daemon, this stands for a NIC whose firmware is slow to answer. Asking DPDK
// for a port's link state or counts does not return while the file $STALL_FILE exists.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef int (*Query)(uint16_t port, void* answer);

static int ask_slowly(const char* function, uint16_t port, void* answer) {
  const char* file = getenv("STALL_FILE");
  if (access(file, F_OK) == 0) fputs("the firmware stalls\n", stderr);
  while (access(file, F_OK) == 0) usleep(10000);
  return ((Query)dlsym(RTLD_NEXT, function))(port, answer);
}

int rte_eth_link_get_nowait(uint16_t port, void* link) { return ask_slowly(__func__, port, link); }

int rte_eth_stats_get(uint16_t port, void* stats) { return ask_slowly(__func__, port, stats); }
