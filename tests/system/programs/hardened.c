// Does what a service may do to itself, and uses verbs and rdma_cm between two devices.
//
// Usage: hardened STEP...
//
// The step `use` writes over every connection made so far and over a new one, on newly opened
// devices, and then connects with rdma_cm. The others are in kSteps.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define VERB(name) name
#include "ends.h"

#define CHECK(condition) require(condition, #condition)

enum { kNobody = 65534, kMostUses = 4, kPacketsInWrite = kBytes / 1024 + 1 };

static char** steps;

static long packets_received(void) {
  long packets = -1;
  FILE* file = fopen("/sys/class/infiniband/urnic1/ports/1/hw_counters/rx_roce_packets", "r");
  CHECK(file != NULL && fscanf(file, "%ld", &packets) == 1 && fclose(file) == 0);
  return packets;
}

struct connection {
  struct end from, to;
  struct ibv_mr *source, *target;
};

static void register_regions(struct connection* connection) {
  const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  connection->source = ibv_reg_mr(connection->from.pd, malloc(kBytes), kBytes, 0);
  connection->target = ibv_reg_mr(connection->to.pd, malloc(kBytes), kBytes, access);
  CHECK(connection->source != NULL && connection->target != NULL);
}

static void write_over(const struct connection* connection) {
  const long before = packets_received();
  memset(connection->target->addr, 0, kBytes);
  write_region(&connection->from, connection->source, connection->target,
               (uintptr_t)connection->target->addr);
  CHECK(packets_received() >= before + kPacketsInWrite);
}

static struct rdma_cm_id* new_id(void) {
  struct rdma_event_channel* channel = rdma_create_event_channel();
  struct rdma_cm_id* id = NULL;
  CHECK(channel != NULL && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
  return id;
}

static struct rdma_cm_id* await_event(struct rdma_cm_id* id, enum rdma_cm_event_type type) {
  struct rdma_cm_event* event = NULL;
  CHECK(rdma_get_cm_event(id->channel, &event) == 0 && event->event == type);
  id = event->id;
  rdma_ack_cm_event(event);
  return id;
}

static void give_qp(struct rdma_cm_id* id) {
  struct ibv_qp_init_attr wanted = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  CHECK(rdma_create_qp(id, NULL, &wanted) == 0);
}

static void connect_with_cm(void) {
  struct sockaddr_in from = {.sin_family = AF_INET, .sin_addr = {inet_addr(getenv("URNIC0_ADDR"))}};
  struct sockaddr_in to = {.sin_family = AF_INET, .sin_addr = {inet_addr(getenv("URNIC1_ADDR"))}};
  struct rdma_cm_id *listener = new_id(), *client = new_id();
  CHECK(rdma_bind_addr(listener, (struct sockaddr*)&to) == 0 && rdma_listen(listener, 1) == 0);
  to.sin_port = rdma_get_src_port(listener);
  CHECK(rdma_resolve_addr(client, (struct sockaddr*)&from, (struct sockaddr*)&to, 20000) == 0);
  await_event(client, RDMA_CM_EVENT_ADDR_RESOLVED);
  CHECK(rdma_resolve_route(client, 20000) == 0);
  await_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
  give_qp(client);
  CHECK(rdma_connect(client, NULL) == 0);
  struct rdma_cm_id* server = await_event(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
  give_qp(server);
  CHECK(rdma_accept(server, NULL) == 0);
  await_event(client, RDMA_CM_EVENT_ESTABLISHED);
  await_event(server, RDMA_CM_EVENT_ESTABLISHED);
}

static void use(void) {
  static struct connection connections[kMostUses];
  static int count;
  const int dumpable = prctl(PR_GET_DUMPABLE);
  CHECK(count < kMostUses);
  for (struct connection* old = connections; old != &connections[count]; ++old) {
    write_over(old);
    register_regions(old);
    write_over(old);
  }
  struct connection* fresh = &connections[count++];
  open_ends(&fresh->from, &fresh->to);
  register_regions(fresh);
  write_over(fresh);
  CHECK(ibv_close_device(ibv_open_device(fresh->from.pd->context->device)) == 0);
  connect_with_cm();
  CHECK(prctl(PR_GET_DUMPABLE) == dumpable);
}

static void* take_steps(void* main_thread);

static void end_main_thread(void) {
  static pthread_t main_thread;
  pthread_t successor;
  main_thread = pthread_self();
  CHECK(pthread_create(&successor, NULL, take_steps, &main_thread) == 0);
  pthread_exit(NULL);
}

static void go_on_in_child(void) {
  int status = 0;
  const pid_t child = fork();
  if (child == 0) return;
  CHECK(waitpid(child, &status, 0) == child);
  exit(status != 0);
}

static void change_groups(void) { CHECK(setgroups(0, NULL) == 0 && setgid(kNobody) == 0); }
static void change_user(void) { CHECK(setuid(kNobody) == 0); }
static void change_three_users(void) { CHECK(setresuid(kNobody, kNobody, kNobody) == 0); }
static void change_user_by_number(void) { CHECK(syscall(SYS_setuid, kNobody) == 0); }
static void change_effective_user(void) { CHECK(seteuid(kNobody) == 0); }
static void stop_being_dumpable(void) { CHECK(prctl(PR_SET_DUMPABLE, 0L) == 0); }
static void refuse_privileges(void) { CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0); }
static void mask_every_mode(void) { umask(0777); }

static void drop_capabilities(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
  CHECK(syscall(SYS_capset, &header, none) == 0);
}

/// The current directory is empty.
static void change_root(void) { CHECK(chroot(".") == 0); }

static void hide_files_in_namespaces(void) {
  CHECK(unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0);
  CHECK(mount("none", "/tmp", "tmpfs", 0, NULL) == 0);
  CHECK(mount("none", "/proc", "tmpfs", 0, NULL) == 0);
}

static void limit(int resource, rlim_t most) {
  CHECK(setrlimit(resource, &(struct rlimit){most, most}) == 0);
}
static void forbid_files(void) { limit(RLIMIT_FSIZE, 0); }
static void allow_small_files(void) { limit(RLIMIT_FSIZE, 1 << 20); }
static void forbid_locking(void) { limit(RLIMIT_MEMLOCK, 0); }

#define ON_CALL(name, action) \
  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)
