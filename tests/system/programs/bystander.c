// Does what any program may do around the calls that the shim hooks. Each check returns 0 if the
// calls behave as they do without the shim, and otherwise fails, hangs or crashes.
//
// Usage: bystander CHECK
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static int count_and_close(DIR* directory) {
  int count = 0;
  while (readdir(directory) != NULL) ++count;
  closedir(directory);
  return count;
}

// The dynamic linker's error survives only if no hook calls the dynamic linker.
static int first_calls(void) {
  struct stat status;
  glob_t found;
  char path[4096];
  if (dlopen("/no/such/library.so", RTLD_NOW) != NULL) return 1;
  stat("/", &status);
  fclose(fopen("/dev/null", "r"));
  close(socket(AF_UNIX, SOCK_STREAM, 0));
  count_and_close(opendir("/"));
  glob("/pro*", 0, NULL, &found);
  return getcwd(path, sizeof(path)) == NULL || dlerror() == NULL;
}

static void* list_forever(void* unused) {
  for (;; pthread_testcancel()) count_and_close(opendir("/dev"));
  return unused;
}

static int cancelled_listing(void) {
  for (int round = 0; round < 200; ++round) {
    pthread_t thread;
    pthread_create(&thread, NULL, list_forever, NULL);
    usleep(round * 3);
    pthread_cancel(thread);
    pthread_join(thread, NULL);
  }
  return 0;
}

static int listing_without_descriptors(void) {
  const int all = count_and_close(opendir("/dev"));
  DIR* directory = opendir("/dev");
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0});
  // Only /dev/infiniband needs the daemon.
  return count_and_close(directory) < all - 1;
}

static struct rdma_event_channel* channel;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void* make_ids(void* unused) {
  for (struct rdma_cm_id* id;; usleep(200)) {
    lock();
    if (rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0) rdma_destroy_id(id);
    unlock();
  }
  return unused;
}

static int own_fork_handlers(void) {
  pthread_t thread;
  pthread_atfork(lock, unlock, unlock);
  if ((channel = rdma_create_event_channel()) == NULL) return 1;
  pthread_create(&thread, NULL, make_ids, NULL);
  for (int round = 0; round < 200; ++round) {
    if (fork() == 0) _exit(0);
    wait(NULL);
  }
  return 0;
}

static volatile sig_atomic_t signals;

static void examine_channel(int unused) {
  struct stat status;
  signals += fstat(channel->fd, &status) == 0 && unused != 0;
}

static int descriptor_in_handler(void) {
  if ((channel = rdma_create_event_channel()) == NULL) return 1;
  signal(SIGALRM, examine_channel);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
  for (struct stat status; signals < 200;) fstat(channel->fd, &status);
  return 0;
}

int main(int count, char** words) {
  const struct {
    const char* name;
    int (*run)(void);
  } checks[] = {{"first_calls", first_calls},
                {"cancelled_listing", cancelled_listing},
                {"listing_without_descriptors", listing_without_descriptors},
                {"own_fork_handlers", own_fork_handlers},
                {"descriptor_in_handler", descriptor_in_handler}};
  for (size_t i = 0; count == 2 && i < sizeof(checks) / sizeof(checks[0]); ++i) {
    if (strcmp(words[1], checks[i].name) == 0) _exit(checks[i].run());
  }
  return 2;
}
