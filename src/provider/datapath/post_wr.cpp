// The ibv_wr_* interface. A batch is posted whole or not at all, so the builders only note the
// first error, for ibv_wr_complete to return.

#include "provider/verbs/qp.h"

namespace urnic::provider {
namespace {

/// Starts an entry and has `fill` complete its header, unless the batch has already failed.
template <typename Fill>
void start_entry(ibv_qp_ex* verbs, ibv_wr_opcode opcode, const Fill& fill) {
  Qp& qp = Qp::of(verbs);
  if (qp.batch_error != 0) return;
  abi::SendHeader* header = qp.sends->begin(opcode, qp.wr_flags, qp.wr_id);
  if (header != nullptr) return fill(*header);
  qp.batch_error = ENOMEM;
}

/// Has `amend`, which returns an errno, add to the newest entry.
template <typename Amend>
void amend_entry(ibv_qp_ex* verbs, const Amend& amend) {
  Qp& qp = Qp::of(verbs);
  if (qp.batch_error != 0) return;
  qp.batch_error = qp.sends->has_unpublished()
                       ? amend(qp)
                       : qp.sends->refuse(EINVAL, "an ibv_wr_set_* call came before any operation");
}

template <ibv_wr_opcode kOpcode>
void with_operand(ibv_qp_ex* qp, uint32_t operand) {
  start_entry(qp, kOpcode, [&](abi::SendHeader& header) { header.control.operand = operand; });
}

void send(ibv_qp_ex* qp) { with_operand<IBV_WR_SEND>(qp, 0); }

template <ibv_wr_opcode kOpcode>
void rdma(ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
  start_entry(qp, kOpcode, [&](abi::SendHeader& header) { header.rdma = {address, rkey}; });
}

void write_with_immediate(ibv_qp_ex* qp, uint32_t rkey, uint64_t address, __be32 immediate) {
  start_entry(qp, IBV_WR_RDMA_WRITE_WITH_IMM, [&](abi::SendHeader& header) {
    header.rdma = {address, rkey};
    header.control.operand = immediate;
  });
}

void compare_swap(ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t compare, uint64_t swap) {
  start_entry(qp, IBV_WR_ATOMIC_CMP_AND_SWP,
              [&](abi::SendHeader& header) { header.atomic = {{address, rkey}, swap, compare}; });
}

void fetch_add(ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t add) {
  start_entry(qp, IBV_WR_ATOMIC_FETCH_AND_ADD,
              [&](abi::SendHeader& header) { header.atomic = {{address, rkey}, add, 0}; });
}

void bind_window(ibv_qp_ex* qp, ibv_mw* window, uint32_t key, const ibv_mw_bind_info* info) {
  start_entry(qp, IBV_WR_BIND_MW,
              [&](abi::SendHeader& header) { header.bind = bind_segment(*window, key, *info); });
  amend_entry(qp, [&](Qp& own) {
    return window->type == IBV_MW_TYPE_2 ? 0 : own.sends->refuse(EINVAL, kWrongWindowType);
  });
}

void set_inline_list(ibv_qp_ex* qp, size_t count, const ibv_data_buf* buffers) {
  amend_entry(qp, [&](Qp& own) {
    return own.sends->set_inline(std::span(buffers, count), own.cap.max_inline_data);
  });
}

void set_inline(ibv_qp_ex* qp, void* address, size_t length) {
  const ibv_data_buf buffer{address, length};
  set_inline_list(qp, 1, &buffer);
}

void atomic_write(ibv_qp_ex* qp, uint32_t rkey, uint64_t address, const void* value) {
  rdma<IBV_WR_ATOMIC_WRITE>(qp, rkey, address);
  set_inline(qp, const_cast<void*>(value), sizeof(uint64_t));
}

void set_sge_list(ibv_qp_ex* qp, size_t count, const ibv_sge* list) {
  amend_entry(qp, [&](Qp& own) { return own.sends->set_list({list, count}); });
}

void set_sge(ibv_qp_ex* qp, uint32_t lkey, uint64_t address, uint32_t length) {
  const ibv_sge sge{address, length, lkey};
  set_sge_list(qp, 1, &sge);
}

void set_ud_address(ibv_qp_ex* qp, ibv_ah* ah, uint32_t qp_number, uint32_t qkey) {
  amend_entry(qp, [&](Qp& own) {
    if (own.qp_base.qp_type != IBV_QPT_UD)
      return own.sends->refuse(EINVAL, "only a UD QP takes ibv_wr_set_ud_addr");
    return set_datagram(*own.sends, ah, qp_number, qkey);
  });
}

void set_srq_number(ibv_qp_ex* qp, uint32_t number) {
  amend_entry(qp, [&](Qp& own) {
    own.sends->newest().control.srq_number = number;
    return 0;
  });
}

void start(ibv_qp_ex* verbs) {
  Qp& qp = Qp::of(verbs);
  qp.sends->lock.lock();
  qp.batch_error = qp.send_error();
}

void abort_batch(ibv_qp_ex* verbs) {
  SendQueue& queue = *Qp::of(verbs).sends;
  queue.drop_unpublished();
  queue.lock.unlock();
}

int complete(ibv_qp_ex* verbs) {
  Qp& qp = Qp::of(verbs);
  const int error = qp.batch_error;
  if (error != 0) qp.sends->drop_unpublished();
  qp.finish_posting();
  return error;
}

uint64_t operations_of(ibv_qp_type type) {
  constexpr uint64_t kDatagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  constexpr uint64_t kConnected = kDatagram | IBV_QP_EX_WITH_RDMA_WRITE |
                                  IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_LOCAL_INV |
                                  IBV_QP_EX_WITH_BIND_MW;
  switch (type) {
    case IBV_QPT_RAW_PACKET: return IBV_QP_EX_WITH_SEND;
    case IBV_QPT_UD: return kDatagram;
    case IBV_QPT_UC: return kConnected;
    default:
      return kConnected | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_SEND_WITH_INV |
             IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
             IBV_QP_EX_WITH_ATOMIC_WRITE;
  }
}

}  // namespace

void install_wr_builders(ibv_qp_ex& qp, ibv_qp_type type, uint64_t send_ops_flags) {
  check_mask("send_ops_flags, for this type of QP,", send_ops_flags, operations_of(type),
             EOPNOTSUPP);
  qp.wr_start = start;
  qp.wr_complete = complete;
  qp.wr_abort = abort_batch;
  qp.wr_send = send;
  qp.wr_send_imm = with_operand<IBV_WR_SEND_WITH_IMM>;
  qp.wr_send_inv = with_operand<IBV_WR_SEND_WITH_INV>;
  qp.wr_local_inv = with_operand<IBV_WR_LOCAL_INV>;
  qp.wr_rdma_read = rdma<IBV_WR_RDMA_READ>;
  qp.wr_rdma_write = rdma<IBV_WR_RDMA_WRITE>;
  qp.wr_rdma_write_imm = write_with_immediate;
  qp.wr_atomic_cmp_swp = compare_swap;
  qp.wr_atomic_fetch_add = fetch_add;
  qp.wr_atomic_write = atomic_write;
  qp.wr_bind_mw = bind_window;
  qp.wr_send_tso = [](ibv_qp_ex* own, void* /*header*/, uint16_t /*size*/, uint16_t /*mss*/) {
    Qp::of(own).batch_error = Qp::of(own).sends->refuse(EOPNOTSUPP, "TSO is not supported");
  };
  qp.wr_set_ud_addr = set_ud_address;
  qp.wr_set_xrc_srqn = set_srq_number;
  qp.wr_set_inline_data = set_inline;
  qp.wr_set_inline_data_list = set_inline_list;
  qp.wr_set_sge = set_sge;
  qp.wr_set_sge_list = set_sge_list;
}

}  // namespace urnic::provider
