// Registered buffers. One is a part of a page from malloc(), unless the scenario has these words:
//
//   pages                 it is many whole pages from mmap()
//   iova, zero-based      requests name it by another address than the program's
//   on-demand, relaxed    its region has IBV_ACCESS_ON_DEMAND or IBV_ACCESS_RELAXED_ORDERING
//   first, middle, last   it has three scatter entries, and chosen_byte() is in that one
#pragma once

#include "link.h"

enum {
  kOld = 0xee,    ///< what a target holds before a message
  kStray = 0xfe,  ///< in no message, and not the checker's pattern
};

struct buffer {
  struct ibv_pd* pd;  ///< null unless close_end() is to release it
  uint8_t* bytes;     ///< null once they are no longer the program's
  uint32_t length;
  uint32_t entries;  ///< they are of one length, and lie in memory in reverse order
  struct ibv_mr* mr;
  uint64_t iova;
  uint32_t lkey;
  uint32_t rkey;
};

uint32_t message_length(void);
/// A buffer that holds the message.
struct buffer* make_source(const struct end* end);
/// A buffer that is longer than the message, and is full of kOld.
struct buffer* make_target(const struct end* end);
/// Makes the buffer a single scatter entry, as a peer sees it.
struct buffer* unscattered(struct buffer* buffer);
/// Some bytes of a buffer, as a single scatter entry.
struct buffer part_of(const struct buffer* buffer, uint32_t offset, uint32_t length);

void fill_with_message(struct buffer* buffer);
uint8_t message_byte(uint32_t offset);
/// The byte at that offset in the buffer's scatter list.
uint8_t* byte_at(const struct buffer* buffer, uint32_t offset);
/// A byte that both a source's and a target's message cover.
uint8_t* chosen_byte(const struct buffer* buffer);
/// Whether the buffer has the whole message, and kOld behind it.
bool has_message(const struct buffer* buffer);

void deregister(struct buffer* buffer);
/// Frees or unmaps the bytes.
void free_bytes(struct buffer* buffer);
void release_buffers(const struct ibv_pd* pd);
