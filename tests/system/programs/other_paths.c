// Makes calls on paths that are not urnic's but look like them, as a signal handler may. It fails
// if one of them allocates memory or changes errno while it succeeds.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

void* __libc_malloc(size_t size);

static volatile sig_atomic_t is_in_handler, allocations, failures, calls;

void* malloc(size_t size) {
  allocations += is_in_handler;
  return __libc_malloc(size);
}

static void expect_success(long result) {
  failures += result < 0 || errno != EDOM;
  ++calls;
}

static void handle(int signal) {
  (void)signal;
  const char* paths[] = {"/dev/null", "/sys/class", "infiniband", "./infiniband/../urnic", "."};
  is_in_handler = 1;
  errno = EDOM;
  const int here = open(".", O_RDONLY);
  for (size_t i = 0; i < sizeof(paths) / sizeof(*paths); ++i) {
    struct stat status;
    expect_success(close(open(paths[i], O_RDONLY)));
    expect_success(close(openat(here, paths[i], O_RDONLY)));
    expect_success(stat(paths[i], &status));
    expect_success(fstatat(here, paths[i], &status, 0));
    expect_success(access(paths[i], F_OK));
  }
  expect_success(chdir("infiniband"));
  expect_success(fchdir(here));
  is_in_handler = 0;
}

int main(void) {
  if (mkdir("infiniband", 0700) != 0 || mkdir("urnic", 0700) != 0) return 1;
  signal(SIGUSR1, handle);
  raise(SIGUSR1);
  printf("%d calls, %d failures, %d allocations\n", calls, failures, allocations);
  return 0;
}
