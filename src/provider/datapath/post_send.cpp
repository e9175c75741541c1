// ibv_post_send and ibv_bind_mw. What only the transport can judge, such as an operation that the
// QP's type lacks, is posted and fails in its completion, as it does on hardware.

#include "provider/datapath/entry_points.h"
#include "provider/verbs/address.h"

namespace urnic::provider {
namespace {

using abi::WorkOpcode;

int set_address(Qp& qp, const WorkOpcode& row, abi::SendHeader& header,
                const ibv_send_wr& request) {
  if (row.qp_types == 0)
    return qp.sends->refuse(EINVAL, "opcode %d is not supported", request.opcode);
  const auto& atomic = request.wr.atomic;
  switch (row.segment) {
    case WorkOpcode::Segment::kNone:
      if (qp.qp_base.qp_type != IBV_QPT_UD || (row.qp_types & 1U << IBV_QPT_UD) == 0) break;
      return set_datagram(*qp.sends, request.wr.ud.ah, request.wr.ud.remote_qpn,
                          request.wr.ud.remote_qkey);
    case WorkOpcode::Segment::kRdma:
      header.rdma = {request.wr.rdma.remote_addr, request.wr.rdma.rkey};
      break;
    case WorkOpcode::Segment::kAtomic:
      header.atomic = {{atomic.remote_addr, atomic.rkey}, atomic.compare_add, 0};
      if (request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        header.atomic.swap_or_add = atomic.swap;
        header.atomic.compare = atomic.compare_add;
      }
      break;
    case WorkOpcode::Segment::kBind:
      header.bind =
          bind_segment(*request.bind_mw.mw, request.bind_mw.rkey, request.bind_mw.bind_info);
      break;
  }
  return 0;
}

int set_data(Qp& qp, const WorkOpcode& row, const ibv_send_wr& request) {
  if (row.buffers == WorkOpcode::Buffers::kNone) return 0;
  if (request.num_sge < 0) return qp.sends->refuse(EINVAL, "num_sge is %d", request.num_sge);
  const std::span<const ibv_sge> list(request.sg_list, request.num_sge);
  if ((request.send_flags & IBV_SEND_INLINE) == 0 || row.buffers == WorkOpcode::Buffers::kTarget) {
    return qp.sends->set_list(list);
  }
  return qp.sends->set_inline(list, qp.cap.max_inline_data);
}

int build(Qp& qp, const ibv_send_wr& request) {
  abi::SendHeader* header = qp.sends->begin(request.opcode, request.send_flags, request.wr_id);
  if (header == nullptr) return ENOMEM;
  header->control.operand = request.imm_data;
  header->control.srq_number = request.qp_type.xrc.remote_srqn;
  const WorkOpcode& row = abi::work_opcode(request.opcode);
  int error = set_address(qp, row, *header, request);
  if (error == 0) error = set_data(qp, row, request);
  if (error != 0) qp.sends->drop_newest();
  return error;
}

/// A type 1 window is bound only by ibv_bind_mw, and a type 2 window only by a work request.
[[gnu::always_inline]] inline int build_chain(Qp& qp, ibv_send_wr*& request,
                                              ibv_mw_type window_type) {
  for (; request != nullptr; request = request->next) {
    const bool wrong_window =
        request->opcode == IBV_WR_BIND_MW &&
        (request->bind_mw.mw == nullptr || request->bind_mw.mw->type != window_type);
    const int error =
        wrong_window ? qp.sends->refuse(EINVAL, kWrongWindowType) : build(qp, *request);
    if (error != 0) return error;
  }
  return 0;
}

template <ibv_mw_type kWindowType>
int post(ibv_qp* verbs, ibv_send_wr* request, ibv_send_wr** bad_request) {
  Qp& qp = Qp::of(verbs);
  int error = qp.send_error();
  if (error == 0) {
    qp.sends->lock.lock();
    error = build_chain(qp, request, kWindowType);
    qp.finish_posting();
  }
  if (error != 0) *bad_request = request;
  return error;
}

int bind_mw(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  return bind_by_posting(post<IBV_MW_TYPE_1>, qp, window, bind);
}

}  // namespace

int build_requests(Qp& qp, ibv_send_wr*& request, ibv_mw_type window_type) {
  return build_chain(qp, request, window_type);
}

int bind_by_posting(int (*post)(ibv_qp*, ibv_send_wr*, ibv_send_wr**), ibv_qp* qp, ibv_mw* window,
                    ibv_mw_bind* bind) {
  if (qp->context != window->context) {
    return report("bind_mw",
                  abi::Error(EINVAL, "the window and the QP belong to different contexts"));
  }
  if ((bind->bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED) != 0) {
    return report("bind_mw", abi::Error(EINVAL, "a type 1 window cannot be IBV_ACCESS_ZERO_BASED"));
  }
  ibv_send_wr request{
      .wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind->send_flags};
  request.bind_mw = {window, ibv_inc_rkey(window->rkey), bind->bind_info};
  ibv_send_wr* bad_request = nullptr;
  const int error = post(qp, &request, &bad_request);
  if (error == 0) window->rkey = request.bind_mw.rkey;
  return error;
}

int set_datagram(SendQueue& queue, const ibv_ah* ah, uint32_t qp_number, uint32_t qkey) {
  if (ah == nullptr) return queue.refuse(EINVAL, "a UD send needs an address handle");
  queue.newest().datagram = {static_cast<const Ah*>(ah)->vector, qp_number, qkey};
  return 0;
}

abi::BindSegment bind_segment(const ibv_mw& window, uint32_t key, const ibv_mw_bind_info& info) {
  // The rest of the key names the window, so only the low byte is taken from the request.
  constexpr uint32_t kTag = 0xff;
  return {info.addr, info.length, (window.rkey & ~kTag) | (key & kTag),
          info.mr != nullptr ? info.mr->lkey : 0, info.mw_access_flags};
}

void install_post_verbs(verbs_context& verbs) {
  verbs.context.ops.post_send = post<IBV_MW_TYPE_2>;
  verbs.context.ops.bind_mw = bind_mw;
}

}  // namespace urnic::provider
