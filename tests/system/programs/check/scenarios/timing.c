// Programs that print what they see of the NIC's timing, and programs that must end despite it.

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "../request.h"

static void print_early_byte(const struct buffer* buffer) {
  printf("%#x\n", *byte_at(buffer, 0));  // @load
}

/// An event shows that the bytes have come, but only the poll gives the buffer back. It needs the
/// word "channel".
void buffer_read_early(void) {
  struct link link = open_link(kAmple);
  const bool is_receive = chosen_opcode() == IBV_WR_SEND;
  const struct end* owner = is_receive ? &link.to : &link.from;
  const struct end* peer = is_receive ? &link.from : &link.to;
  struct buffer* source = make_source(peer);
  struct buffer target = *make_target(owner);
  REQUIRE(ibv_req_notify_cq(owner->cq, 0) == 0);
  if (is_receive) {
    post_receive(owner, kSecond, &target);
    post_send(peer, kFirst, source);
    finish(peer, kFirst);
  } else {
    target = part_of(&target, 0, has("atomic") ? 8 : source->length);
    post(owner, chosen_opcode(), kSecond, &target, source, 0);
  }
  take_event(owner);
  ibv_ack_cq_events(owner->cq, 1);
  print_early_byte(&target);
  finish(owner, kSecond);
  REQUIRE(has_message(&target));
  close_link(&link);
}

static double milliseconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/// Prints the byte that arrives, and the milliseconds from the post to the store.
void send_buffer_changed_after_sleep(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  post_receive(&link.to, kReceive, target);
  const double start = milliseconds_now();
  post_send(&link.from, kFirst, source);
  usleep(20000);
  source->bytes[100] = kStray;
  const double elapsed = milliseconds_now() - start;
  finish(&link.from, kFirst);
  finish(&link.to, kReceive);
  printf("%#x %.0f\n", target->bytes[has("ud") ? 100 + sizeof(struct ibv_grh) : 100], elapsed);
  close_link(&link);
}

static void await_last_byte(const struct buffer* target) {
  const uint32_t last = message_length() - 1;
  while (__atomic_load_n(target->bytes + last, __ATOMIC_ACQUIRE) != message_byte(last)) usleep(1);
}

/// Prints how many WRITEs were incomplete when their last byte had landed.
void poll_on_last_byte(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  int incomplete = 0;
  for (int round = 0; round < 30; ++round) {
    memset(target->bytes, kOld, target->length);
    post(&link.from, IBV_WR_RDMA_WRITE, kFirst, source, target, 0);
    // Finding a CQ empty lets the NIC see the post.
    struct ibv_wc none;
    REQUIRE(!try_poll(&link.to, &none));
    await_last_byte(target);
    incomplete += !has_message(target);
    finish(&link.from, kFirst);
    REQUIRE(has_message(target));
  }
  printf("%d\n", incomplete);
  close_link(&link);
}

/// Messages take turns on four QPs of one CQ. Once all have come, it prints the result of each
/// poll: the message's number, or "-" for none.
void order_of_completions(void) {
  enum { kQps = 4, kMessages = 32 };
  struct link links[kQps] = {open_link(kAmple)};
  for (int i = 1; i < kQps; ++i) {
    links[i] = links[0];
    make_qp(&links[i].from, kSender, kAmple);
    make_qp(&links[i].to, kReceiver, kAmple);
    connect_link(&links[i]);
  }
  const struct buffer source = part_of(make_source(&links->from), 0, 8);
  struct buffer* target = make_target(&links->to);
  for (uint32_t i = 0; i < kMessages; ++i) {
    const struct link* link = &links[i % kQps];
    const struct buffer slot = part_of(target, 8 * i, 8);
    post_receive(&link->to, i, &slot);
    post_send(&link->from, i, &source);
    finish(&link->from, i);
  }
  // The last receive's completion has been written by the time of one more round trip.
  const struct buffer spare = part_of(target, 8 * kMessages, 8);
  post(&links[kQps - 1].from, IBV_WR_RDMA_WRITE, kFirst, &source, &spare, 0);
  finish(&links->from, kFirst);

  for (int taken = 0; taken < kMessages;) {
    struct ibv_wc completion;
    if (try_poll(&links->to, &completion)) {
      printf("%d ", (int)completion.wr_id);
      ++taken;
    } else {
      printf("- ");
    }
  }
  for (int i = 1; i < kQps; ++i)
    REQUIRE(ibv_destroy_qp(links[i].from.qp) == 0 && ibv_destroy_qp(links[i].to.qp) == 0);
  close_link(links);
}

