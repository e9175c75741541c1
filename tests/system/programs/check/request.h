// Posting and polling: with ibv_wr_* and ibv_start_poll if the scenario has the word "extended",
// and otherwise with ibv_post_send and ibv_poll_cq.
#pragma once

#include "buffer.h"

/// The wr_ids of a scenario's requests.
enum { kFirst = 0x101, kSecond, kThird, kReceive = 0x201, kOtherReceive };
/// A send flag. Every other request is signalled.
enum { kUnsignalled = 1 << 30 };

/// Returns an errno. A SEND ignores `remote`, and an atomic adds one.
int try_post(const struct end* end, enum ibv_wr_opcode opcode, uint64_t wr_id,
             const struct buffer* local, const struct buffer* remote, unsigned flags);
void post(const struct end* end, enum ibv_wr_opcode opcode, uint64_t wr_id,
          const struct buffer* local, const struct buffer* remote, unsigned flags);
void post_send(const struct end* end, uint64_t wr_id, const struct buffer* source);
int try_post_receive(const struct end* end, uint64_t wr_id, const struct buffer* target);
void post_receive(const struct end* end, uint64_t wr_id, const struct buffer* target);

/// The operation that the word "write", "read" or "atomic" names, or else a SEND.
enum ibv_wr_opcode chosen_opcode(void);

/// Polls once. Only wr_id and status are sure to be filled in.
bool try_poll(const struct end* end, struct ibv_wc* completion);
struct ibv_wc await_completion(const struct end* end);
/// The next completion must be that request's, and a success.
void finish(const struct end* end, uint64_t wr_id);
/// Sleeps until the armed CQ has an event, and does not acknowledge it.
void take_event(const struct end* end);
/// Sends the message into a new receive, and polls both completions.
void transfer(const struct link* link, const struct buffer* source, const struct buffer* target);
