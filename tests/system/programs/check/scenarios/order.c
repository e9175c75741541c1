// Requests that depend on an earlier READ or atomic of their QP.

#include "../request.h"

/// Sends on what a READ or an atomic fetches. With "between", the twin's fence is on a request
/// between the two. With "inline" no fence helps, so the twin polls first.
void fetched_data_sent_on(void) {
  struct link link = open_link(kAmple);
  struct buffer* remote = make_source(&link.to);
  struct buffer* target = make_target(&link.to);
  const uint32_t length = has("atomic") || has("inline") ? 8 : remote->length;
  const struct buffer local = part_of(make_target(&link.from), 0, length);  // @registration
  const bool polls_first = has("inline") && !has("wrong");
  unsigned flags = has("wrong") ? 0 : IBV_SEND_FENCE;
  if (has("inline")) flags = IBV_SEND_FENCE | IBV_SEND_INLINE;
  expect_report(link.from.qp->qp_num, kThird, local.bytes, length);

  post_receive(&link.to, kReceive, target);
  post(&link.from, chosen_opcode(), kFirst, &local, remote, 0);  // @earlier
  if (polls_first) finish(&link.from, kFirst);
  if (has("between")) {
    post(&link.from, IBV_WR_RDMA_WRITE, kSecond, make_source(&link.from), make_target(&link.to),
         flags | kUnsignalled);
    flags = 0;
  }
  post(&link.from, IBV_WR_SEND, kThird, &local, NULL, flags);  // @post
  if (!polls_first) finish(&link.from, kFirst);
  finish(&link.from, kThird);
  finish(&link.to, kReceive);
  for (uint32_t i = 0; i < length && !has("wrong"); ++i)
    REQUIRE(target->bytes[i] == message_byte(i));
  close_link(&link);
}

/// A WRITE or an atomic changes bytes that a READ reads. With "elsewhere", the twin has no fence,
/// and changes the bytes just behind those.
void read_bytes_changed(void) {
  struct link link = open_link(kAmple);
  struct buffer* remote = make_target(&link.to);
  fill_with_message(remote);
  const struct buffer local = part_of(make_target(&link.from), 0, message_length());
  const struct buffer operand = part_of(make_target(&link.from), 0, 8);
  const bool is_elsewhere = has("elsewhere") && !has("wrong");
  const struct buffer changed = part_of(remote, is_elsewhere ? local.length : local.length - 8, 8);
  const unsigned flags = has("wrong") || is_elsewhere ? 0 : IBV_SEND_FENCE;
  expect_report(link.from.qp->qp_num, kSecond, changed.bytes, 8);

  post(&link.from, IBV_WR_RDMA_READ, kFirst, &local, remote, 0);          // @earlier
  post(&link.from, chosen_opcode(), kSecond, &operand, &changed, flags);  // @post
  finish(&link.from, kFirst);
  finish(&link.from, kSecond);
  REQUIRE(has("wrong") || has_message(&local));
  close_link(&link);
}
