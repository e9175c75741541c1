// Buffers that are changed or posted again while they are the NIC's, and sharing that is allowed.

#include <string.h>

#include "../request.h"

void send_buffer_changed(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);  // @registration
  struct buffer* target = make_target(&link.to);
  if (has("write")) unscattered(target);
  expect_report(link.from.qp->qp_num, kFirst, chosen_byte(source), 1);

  if (!has("write")) post_receive(&link.to, kReceive, target);
  post(&link.from, chosen_opcode(), kFirst, source, target, 0);  // @post
  if (has("wrong")) *chosen_byte(source) = kStray;               // @store
  finish(&link.from, kFirst);                                    // @poll
  *chosen_byte(source) = kStray;

  if (!has("write")) finish(&link.to, kReceive);
  REQUIRE(has("wrong") || has_message(target));
  close_link(&link);
}

/// The message has arrived, but only a later completion gives the buffer back.
void unsignalled_buffer_changed(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);  // @registration
  struct buffer* other_source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  expect_report(link.from.qp->qp_num, kFirst, chosen_byte(source), 1);

  post_receive(&link.to, kReceive, target);
  post(&link.from, IBV_WR_SEND, kFirst, source, NULL, kUnsignalled);  // @post
  finish(&link.to, kReceive);
  REQUIRE(has_message(target));
  if (has("wrong")) *chosen_byte(source) = kStray;
  post_receive(&link.to, kReceive, target);
  post_send(&link.from, kSecond, other_source);
  finish(&link.from, kSecond);  // @poll
  *chosen_byte(source) = kStray;
  finish(&link.to, kReceive);
  close_link(&link);
}

/// The twin's data is inline, and so is free at once.
void buffer_reused_at_once(void) {
  struct link link = open_link(kAmple);
  struct buffer source = part_of(make_source(&link.from), 0, 64);  // @registration
  struct buffer* target = make_target(&link.to);
  expect_report(link.from.qp->qp_num, kFirst, source.bytes + 63, 1);

  post_receive(&link.to, kReceive, target);
  const unsigned flags = has("wrong") ? 0 : IBV_SEND_INLINE;
  post(&link.from, IBV_WR_SEND, kFirst, &source, NULL, flags);  // @post
  source.bytes[63] = kStray;
  finish(&link.from, kFirst);  // @poll
  finish(&link.to, kReceive);
  REQUIRE(has("wrong") || target->bytes[has("ud") ? 103 : 63] == message_byte(63));
  close_link(&link);
}

void send_buffer_written_by_peer(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);  // @registration
  struct buffer* target = make_target(&link.to);
  struct buffer stray = part_of(make_target(&link.to), 0, 8);
  struct buffer victim = part_of(source, 200, 8);
  expect_report(link.from.qp->qp_num, kFirst, victim.bytes, 8);

  post(&link.from, IBV_WR_RDMA_WRITE, kFirst, source, target, 0);  // @post
  if (!has("wrong")) finish(&link.from, kFirst);
  post(&link.to, IBV_WR_RDMA_WRITE, kSecond, &stray, &victim, 0);
  finish(&link.to, kSecond);
  if (has("wrong")) finish(&link.from, kFirst);  // @poll
  REQUIRE(has("wrong") || has_message(target));
  close_link(&link);
}

/// The store comes before the message, or with "arrived" after it. With "beyond" it is behind the
/// message's end.
void receive_buffer_written(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);  // @registration
  uint8_t* byte = has("beyond") ? byte_at(target, target->length - 1) : chosen_byte(target);
  expect_report(receiving_number(&link.to), kReceive, byte, 1);

  post_receive(&link.to, kReceive, target);  // @post
  if (has("arrived")) {
    post_send(&link.from, kFirst, source);
    finish(&link.from, kFirst);
  }
  if (has("wrong")) *byte = kStray;  // @store
  if (!has("arrived")) {
    post_send(&link.from, kFirst, source);
    finish(&link.from, kFirst);
  }
  finish(&link.to, kReceive);  // @poll
  REQUIRE(has("wrong") || has_message(target));
  *byte = kStray;
  close_link(&link);
}

/// The buffer of a READ or an atomic. A missing receive holds the request back until after the
/// store, or with "arrived" a CQ event shows that the response has come before it.
void response_buffer_written(void) {
  struct link link = open_link(kAmple);
  struct buffer* remote = unscattered(make_source(&link.to));
  struct buffer local = *make_source(&link.from);  // @registration
  struct buffer* note = make_source(&link.from);
  fill_with_message(remote);
  memset(local.bytes, kOld, local.length);
  if (has("atomic")) local = part_of(&local, 0, 8);
  uint8_t* byte = has("atomic") ? local.bytes + 7 : chosen_byte(&local);
  expect_report(link.from.qp->qp_num, kSecond, byte, 1);

  if (has("arrived")) {
    REQUIRE(ibv_req_notify_cq(link.from.cq, 0) == 0);
  } else {
    post(&link.from, IBV_WR_SEND, kFirst, note, NULL, kUnsignalled);
  }
  post(&link.from, chosen_opcode(), kSecond, &local, remote, 0);  // @post
  if (has("arrived")) {
    take_event(&link.from);
    ibv_ack_cq_events(link.from.cq, 1);
  }
  if (has("wrong")) *byte = kStray;
  post_receive(&link.to, kReceive, make_target(&link.to));
  finish(&link.from, kSecond);  // @poll
  REQUIRE(has("wrong") || (has("atomic") ? *byte == message_byte(7) : has_message(&local)));
  close_link(&link);
}

