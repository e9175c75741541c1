// Correct programs whose requests end without a successful completion, or in another thread.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../request.h"

static void change_and_free(struct buffer* buffer) {
  memset(buffer->bytes, kStray, buffer->length);
  deregister(buffer);
  free_bytes(buffer);
}

/// With "drained" it polls the flushed completions first.
void error_state_then_free(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.from);
  post_receive(&link.from, kReceive, target);
  post_send(&link.from, kFirst, source);
  enter_state(&link.from, IBV_QPS_ERR);
  for (int i = 0; i < 2 && has("drained"); ++i) await_completion(&link.from);
  change_and_free(source);
  change_and_free(target);
  close_link(&link);
}

/// The peer refuses a WRITE, which ends both QPs. Neither polls the rest of its requests.
void failure_then_free(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  const struct buffer outside = part_of(target, target->length, source->length);
  post_receive(&link.to, kReceive, target);
  post(&link.from, IBV_WR_RDMA_WRITE, kFirst, source, &outside, 0);
  post_send(&link.from, kSecond, source);
  REQUIRE(await_completion(&link.from).status == IBV_WC_REM_ACCESS_ERR);
  change_and_free(source);
  change_and_free(target);
  close_link(&link);
}

/// No QP can take the SRQ's receive any more, so its buffer may go before the SRQ does. The QP is
/// destroyed, or with "reset" it is reset.
void srq_after_its_qp(void) {
  struct link link = open_link(kAmple);
  struct buffer* target = make_target(&link.to);
  post_receive(&link.to, kReceive, target);
  if (has("reset")) {
    enter_state(&link.to, IBV_QPS_RESET);
  } else {
    REQUIRE(ibv_destroy_qp(link.to.qp) == 0);
    link.to.qp = NULL;
  }
  deregister(target);
  free_bytes(target);
  close_link(&link);
}

/// Destroying the QP takes the receive's completion away, and so gives its buffer back. It needs
/// the word "srq".
void srq_buffer_reused_after_its_qp(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  post_receive(&link.to, kOtherReceive, target);
  post_send(&link.from, kFirst, source);
  finish(&link.from, kFirst);
  REQUIRE(ibv_destroy_qp(link.to.qp) == 0);
  memset(target->bytes, kOld, target->length);
  make_qp(&link.to, kReceiver, kAmple);
  enter_state(&link.from, IBV_QPS_RESET);
  connect_link(&link);
  transfer(&link, source, target);
  REQUIRE(has_message(target));
  close_link(&link);
}

/// A receive that is never used must give its buffer back as it was.
void reset_and_reuse(void) {
  struct sizes sizes = kAmple;
  sizes.sends = sizes.receives = sizes.completions = 1;
  struct link link = open_link(sizes);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  for (int round = 0; round < 3; ++round) {
    memset(target->bytes, kOld, target->length);
    post_receive(&link.to, kOtherReceive, target);
    enter_state(&link.to, IBV_QPS_RESET);
    for (uint32_t i = 0; i < target->length; ++i) REQUIRE(target->bytes[i] == kOld);
    enter_state(&link.from, IBV_QPS_RESET);
    connect_link(&link);
    transfer(&link, source, target);
    REQUIRE(has_message(target));
  }
  close_link(&link);
}

void context_closed_with_requests(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.from);
  post_receive(&link.from, kReceive, target);
  post_send(&link.from, kFirst, source);
  REQUIRE(ibv_close_device(link.from.context) == 0);
  REQUIRE(*chosen_byte(target) == kOld);
  *chosen_byte(source) = *chosen_byte(target) = kStray;
  free_bytes(source);
  free_bytes(target);
  close_end(&link.to);
}

/// The child changes and frees its copies of the parent's buffers, and has a link of its own.
void fork_with_requests(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  post_receive(&link.to, kReceive, target);
  post_send(&link.from, kFirst, source);
  int socket = -1;
  if (fork_peer(&socket)) {
    *chosen_byte(source) = *chosen_byte(target) = kStray;
    free_bytes(source);
    free_bytes(target);
    struct link own = open_link(kAmple);
    target = make_target(&own.to);
    transfer(&own, make_source(&own.from), target);
    REQUIRE(has_message(target));
    close_link(&own);
    exit(0);
  }
  await_child();
  finish(&link.from, kFirst);
  finish(&link.to, kReceive);
  REQUIRE(has_message(target));
  close_link(&link);
}

enum { kMessages = 48, kSlotBytes = 16 };

struct stream {
  struct link link;
  struct buffer* source;
  struct buffer* target;
};

static void* take_sends(void* erased) {
  const struct stream* stream = erased;
  for (uint32_t i = 0; i < kMessages; ++i) {
    finish(&stream->link.from, i);
    memset(stream->source->bytes + i * kSlotBytes, kStray, kSlotBytes);
  }
  return NULL;
}

static void* take_receives(void* erased) {
  const struct stream* stream = erased;
  for (uint32_t i = 0; i < kMessages; ++i) {
    finish(&stream->link.to, i);
    REQUIRE(stream->target->bytes[i * kSlotBytes] == i);
    memset(stream->target->bytes + i * kSlotBytes, kStray, kSlotBytes);
  }
  return NULL;
}

/// One thread posts, and two others poll and then write to the buffers.
void threads_post_and_poll_apart(void) {
  struct stream stream = {.link = open_link(kAmple)};
  stream.source = make_source(&stream.link.from);
  stream.target = make_target(&stream.link.to);
  pthread_t threads[2];
  REQUIRE(pthread_create(&threads[0], NULL, take_sends, &stream) == 0);
  REQUIRE(pthread_create(&threads[1], NULL, take_receives, &stream) == 0);
  for (uint32_t i = 0; i < kMessages; ++i) {
    const struct buffer source = part_of(stream.source, i * kSlotBytes, kSlotBytes);
    const struct buffer target = part_of(stream.target, i * kSlotBytes, kSlotBytes);
    source.bytes[0] = i;
    post_receive(&stream.link.to, i, &target);
    post_send(&stream.link.from, i, &source);
  }
  for (int i = 0; i < 2; ++i) pthread_join(threads[i], NULL);
  close_link(&stream.link);
}
