#include "provider/tools/annotated_verbs.h"

#include <sched.h>

#include <set>

#include "provider/daemon/guards.h"
#include "provider/tools/completion_order.h"
#include "provider/tools/marks.h"
#include "provider/tools/nic_writes.h"
#include "provider/verbs/cq.h"
#include "provider/verbs/memory/regions.h"
#include "provider/verbs/qp.h"

namespace urnic::provider::tools {

struct ContextNotes {
  ibv_context_ops inner{};
  std::atomic<decltype(ibv_wq::post_recv)> inner_post_wq_recv = nullptr;
  std::optional<NicWrites> nic_writes;  ///< only under Valgrind
};

struct CqNotes {
  ibv_cq_ex inner;
};

struct QpNotes {
  ibv_qp_ex inner;
  std::atomic<uint32_t> destination = 0;
  /// Whether the NIC writes to the buffers of the request that ibv_wr_* calls are building.
  bool is_fetching = false;
};

namespace {

ContextNotes& notes_of(ibv_context* context) { return *Context::of(context).tool_notes; }
QpNotes& notes_of(ibv_qp_ex* qp) { return *Qp::of(qp).tool_notes; }

template <typename Request>
void expect_writes_for(ContextNotes& notes, const Request& request) {
  if (notes.nic_writes && request.num_sge > 0 && request.num_sge <= static_cast<int>(abi::kMaxSge))
    notes.nic_writes->expect({request.sg_list, static_cast<size_t>(request.num_sge)});
}

void announce_send(ibv_qp& qp) { order_send(qp, Qp::of(&qp).tool_notes->destination); }

int annotated_post_send(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** bad_request) {
  ContextNotes& notes = notes_of(qp->context);
  for (const ibv_send_wr* request = first; request != nullptr; request = request->next) {
    if (abi::work_opcode(request->opcode).buffers == abi::WorkOpcode::Buffers::kTarget)
      expect_writes_for(notes, *request);
  }
  announce_send(*qp);
  return notes.inner.post_send(qp, first, bad_request);
}

int annotated_bind_mw(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  announce_send(*qp);
  return notes_of(qp->context).inner.bind_mw(qp, window, bind);
}

void announce_receives(ibv_context* context, uint32_t queue_number, const ibv_recv_wr* request) {
  for (; request != nullptr; request = request->next)
    expect_writes_for(notes_of(context), *request);
  order_receive(context, queue_number);
}

int annotated_post_recv(ibv_qp* qp, ibv_recv_wr* first, ibv_recv_wr** bad_request) {
  announce_receives(qp->context, qp->qp_num, first);
  return notes_of(qp->context).inner.post_recv(qp, first, bad_request);
}

int annotated_post_wq_recv(ibv_wq* wq, ibv_recv_wr* first, ibv_recv_wr** bad_request) {
  announce_receives(wq->context, wq->wq_num, first);
  return notes_of(wq->context).inner_post_wq_recv.load()(wq, first, bad_request);
}

int annotated_post_srq_recv(ibv_srq* srq, ibv_recv_wr* first, ibv_recv_wr** bad_request) {
  ContextNotes& notes = notes_of(srq->context);
  for (const ibv_recv_wr* request = first; request != nullptr; request = request->next) {
    expect_writes_for(notes, *request);
    order_shared_receive(srq->context, request->wr_id);
  }
  return notes.inner.post_srq_recv(srq, first, bad_request);
}

/// Valgrind runs one thread at a time, and by default lets one that spins keep the others waiting.
void let_other_threads_run() {
  if (is_under_valgrind()) ::sched_yield();
}

int annotated_poll_cq(ibv_cq* cq, int capacity, ibv_wc* completions) {
  const int count = notes_of(cq->context).inner.poll_cq(cq, capacity, completions);
  if (count == 0) let_other_threads_run();
  // Valgrind would report the reading of fields that the checker has marked as meaningless.
  if (!is_under_tsan()) return count;
  for (int i = 0; i < count; ++i) order_completion(cq->context, completions[i]);
  return count;
}

void order_current_completion(const Cq& cq) {
  const abi::Completion& current = *cq.current;
  order_completion(cq.context, {.wr_id = current.wr_id,
                                .status = static_cast<ibv_wc_status>(current.status),
                                .opcode = static_cast<ibv_wc_opcode>(current.opcode),
                                .qp_num = current.qp_number,
                                .src_qp = current.source_qp,
                                .wc_flags = current.flags});
}

int annotated_start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  const int error = Cq::of(cq).tool_notes->inner.start_poll(cq, attributes);
  if (error == 0) order_current_completion(Cq::of(cq));
  if (error == ENOENT) let_other_threads_run();
  return error;
}

int annotated_next_poll(ibv_cq_ex* cq) {
  const int error = Cq::of(cq).tool_notes->inner.next_poll(cq);
  if (error == 0) order_current_completion(Cq::of(cq));
  return error;
}

/// For the builders of READs and atomics.
template <auto kBuilder, typename... Arguments>
void annotated_fetch(ibv_qp_ex* qp, Arguments... arguments) {
  notes_of(qp).is_fetching = true;
  (notes_of(qp).inner.*kBuilder)(qp, arguments...);
}

void expect_writes_if_fetching(ibv_qp_ex* qp, std::span<const ibv_sge> buffers) {
  std::optional<NicWrites>& nic_writes = notes_of(qp->qp_base.context).nic_writes;
  if (std::exchange(notes_of(qp).is_fetching, false) && nic_writes) nic_writes->expect(buffers);
}

void annotated_set_sge(ibv_qp_ex* qp, uint32_t lkey, uint64_t address, uint32_t length) {
  expect_writes_if_fetching(qp, std::array{ibv_sge{address, length, lkey}});
  notes_of(qp).inner.wr_set_sge(qp, lkey, address, length);
}

void annotated_set_sge_list(ibv_qp_ex* qp, size_t count, const ibv_sge* list) {
  expect_writes_if_fetching(qp, {list, count <= abi::kMaxSge ? count : 0});
  notes_of(qp).inner.wr_set_sge_list(qp, count, list);
}

int annotated_wr_complete(ibv_qp_ex* qp) {
  announce_send(qp->qp_base);
  return notes_of(qp).inner.wr_complete(qp);
}

/// A program has only a pointer into the middle of a context, and librdmacm never closes some of
/// its own. Valgrind would call those possibly lost, so this keeps a pointer to the start of each.
std::shared_ptr<ContextNotes> notes_that_point_to(const Context& context) {
  struct OpenContexts {
    std::mutex mutex;
    std::set<const Context*> all;
  };
  static NeverDestroyed<OpenContexts> open;
  const std::scoped_lock lock(open->mutex);
  open->all.insert(&context);
  return {new ContextNotes, [&context](const ContextNotes* notes) {
            delete notes;
            const std::scoped_lock closing(open->mutex);
            open->all.erase(&context);
          }};
}

}  // namespace

