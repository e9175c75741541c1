#include "buffer.h"

#include <net/ethernet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { kMaxBuffers = 16, kLargestPage = 64 << 10 };
static const uint64_t kOtherBase = 0x123400000000;

static struct buffer buffers[kMaxBuffers];

static bool is_mapped(void) { return has("pages") || has("zero-based"); }

uint32_t message_length(void) { return is_mapped() ? 3 * kLargestPage : 864; }

static void register_buffer(struct buffer* buffer) {
  unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                    IBV_ACCESS_REMOTE_ATOMIC;
  if (has("window")) access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
  if (has("on-demand")) access |= IBV_ACCESS_ON_DEMAND;
  if (has("relaxed")) access |= IBV_ACCESS_RELAXED_ORDERING;
  buffer->iova = (uintptr_t)buffer->bytes;
  if (has("iova")) buffer->iova = kOtherBase + buffer->iova % kLargestPage;
  if (has("zero-based")) buffer->iova = 0;
  buffer->mr = ibv_reg_mr_iova2(buffer->pd, buffer->bytes, buffer->length, buffer->iova, access);
  REQUIRE(buffer->mr != NULL);
  buffer->lkey = buffer->mr->lkey;
  buffer->rkey = buffer->mr->rkey;
}

static struct buffer* make_buffer(const struct end* end, uint32_t length) {
  struct buffer* buffer = buffers;
  while (buffer->pd != NULL) REQUIRE(++buffer != buffers + kMaxBuffers);
  const bool is_scattered = has("first") || has("middle") || has("last");
  *buffer = (struct buffer){.pd = end->pd, .length = length, .entries = is_scattered ? 3 : 1};
  buffer->bytes =
      is_mapped() ? mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                  : malloc(length);
  REQUIRE(buffer->bytes != NULL && buffer->bytes != MAP_FAILED);
  memset(buffer->bytes, kOld, length);
  register_buffer(buffer);
  return buffer;
}

struct buffer* make_source(const struct end* end) {
  struct buffer* buffer = make_buffer(end, message_length());
  fill_with_message(buffer);
  if (has("raw")) write_frame_header(end, byte_at(buffer, 0));
  return buffer;
}

struct buffer* make_target(const struct end* end) {
  return make_buffer(end, is_mapped() ? 2 * message_length() : 1008);
}

struct buffer* unscattered(struct buffer* buffer) {
  buffer->entries = 1;
  return buffer;
}

struct buffer part_of(const struct buffer* buffer, uint32_t offset, uint32_t length) {
  return (struct buffer){.bytes = buffer->bytes + offset,
                         .length = length,
                         .entries = 1,
                         .iova = buffer->iova + offset,
                         .lkey = buffer->lkey,
                         .rkey = buffer->rkey};
}

uint8_t message_byte(uint32_t offset) { return 1 + offset % 199; }

void fill_with_message(struct buffer* buffer) {
  const uint32_t length = message_length();
  for (uint32_t i = 0; i < length; ++i) *byte_at(buffer, i) = message_byte(i);
}

uint8_t* byte_at(const struct buffer* buffer, uint32_t offset) {
  const uint32_t each = buffer->length / buffer->entries;
  return buffer->bytes + (buffer->entries - 1 - offset / each) * each + offset % each;
}

uint8_t* chosen_byte(const struct buffer* buffer) {
  const uint32_t entry = has("last") ? 2 : has("middle") ? 1 : 0;
  return byte_at(buffer, entry * (buffer->length / 3) + 100);
}

bool has_message(const struct buffer* buffer) {
  const uint32_t start = has("ud") ? sizeof(struct ibv_grh) : 0;
  const uint32_t length = message_length();
  for (uint32_t i = has("raw") ? ETH_HLEN : 0; start + i < buffer->length; ++i) {
    if (*byte_at(buffer, start + i) != (i < length ? message_byte(i) : kOld)) return false;
  }
  return true;
}

void deregister(struct buffer* buffer) {
  REQUIRE(ibv_dereg_mr(buffer->mr) == 0);
  buffer->mr = NULL;
}

void free_bytes(struct buffer* buffer) {
  if (is_mapped()) {
    REQUIRE(munmap(buffer->bytes, buffer->length) == 0);
  } else {
    free(buffer->bytes);
  }
  buffer->bytes = NULL;
}

void release_buffers(const struct ibv_pd* pd) {
  for (struct buffer* buffer = buffers; buffer != buffers + kMaxBuffers; ++buffer) {
    if (buffer->pd != pd) continue;
    if (buffer->mr != NULL) deregister(buffer);
    if (buffer->bytes != NULL) free_bytes(buffer);
    buffer->pd = NULL;
  }
}