/// Prints the opcode, the length and the flags of a flushed receive.
void fields_of_failed_completion(void) {
  struct link link = open_link(kAmple);
  post_receive(&link.to, kReceive, make_target(&link.to));
  enter_state(&link.to, IBV_QPS_ERR);
  const struct ibv_wc failed = await_completion(&link.to);
  REQUIRE(failed.status == IBV_WC_WR_FLUSH_ERR && failed.wr_id == kReceive);
  REQUIRE(failed.qp_num == link.to.qp->qp_num);
  printf("%#x %#x %#x\n", failed.opcode, failed.byte_len, failed.wc_flags);  // @load
  close_link(&link);
}

void never_polls(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  for (int round = 0; round < 40; ++round) {
    memset(target->bytes, kOld, target->length);
    post(&link.from, IBV_WR_RDMA_WRITE, kFirst, source, target, kUnsignalled);
    await_last_byte(target);
    REQUIRE(has_message(target));
  }
  close_link(&link);
}

/// After each event it polls only until the CQ is empty. It needs the word "channel".
void sleeps_on_channel(void) {
  enum { kBurst = 8 };
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  REQUIRE(ibv_req_notify_cq(link.from.cq, 0) == 0);
  for (int round = 0; round < 20; ++round) {
    for (int i = 0; i < kBurst; ++i) post(&link.from, IBV_WR_RDMA_WRITE, i, source, target, 0);
    for (uint64_t taken = 0; taken < kBurst;) {
      take_event(&link.from);
      ibv_ack_cq_events(link.from.cq, 1);
      REQUIRE(ibv_req_notify_cq(link.from.cq, 0) == 0);
      struct ibv_wc completion;
      while (try_poll(&link.from, &completion))
        REQUIRE(completion.status == IBV_WC_SUCCESS && completion.wr_id == taken++);
    }
  }
  REQUIRE(has_message(target));
  close_link(&link);
}

/// The sender polls only after the receiver has said on a socket that the message has come.
void waits_on_socket(void) {
  int socket = -1;
  const bool is_receiver = fork_peer(&socket);
  struct end end = open_end_to(socket, is_receiver ? kReceiver : kSender);
  struct buffer* buffer = is_receiver ? make_target(&end) : make_source(&end);
  for (int round = 0; round < 10; ++round) {
    if (is_receiver) {
      post_receive(&end, kReceive, buffer);
      finish(&end, kReceive);
      REQUIRE(has_message(buffer));
      meet(socket);
    } else {
      post_send(&end, kFirst, buffer);
      meet(socket);
      finish(&end, kFirst);
    }
  }
  meet(socket);
  close_end(&end);
  if (is_receiver) exit(0);
  await_child();
}

/// The standard's way to take a QP off an SRQ: once its last request is reached, polling until the
/// CQ is empty gives all its completions. It needs the word "srq".
void drains_after_last_request(void) {
  enum { kMessages = 8 };
  struct link link = open_link(kAmple);
  const struct buffer source = part_of(make_source(&link.from), 0, 8);
  struct buffer* target = make_target(&link.to);
  for (uint32_t i = 0; i < kMessages; ++i) {
    const struct buffer slot = part_of(target, 8 * i, 8);
    post_receive(&link.to, i, &slot);
    post_send(&link.from, i, &source);
    finish(&link.from, i);
  }
  enter_state(&link.to, IBV_QPS_ERR);
  struct ibv_async_event event;
  REQUIRE(ibv_get_async_event(link.to.context, &event) == 0);
  REQUIRE(event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED);
  ibv_ack_async_event(&event);
  int drained = 0;
  for (struct ibv_wc completion; try_poll(&link.to, &completion);) ++drained;
  REQUIRE(drained == kMessages);
  close_link(&link);
}

