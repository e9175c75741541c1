// Queues that are too small. Each twin asks for exactly what it uses.

#include <errno.h>

#include "../request.h"

/// Posts the request of that number: with the word "receive" a receive, and otherwise a request
/// that needs none at the peer. Returns an errno.
static int post_numbered(const struct link* link, const struct buffer* source,
                         const struct buffer* target, uint32_t number, unsigned flags) {
  const struct buffer slot = part_of(target, 8 * number, 8);
  if (has("receive")) return try_post_receive(&link->to, number, &slot);
  const enum ibv_wr_opcode opcode = has("ud") || has("raw") ? IBV_WR_SEND : IBV_WR_RDMA_WRITE;
  return try_post(&link->from, opcode, number, source, target, flags);
}

static uint32_t posting_number(const struct link* link) {
  return has("receive") ? receiving_number(&link->to) : link->from.qp->qp_num;
}

/// Unsignalled requests come between the signalled ones, and must not count.
void cq_too_small(void) {
  enum { kCompletions = 6 };
  struct sizes sizes = kAmple;
  sizes.completions = has("wrong") ? kCompletions - 1 : kCompletions;
  struct link link = open_link(sizes);  // @creation
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  expect_report(posting_number(&link), kCompletions, NULL, 0);

  for (uint32_t i = 1; i <= kCompletions; ++i) {
    if (!has("receive")) REQUIRE(post_numbered(&link, source, target, 0, kUnsignalled) == 0);
    REQUIRE(post_numbered(&link, source, target, i, 0) == 0);  // @post
  }
  for (uint32_t i = 1; i <= kCompletions && !has("receive"); ++i) finish(&link.from, i);
  close_link(&link);
}

void no_signalled_request(void) {
  struct sizes sizes = kAmple;
  sizes.sends = 6;
  struct link link = open_link(sizes);  // @creation
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  expect_report(posting_number(&link), sizes.sends, NULL, 0);

  for (int round = 0; round < 3; ++round) {
    const bool signals = round < 2 || !has("wrong");
    for (uint32_t i = 1; i <= sizes.sends; ++i) {
      const unsigned flags = signals && i == sizes.sends ? 0 : kUnsignalled;
      REQUIRE(post_numbered(&link, source, target, i, flags) == 0);  // @post
    }
    if (signals) finish(&link.from, sizes.sends);
  }
  close_link(&link);
}

/// Queues are rounded up to a power of two, so the post succeeds unless the word is "refused".
void too_many_requests(void) {
  const uint32_t count = has("refused") ? 65 : 6;
  struct sizes sizes = kAmple;
  sizes.sends = sizes.receives = has("wrong") ? count - 1 : count;
  struct link link = open_link(sizes);  // @creation
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  expect_report(posting_number(&link), count, NULL, 0);

  for (uint32_t i = 1; i <= count; ++i) {
    const int error = post_numbered(&link, source, target, i, 0);  // @post
    REQUIRE(error == (has("wrong") && has("refused") && i == count ? ENOMEM : 0));
  }
  close_link(&link);
}

/// It needs a word that gives its buffers three scatter entries.
void too_many_entries(void) {
  struct sizes sizes = kAmple;
  sizes.entries = has("wrong") ? 2 : 3;
  struct link link = open_link(sizes);  // @creation
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  expect_report(posting_number(&link), kFirst, NULL, 0);

  int error = 0;
  if (has("receive")) {
    error = try_post_receive(&link.to, kFirst, target);  // @post
  } else {
    error = try_post(&link.from, IBV_WR_SEND, kFirst, source, NULL, 0);  // @post
  }
  REQUIRE(has("wrong") || error == 0);
  close_link(&link);
}

void too_many_inline_bytes(void) {
  enum { kBytes = 20 };
  struct sizes sizes = kAmple;
  sizes.inline_bytes = has("wrong") ? kBytes - 1 : kBytes;
  struct link link = open_link(sizes);  // @creation
  const struct buffer source = part_of(make_source(&link.from), 0, kBytes);
  struct buffer* target = make_target(&link.to);
  expect_report(posting_number(&link), 1, NULL, 0);

  REQUIRE(post_numbered(&link, &source, target, 1, IBV_SEND_INLINE) == 0);  // @post
  finish(&link.from, 1);
  close_link(&link);
}