/// The second receive has the first one's chosen byte, or in the twin the byte after its last.
void receive_posted_twice(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* whole = make_target(&link.to);  // @registration
  struct buffer target = *whole;
  target.length -= 3;
  const uint32_t offset = has("wrong") ? chosen_byte(&target) - target.bytes : target.length;
  const struct buffer second = part_of(whole, offset, 1);
  expect_report(receiving_number(&link.to), kOtherReceive, second.bytes, 1);

  post_receive(&link.to, kReceive, &target);       // @earlier
  post_receive(&link.to, kOtherReceive, &second);  // @post
  post_send(&link.from, kFirst, source);
  finish(&link.from, kFirst);
  finish(&link.to, kReceive);
  REQUIRE(has_message(&target));
  close_link(&link);
}

void read_posted_twice(void) {
  struct link link = open_link(kAmple);
  struct buffer* remote = make_source(&link.to);
  struct buffer local = part_of(make_target(&link.from), 0, remote->length);  // @registration
  expect_report(link.from.qp->qp_num, kSecond, local.bytes, local.length);

  post(&link.from, IBV_WR_RDMA_READ, kFirst, &local, remote, 0);  // @earlier
  if (!has("wrong")) finish(&link.from, kFirst);
  post(&link.from, IBV_WR_RDMA_READ, kSecond, &local, remote, 0);  // @post
  if (has("wrong")) finish(&link.from, kFirst);
  finish(&link.from, kSecond);
  REQUIRE(has_message(&local));
  close_link(&link);
}

void receive_posted_over_send(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);  // @registration
  struct buffer* target = make_target(&link.to);
  expect_report(link.from.qp->qp_num, kOtherReceive, source->bytes, source->length);

  post_receive(&link.to, kReceive, target);
  post_send(&link.from, kFirst, source);  // @earlier
  if (!has("wrong")) finish(&link.from, kFirst);
  post_receive(&link.from, kOtherReceive, source);  // @post
  finish(&link.to, kReceive);
  REQUIRE(has("wrong") || has_message(target));
  close_link(&link);
}

void sends_share_a_buffer(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* targets[] = {make_target(&link.to), make_target(&link.to)};
  for (int i = 0; i < 2; ++i) post_receive(&link.to, kReceive + i, targets[i]);
  for (int i = 0; i < 2; ++i) post_send(&link.from, kFirst + i, source);
  REQUIRE(*byte_at(source, 100) == message_byte(100));
  for (int i = 0; i < 2; ++i) {
    finish(&link.from, kFirst + i);
    finish(&link.to, kReceive + i);
    REQUIRE(has_message(targets[i]));
  }
  close_link(&link);
}

void read_into_buffer_of_earlier_write(void) {
  struct link link = open_link(kAmple);
  struct buffer* local = make_source(&link.from);
  struct buffer* written = make_target(&link.to);
  struct buffer* read = make_target(&link.to);
  post(&link.from, IBV_WR_RDMA_WRITE, kFirst, local, written, kUnsignalled);
  post(&link.from, IBV_WR_RDMA_READ, kSecond, local, read, 0);
  finish(&link.from, kSecond);
  REQUIRE(has_message(written) && memcmp(local->bytes, read->bytes, local->length) == 0);
  close_link(&link);
}

void write_with_immediate_into_its_receive(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  // A message may have the byte that --check=timing fills receives with.
  source->bytes[5] = 0xdb;
  post_receive(&link.to, kReceive, target);
  post(&link.from, IBV_WR_RDMA_WRITE_WITH_IMM, kFirst, source, target, 0);
  finish(&link.from, kFirst);
  finish(&link.to, kReceive);
  REQUIRE(target->bytes[5] == 0xdb);
  target->bytes[5] = message_byte(5);
  REQUIRE(has_message(target));
  close_link(&link);
}

/// The request's completion is never polled. Its end is "destroy", "error", "reset" or "exit".
void unpolled_buffer_changed(void) {
  struct link link = open_link(kAmple);
  const bool is_receive = has("receive");
  struct end* owner = is_receive ? &link.to : &link.from;
  struct buffer* buffer = is_receive ? make_target(owner) : make_source(owner);  // @registration
  expect_report(is_receive ? receiving_number(owner) : owner->qp->qp_num,
                is_receive ? kReceive : kFirst, chosen_byte(buffer), 1);

  if (is_receive) {
    post_receive(owner, kReceive, buffer);  // @post
  } else {
    post_receive(&link.to, kReceive, make_target(&link.to));
    post(owner, IBV_WR_SEND, kFirst, buffer, NULL, kUnsignalled);  // @post
    finish(&link.to, kReceive);
  }
  if (has("wrong")) *chosen_byte(buffer) = kStray;
  if (has("exit") && has("wrong")) return;
  if (has("error")) enter_state(owner, IBV_QPS_ERR);    // @end
  if (has("reset")) enter_state(owner, IBV_QPS_RESET);  // @end
  destroy_queues(owner);                                // @end
  *chosen_byte(buffer) = kStray;
  close_link(&link);
}

/// Exit handlers write over the frame of this function, in which a receive is still posted.
void exits_with_receive_on_stack(void) {
  struct link link = open_link(kAmple);
  uint8_t bytes[4096] = {0};
  const struct ibv_mr* mr = ibv_reg_mr(link.to.pd, bytes, sizeof(bytes), IBV_ACCESS_LOCAL_WRITE);
  REQUIRE(mr != NULL);
  struct ibv_sge entry = {(uintptr_t)bytes, sizeof(bytes), mr->lkey};
  struct ibv_recv_wr request = {.sg_list = &entry, .num_sge = 1}, *refused = NULL;
  REQUIRE(ibv_post_recv(link.to.qp, &request, &refused) == 0);
}
