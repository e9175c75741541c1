// Regions that are deregistered, and memory that is freed, while requests or peers still use them.

#include <dlfcn.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../request.h"

void operator_delete(void* block) __asm__("_ZdlPv");

/// Gives the bytes up in the way that the scenario's words choose.
static void lose_bytes(struct buffer* buffer) {
  if (has("madvise")) {
    REQUIRE(madvise(buffer->bytes, buffer->length, MADV_DONTNEED) == 0);
  } else if (has("mremap")) {
    void* place = mmap(NULL, buffer->length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    buffer->bytes =
        mremap(buffer->bytes, buffer->length, buffer->length, MREMAP_MAYMOVE | MREMAP_FIXED, place);
    REQUIRE(buffer->bytes == place);
  } else if (has("realloc")) {
    void* larger = realloc(buffer->bytes, 1 << 20);
    REQUIRE(larger != NULL);
    buffer->bytes = larger;
  } else if (has("delete")) {
    operator_delete(buffer->bytes);
    buffer->bytes = NULL;
  } else {
    free_bytes(buffer);
  }
}

static void lose_region(struct buffer* buffer) {
  static uint8_t other_memory[64];
  if (!has("rereg")) return deregister(buffer);
  REQUIRE(ibv_rereg_mr(buffer->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, other_memory,
                       sizeof(other_memory), 0) == 0);
}

/// With "free" it loses the bytes, and otherwise the region.
static void lose(struct buffer* buffer) { has("free") ? lose_bytes(buffer) : lose_region(buffer); }

/// With "waiting" the peer has no receive, so the NIC is sending the message again and again.
void send_loses_its_buffer(void) {
  struct link link = open_link(kAmple);
  struct buffer* local = make_source(&link.from);  // @registration
  struct buffer* remote = make_target(&link.to);
  expect_report(link.from.qp->qp_num, kFirst, local->bytes, local->length);

  if (!has("waiting") || !has("wrong")) post_receive(&link.to, kReceive, make_target(&link.to));
  post(&link.from, chosen_opcode(), kFirst, local, remote, 0);  // @post
  if (!has("wrong")) finish(&link.from, kFirst);
  lose(local);  // @loss
  close_link(&link);
}

void receive_loses_its_buffer(void) {
  struct link link = open_link(kAmple);
  struct buffer* target = make_target(&link.to);  // @registration
  expect_report(receiving_number(&link.to), kReceive, target->bytes, target->length);

  post_receive(&link.to, kReceive, target);  // @post
  if (!has("wrong")) destroy_queues(&link.to);
  lose(target);  // @loss
  close_link(&link);
}

void local_key_used_after_free(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);  // @registration
  struct buffer* target = make_target(&link.to);
  const struct buffer stale = *source;
  expect_report(link.from.qp->qp_num, kFirst, stale.bytes, stale.length);

  post_receive(&link.to, kReceive, target);
  if (has("wrong")) lose_bytes(source);   // @loss
  post_send(&link.from, kFirst, &stale);  // @post
  finish(&link.from, kFirst);
  finish(&link.to, kReceive);
  if (!has("wrong")) lose_bytes(source);
  REQUIRE(has("wrong") || has_message(target));
  close_link(&link);
}

/// Writes, reads or adds to eight of the peer's bytes.
static void use_remote_key(const struct end* end, const struct buffer* remote) {
  const struct buffer local = part_of(make_source(end), 0, 8);
  post(end, chosen_opcode(), kFirst, &local, remote, 0);  // @post
  finish(end, kFirst);
}

void remote_key_used_after_free(void) {
  struct link link = open_link(kAmple);
  struct buffer* target = make_target(&link.to);  // @registration
  const struct buffer remote = part_of(target, 512, 8);
  expect_report(link.from.qp->qp_num, kFirst, remote.bytes, 8);

  if (has("wrong")) lose_bytes(target);  // @loss
  use_remote_key(&link.from, &remote);
  if (!has("wrong")) lose_bytes(target);
  close_link(&link);
}

static struct ibv_mw* bind_window(const struct end* end, const struct buffer* buffer) {
  struct ibv_mw* window = ibv_alloc_mw(end->pd, IBV_MW_TYPE_1);
  struct ibv_mw_bind bind = {
      .wr_id = kFirst,
      .send_flags = IBV_SEND_SIGNALED,
      .bind_info = {buffer->mr, buffer->iova, buffer->length, IBV_ACCESS_REMOTE_WRITE}};
  REQUIRE(window != NULL && ibv_bind_mw(end->qp, window, &bind) == 0);
  finish(end, kFirst);
  return window;
}