#define KILL(name) ON_CALL(name, SECCOMP_RET_KILL_PROCESS)
#define REFUSE(name) ON_CALL(name, SECCOMP_RET_ERRNO | EPERM)

/// Of the calls that concern memory and processes, this kills for those that systemd leaves out of
/// @system-service, and refuses those that Docker refuses.
static void filter_calls(void) {
  // clang-format off
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      KILL(ptrace), KILL(pidfd_getfd), KILL(perf_event_open), KILL(bpf), KILL(mount), KILL(chroot),
      KILL(open_by_handle_at), KILL(pkey_mprotect), KILL(mincore),
      REFUSE(userfaultfd), REFUSE(io_uring_setup), REFUSE(kcmp), REFUSE(unshare), REFUSE(setns),
      REFUSE(process_vm_readv), REFUSE(process_vm_writev), REFUSE(get_mempolicy), REFUSE(mbind),
      REFUSE(move_pages),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  // clang-format on
  const struct sock_fprog filter = {sizeof(rules) / sizeof(rules[0]), rules};
  refuse_privileges();
  CHECK(prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &filter) == 0);
}

static pid_t tracer;
static int tracers_cue;

/// As an MPI library does for another rank. Under Yama, a child cannot otherwise read its parent.
static void choose_tracer(void) {
  int cue[2];
  CHECK(pipe(cue) == 0);
  if ((tracer = fork()) == 0) {
    char byte = 0;
    const struct iovec here = {&byte, 1}, there = {&tracer, 1};
    close(cue[1]);
    _exit(read(cue[0], &byte, 1) != 1 || process_vm_readv(getppid(), &here, 1, &there, 1, 0) != 1);
  }
  tracers_cue = cue[1];
  CHECK(prctl(PR_SET_PTRACER, (long)tracer) == 0);
}

static void be_traced(void) {
  int status = 0;
  CHECK(write(tracers_cue, "", 1) == 1 && waitpid(tracer, &status, 0) == tracer && status == 0);
}

static const struct {
  const char* name;
  void (*take)(void);
} kSteps[] = {{"use", use},
              {"main_exit", end_main_thread},
              {"fork", go_on_in_child},
              {"setgid", change_groups},
              {"setuid", change_user},
              {"setresuid", change_three_users},
              {"syscall_setuid", change_user_by_number},
              {"seteuid", change_effective_user},
              {"undumpable", stop_being_dumpable},
              {"no_new_privs", refuse_privileges},
              {"umask", mask_every_mode},
              {"capset", drop_capabilities},
              {"chroot", change_root},
              {"namespaces", hide_files_in_namespaces},
              {"no_files", forbid_files},
              {"small_files", allow_small_files},
              {"no_locking", forbid_locking},
              {"seccomp", filter_calls},
              {"choose_tracer", choose_tracer},
              {"be_traced", be_traced}};

static void* take_steps(void* main_thread) {
  if (main_thread != NULL) CHECK(pthread_join(*(pthread_t*)main_thread, NULL) == 0);
  while (*++steps != NULL) {
    size_t step = 0;
    while (strcmp(kSteps[step].name, *steps) != 0) {
      require(++step < sizeof(kSteps) / sizeof(kSteps[0]), "a known step");
    }
    kSteps[step].take();
  }
  exit(0);
}

int main(int count, char** words) {
  CHECK(count > 1);
  steps = words;
  take_steps(NULL);
}
