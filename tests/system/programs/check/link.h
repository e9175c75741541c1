// A QP on urnic0 that sends to one on urnic1. It is RC, unless the scenario has one of these words:
//
//   uc, ud, xrc, raw   the type of the QPs
//   srq                the receiver takes its receives from an SRQ, as it always does with XRC
//   wq                 with "raw", the receiver takes them from a work queue
//   channel            each CQ has a completion channel
#pragma once

#include <infiniband/verbs.h>

#include "scenario.h"

enum { kQKey = 0x1234 };

struct sizes {
  uint32_t sends;
  uint32_t receives;
  uint32_t entries;
  uint32_t inline_bytes;
  uint32_t completions;
};
static const struct sizes kAmple = {64, 64, 3, 64, 256};

/// What a peer must know of an end.
struct address {
  union ibv_gid gid;
  uint8_t mac[6];
  uint32_t qp_number;
  uint32_t srq_number;
};

/// What a variant does not need is null.
struct end {
  struct ibv_context* context;
  struct ibv_pd* pd;
  struct ibv_comp_channel* channel;
  struct ibv_cq_ex* cq_ex;
  struct ibv_cq* cq;
  struct ibv_xrcd* xrcd;
  struct ibv_srq* srq;
  struct ibv_wq* wq;
  struct ibv_rwq_ind_table* table;
  struct ibv_qp* qp;
  struct ibv_flow* flow;
  struct ibv_ah* ah;
  struct address own;
  struct address peer;
};

struct link {
  struct end from;
  struct end to;
};

enum role { kSender, kReceiver };

struct end open_end(enum role role, struct sizes sizes);
/// Gives the end a new QP, on the queues that it has.
void make_qp(struct end* end, enum role role, struct sizes sizes);
void connect_end(struct end* end, struct address peer);
/// Opens an end, and connects it to that of the process at the other end of the socket.
struct end open_end_to(int socket, enum role role);
void enter_state(const struct end* end, enum ibv_qp_state state);
/// Destroys the QP and the receive queues, so that no request is outstanding.
void destroy_queues(struct end* end);
/// Destroys all that is left, and the end's buffers.
void close_end(struct end* end);

struct link open_link(struct sizes sizes);
void connect_link(struct link* link);
void close_link(struct link* link);

/// The QP that a report names for one of the end's receives. An SRQ has none.
uint32_t receiving_number(const struct end* end);
/// Writes the Ethernet header that a raw frame needs to reach the end's peer.
void write_frame_header(const struct end* end, uint8_t* frame);