static void run_remote_user(int socket) {
  struct end end = open_end_to(socket, kSender);
  struct buffer remote;
  hear(socket, &remote, sizeof(remote));
  use_remote_key(&end, &remote);
  meet(socket);
  close_end(&end);
  exit(0);
}

void other_process_uses_freed_key(void) {
  int socket = -1;
  if (fork_peer(&socket)) run_remote_user(socket);
  struct end end = open_end_to(socket, kReceiver);
  struct buffer* target = make_target(&end);  // @registration
  struct buffer remote = part_of(target, 512, 8);
  struct ibv_mw* window = has("window") ? bind_window(&end, target) : NULL;
  if (window != NULL) remote.rkey = window->rkey;
  expect_report(end.qp->qp_num, 0, remote.bytes, 8);

  if (has("wrong")) lose_bytes(target);  // @loss
  tell(socket, &remote, sizeof(remote));
  meet(socket);
  if (!has("wrong")) {
    REQUIRE(has("read") || remote.bytes[0] != kOld);
    lose_bytes(target);
  }
  await_child();
  REQUIRE(window == NULL || ibv_dealloc_mw(window) == 0);
  close_end(&end);
}

enum { kCacheSize = 1024 };

/// The region of the cache that covers the bytes. It registers their pages if there is none.
static struct ibv_mr* cached_region(struct ibv_mr** cache, struct ibv_pd* pd, const uint8_t* bytes,
                                    size_t length) {
  for (int i = 0;; ++i) {
    REQUIRE(i < kCacheSize);
    if (cache[i] == NULL) {
      const uintptr_t page = getpagesize();
      const uintptr_t start = (uintptr_t)bytes / page * page;
      const uintptr_t end = ((uintptr_t)bytes + length + page - 1) / page * page;
      cache[i] = ibv_reg_mr(pd, (void*)start, end - start,
                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
      REQUIRE(cache[i] != NULL);
    }
    const uint8_t* start = cache[i]->addr;
    if (bytes >= start && bytes + length <= start + cache[i]->length) return cache[i];
  }
}

/// Frees more blocks than the checker keeps back, so that the allocator gives their addresses out
/// again while the cache still has keys for them.
void registration_cache(void) {
  enum { kBlocks = 6000, kBlockBytes = 48, kBlocksForEachTransfer = 16 };
  // A real cache watches for pages that leave the heap.
  mallopt(M_TRIM_THRESHOLD, INT32_MAX);
  struct link link = open_link(kAmple);
  const struct buffer source = part_of(make_source(&link.from), 0, kBlockBytes);
  struct ibv_mr* cache[kCacheSize] = {0};
  static uintptr_t addresses[kBlocks];
  int reuses = 0;
  for (int i = 0; i < kBlocks; ++i) {
    uint8_t* block = malloc(kBlockBytes);
    const struct ibv_mr* mr = cached_region(cache, link.to.pd, block, kBlockBytes);
    addresses[i] = (uintptr_t)block;
    if (i % kBlocksForEachTransfer == 0) {
      const struct buffer target = {NULL, block,        kBlockBytes, 1,
                                    NULL, addresses[i], mr->lkey,    mr->rkey};
      transfer(&link, &source, &target);
      post(&link.from, IBV_WR_RDMA_WRITE, kSecond, &source, &target, 0);
      finish(&link.from, kSecond);
      REQUIRE(memcmp(block, source.bytes, kBlockBytes) == 0);
      for (int earlier = 0; earlier < i; ++earlier) reuses += addresses[earlier] == addresses[i];
    }
    free(block);
  }
  REQUIRE(reuses > 0);
  for (int i = 0; i < kCacheSize && cache[i] != NULL; ++i) REQUIRE(ibv_dereg_mr(cache[i]) == 0);
  close_link(&link);
}

/// The dynamic linker unmaps a library that is still on its list.
void registered_library_unloaded(void) {
  struct link link = open_link(kAmple);
  void* library = dlopen("libz.so.1", RTLD_NOW);
  Dl_info where;
  REQUIRE(library != NULL && dladdr(dlsym(library, "inflate"), &where) != 0);
  struct ibv_mr* mr = ibv_reg_mr(link.to.pd, where.dli_fbase, 4096, IBV_ACCESS_REMOTE_READ);
  REQUIRE(mr != NULL && dlclose(library) == 0);
  REQUIRE(dlopen("libz.so.1", RTLD_NOW | RTLD_NOLOAD) == NULL && ibv_dereg_mr(mr) == 0);
  close_link(&link);
}