void annotate(Context& context) {
  if (is_under_valgrind()) {
    context.tool_notes = notes_that_point_to(context);
    context.tool_notes->nic_writes.emplace();
  } else if (is_under_tsan()) {
    context.tool_notes = std::make_shared<ContextNotes>();
  } else {
    return;
  }
  ibv_context_ops& ops = context.context.ops;
  context.tool_notes->inner = ops;
  ops.post_send = annotated_post_send;
  ops.bind_mw = annotated_bind_mw;
  ops.post_recv = annotated_post_recv;
  ops.post_srq_recv = annotated_post_srq_recv;
  ops.poll_cq = annotated_poll_cq;
}

void annotate(Cq& cq) {
  if (!cq.owner.tool_notes) return;
  cq.tool_notes = std::make_shared<CqNotes>();
  cq.tool_notes->inner = cq;
  cq.start_poll = annotated_start_poll;
  cq.next_poll = annotated_next_poll;
}

void annotate(Qp& qp) {
  if (!qp.owner.tool_notes) return;
  qp.tool_notes = std::make_shared<QpNotes>();
  qp.tool_notes->inner = qp;
  if (qp.wr_start == nullptr) return;
  qp.wr_rdma_read = annotated_fetch<&ibv_qp_ex::wr_rdma_read>;
  qp.wr_atomic_cmp_swp = annotated_fetch<&ibv_qp_ex::wr_atomic_cmp_swp>;
  qp.wr_atomic_fetch_add = annotated_fetch<&ibv_qp_ex::wr_atomic_fetch_add>;
  qp.wr_set_sge = annotated_set_sge;
  qp.wr_set_sge_list = annotated_set_sge_list;
  qp.wr_complete = annotated_wr_complete;
}

void annotate(ibv_wq& wq) {
  if (ContextNotes* notes = Context::of(wq.context).tool_notes.get())
    notes->inner_post_wq_recv = std::exchange(wq.post_recv, annotated_post_wq_recv);
}

void note_destination(Qp& qp, uint32_t qp_number) {
  if (qp.tool_notes) qp.tool_notes->destination = qp_number;
}

void note_region(const Mr& mr) {
  ContextNotes* notes = Context::of(mr.context).tool_notes.get();
  const bool is_in_program = mr.source == Mr::Source::kProgram && mr.registration.is_null == 0;
  if (notes != nullptr && notes->nic_writes && is_in_program)
    notes->nic_writes->add_region(mr.lkey, mr.registration);
}

void forget_region(const Mr& mr) {
  ContextNotes* notes = Context::of(mr.context).tool_notes.get();
  if (notes != nullptr && notes->nic_writes && mr.source == Mr::Source::kProgram)
    notes->nic_writes->remove_region(mr.lkey);
}

}  // namespace urnic::provider::tools