/// A receive names the buffer that two WRITEs fill, of which only the second has immediate data.
/// The first message has every value of a byte, and each of the others has one throughout.
void writes_fill_a_receive_buffer(void) {
  struct link link = open_link(kAmple);
  struct buffer* source = make_source(&link.from);
  struct buffer* target = make_target(&link.to);
  const uint32_t front = source->length - 8;
  const struct buffer from[] = {part_of(source, 0, front), part_of(source, front, 8)};
  const struct buffer to[] = {part_of(target, 0, front), part_of(target, front, 8)};
  for (uint32_t i = 0; i < source->length; ++i) source->bytes[i] = (uint8_t)(0xdb + i);
  for (int value = 0xda; value <= 0xdc; ++value) {
    post_receive(&link.to, kReceive, target);
    post(&link.from, IBV_WR_RDMA_WRITE, kFirst, &from[0], &to[0], kUnsignalled);
    post(&link.from, IBV_WR_RDMA_WRITE_WITH_IMM, kSecond, &from[1], &to[1], 0);
    finish(&link.from, kSecond);
    finish(&link.to, kReceive);
    REQUIRE(memcmp(target->bytes, source->bytes, source->length) == 0);
    for (uint32_t i = source->length; i < target->length; ++i) REQUIRE(target->bytes[i] == kOld);
    memset(source->bytes, value, source->length);
  }
  close_link(&link);
}

static void exit_at_signal(int number) { exit(number == SIGPROF ? 0 : 1); }

/// The signal comes at any point of a post or a poll.
void exits_from_signal_handler(void) {
  struct link link = open_link(kAmple);
  const struct buffer source = part_of(make_source(&link.from), 0, 8);
  struct buffer* target = make_target(&link.to);
  REQUIRE(signal(SIGPROF, exit_at_signal) != SIG_ERR);
  const struct itimerval soon = {.it_value = {.tv_usec = 10000}};
  for (uint64_t round = 0;; ++round) {
    post(&link.from, IBV_WR_RDMA_WRITE, kFirst, &source, target, 0);
    for (struct ibv_wc completion; !try_poll(&link.from, &completion);) {
    }
    if (round == 0) REQUIRE(setitimer(ITIMER_PROF, &soon, NULL) == 0);
  }
}

/// A SEND tells the peer that a READ is done. It prints the first byte that the READ fetched.
void read_announced_by_send(void) {
  struct link link = open_link(kAmple);
  struct buffer* remote = make_source(&link.to);
  const struct buffer local = part_of(make_target(&link.from), 0, remote->length);
  post_receive(&link.to, kReceive, make_target(&link.to));
  post(&link.from, IBV_WR_RDMA_READ, kFirst, &local, remote, kUnsignalled);
  post(&link.from, IBV_WR_SEND, kSecond, make_source(&link.from), NULL,
       has("wrong") ? 0 : IBV_SEND_FENCE);
  finish(&link.to, kReceive);
  remote->bytes[0] = kStray;
  finish(&link.from, kSecond);
  printf("%#x\n", local.bytes[0]);
  close_link(&link);
}

void destroys_qp_before_its_send(void) {
  struct link link = open_link(kAmple);
  post_receive(&link.to, kReceive, make_target(&link.to));
  post_send(&link.from, kFirst, make_source(&link.from));
  destroy_queues(&link.from);
  struct ibv_wc completion;
  REQUIRE(try_poll(&link.to, &completion));
}
