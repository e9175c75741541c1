// Making, changing and destroying queue pairs.

#include "provider/verbs/qp.h"

#include "provider/verbs/cq.h"

namespace urnic::provider {
namespace {

/// For a post to a queue that the QP does not have.
int refuse_missing_queue(const ibv_qp& qp, const char* verb, const char* reason) {
  PostRefuser refuse;
  refuse.name(qp.context, verb, qp.qp_num);
  return refuse(EINVAL, "%s", reason);
}

ibv_qp* adopt(std::unique_ptr<Qp> qp, const abi::Created& created) {
  qp->owner.prepare_doorbell(created);
  ibv_qp& base = qp->qp_base;
  base.context = &qp->owner.context;
  base.handle = created.handle;
  base.qp_num = created.number;
  qp->doorbell = created.doorbell;
  if (qp->sends) qp->sends->refuse.name(base.context, "post_send", base.qp_num);
  if (qp->receives) qp->receives->refuse.name(base.context, "post_recv", base.qp_num);
  if (qp->sends)
    qp->cq_links[0] = Cq::of(base.send_cq).attached_queues.add(&*qp->sends, base.qp_num);
  if (base.recv_cq != nullptr) {
    ReceiveQueue& queue = qp->receives ? *qp->receives : acquire_srq(base.srq, qp->srq);
    qp->cq_links[1] = Cq::of(base.recv_cq).attached_queues.add(&queue, base.qp_num);
  }
  qp->owner.events().add(base.handle, &base);
  if (observer != nullptr) observer->created(*qp);
  tools::annotate(*qp);
  return &qp.release()->qp_base;
}

/// The capacities that the QP will really have. They are 0 for a queue that the QP lacks.
ibv_qp_cap grant(ibv_qp_cap cap, bool sends, bool receives) {
  if (!sends) cap.max_send_wr = cap.max_send_sge = cap.max_inline_data = 0;
  if (!receives) cap.max_recv_wr = cap.max_recv_sge = 0;
  abi::check_qp_cap(cap);
  cap.max_send_wr = abi::granted_depth(cap.max_send_wr);
  cap.max_recv_wr = abi::granted_depth(cap.max_recv_wr);
  if (receives) cap.max_recv_sge = std::max(cap.max_recv_sge, 1U);
  if (sends) {
    // Whatever fits in an entry is granted, which is always at least one block.
    const uint32_t room = (abi::SendRing(cap).entry_blocks() - 1) * abi::kBlockBytes;
    cap.max_inline_data = std::max(room, abi::kBlockBytes);
    cap.max_send_sge = std::min<uint32_t>(cap.max_inline_data / sizeof(ibv_sge), abi::kMaxSge);
  }
  return cap;
}

ibv_qp_cap state_cap(const ibv_qp_cap& asked, const ibv_qp_cap& real) {
  const auto state = [&](uint32_t ibv_qp_cap::* size, uint32_t least) {
    return stated_size(std::min(std::max(asked.*size, least), real.*size), real.*size);
  };
  return {state(&ibv_qp_cap::max_send_wr, 0), state(&ibv_qp_cap::max_recv_wr, 0),
          state(&ibv_qp_cap::max_send_sge, 1), state(&ibv_qp_cap::max_recv_sge, 1),
          state(&ibv_qp_cap::max_inline_data, 0)};
}

ibv_qp* create_qp(Context& context, ibv_qp_init_attr_ex& attributes) {
  const auto has = [&](ibv_qp_init_attr_mask bit) { return (attributes.comp_mask & bit) != 0; };
  check_mask("comp_mask", attributes.comp_mask,
             IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
                 IBV_QP_INIT_ATTR_SEND_OPS_FLAGS | IBV_QP_INIT_ATTR_IND_TABLE |
                 IBV_QP_INIT_ATTR_RX_HASH,
             EOPNOTSUPP);
  const ibv_qp_type type = attributes.qp_type;
  const bool sends = type != IBV_QPT_XRC_RECV;
  const bool is_xrc = !sends || type == IBV_QPT_XRC_SEND;
  auto qp = std::make_unique<Qp>(context);
  ibv_qp& base = qp->qp_base;
  base.qp_context = attributes.qp_context;
  base.qp_type = type;
  base.pd = sends && has(IBV_QP_INIT_ATTR_PD) ? attributes.pd : nullptr;
  if (handle_in(context, base.pd) != 0) qp->domain = Pd::of(base.pd).uses.acquire();
  if (has(IBV_QP_INIT_ATTR_IND_TABLE) || has(IBV_QP_INIT_ATTR_RX_HASH)) {
    return adopt(std::move(qp), create_rss_qp(context, attributes));
  }
  base.send_cq = sends ? attributes.send_cq : nullptr;
  base.recv_cq = is_xrc ? nullptr : attributes.recv_cq;
  base.srq = is_xrc ? nullptr : attributes.srq;
  const bool receives = !is_xrc && base.srq == nullptr;
  qp->cap = grant(attributes.cap, sends, receives);
  qp->signal_all = attributes.sq_sig_all != 0;
  if (has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) && sends) {
    install_wr_builders(*qp, type, attributes.send_ops_flags);
  }

  abi::CreateQp command{.type = type,
                        .flags = has(IBV_QP_INIT_ATTR_CREATE_FLAGS) ? attributes.create_flags : 0,
                        .signal_all = qp->signal_all ? 1U : 0U,
                        .cap = qp->cap,
                        .pd = handle_in(context, base.pd),
                        .xrcd = has(IBV_QP_INIT_ATTR_XRCD)
                                    ? handle_in(context, static_cast<Xrcd*>(attributes.xrcd))
                                    : 0,
                        .send_cq = handle_in(context, base.send_cq),
                        .receive_cq = handle_in(context, base.recv_cq),
                        .srq = handle_in(context, base.srq)};
  const bool single_threaded = base.pd != nullptr && Pd::of(base.pd).is_single_threaded();
  if (sends) {
    SendQueue& queue = qp->sends.emplace(context, type, qp->cap);
    if (single_threaded) queue.lock.disable();
    command.send_memory = queue.placement();
    command.send_cookie = queue.credits.cookie();
  }
  if (receives) {
    ReceiveQueue& queue =
        qp->receives.emplace(context, qp->cap.max_recv_wr, qp->cap.max_recv_sge, false);
    if (single_threaded) queue.lock.disable();
    command.receive_memory = queue.placement();
    command.receive_cookie = queue.credits.cookie();
  }
  const abi::Created created = context.connection().call(command);
  attributes.cap = qp->stated_cap = state_cap(attributes.cap, qp->cap);
  return adopt(std::move(qp), created);
}

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* attributes) {
  return object_or_null("create_qp_ex",
                        [&] { return create_qp(Context::of(context), *attributes); });
}

ibv_qp* open_qp(ibv_context* verbs, ibv_qp_open_attr* attributes) {
  return object_or_null("open_qp", [&] {
    constexpr uint32_t kNeeded =
        IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    check_mask("comp_mask", attributes->comp_mask, kNeeded | IBV_QP_OPEN_ATTR_CONTEXT, EOPNOTSUPP);
    if ((attributes->comp_mask & kNeeded) != kNeeded || attributes->qp_type != IBV_QPT_XRC_RECV) {
      throw abi::Error(EINVAL, "it takes a number, an XRC domain and the type IBV_QPT_XRC_RECV");
    }
    Context& context = Context::of(verbs);
    auto qp = std::make_unique<Qp>(context);
    qp->qp_base.qp_type = IBV_QPT_XRC_RECV;
    qp->qp_base.state = IBV_QPS_UNKNOWN;
    if ((attributes->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT) != 0)
      qp->qp_base.qp_context = attributes->qp_context;
    const abi::OpenQp command{handle_in(context, static_cast<Xrcd*>(attributes->xrcd)),
                              attributes->qp_num};
    return adopt(std::move(qp), context.connection().call(command));
  });
}

void purge_completions(const ibv_qp& qp) {
  if (qp.send_cq != nullptr) Cq::of(qp.send_cq).purge(qp.qp_num);
  if (qp.recv_cq != nullptr && qp.recv_cq != qp.send_cq) Cq::of(qp.recv_cq).purge(qp.qp_num);
}

template <typename Queue>
void reset(std::optional<Queue>& queue) {
  if (!queue) return;
  const std::scoped_lock guard(queue->lock);
  queue->reset();
}

int post_recv(ibv_qp* verbs, ibv_recv_wr* request, ibv_recv_wr** bad_request) {
  Qp& qp = Qp::of(verbs);
  if (qp.receives && !qp.in_reset.load(std::memory_order_relaxed)) {
    return qp.receives->post(request, bad_request, qp.doorbell);
  }
  *bad_request = request;
  if (qp.receives) return qp.receives->refuse(EINVAL, "the QP is in RESET; move it to INIT first");
  return refuse_missing_queue(*verbs, "post_recv",
                              verbs->srq != nullptr ? "the QP has an SRQ; use ibv_post_srq_recv"
                                                    : "this type of QP has no receive queue");
}

}  // namespace

int Qp::refuse_sends() {
  if (!sends)
    return refuse_missing_queue(qp_base, "post_send", "this type of QP has no send queue");
  if (is_inherited()) return sends->refuse(EPERM, kInheritedQueue);
  return sends->refuse(EINVAL, in_reset ? "the QP is in RESET; move it through INIT and RTR to RTS"
                                        : "the QP has not reached RTS; move it there first");
}

void install_qp_verbs(verbs_context& verbs) {
  verbs.create_qp_ex = create_qp_ex;
  verbs.open_qp = open_qp;
  verbs.context.ops.post_recv = post_recv;
}

}  // namespace urnic::provider

using namespace urnic;
using namespace urnic::provider;

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  URNIC_FORWARD(pd->context, ibv_create_qp, pd, qp_init_attr);
  return object_or_null("create_qp", [&] {
    const ibv_qp_init_attr& plain = *qp_init_attr;
    ibv_qp_init_attr_ex extended{plain.qp_context, plain.send_cq,       plain.recv_cq,
                                 plain.srq,        plain.cap,           plain.qp_type,
                                 plain.sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
    ibv_qp* qp = create_qp(Context::of(pd->context), extended);
    qp_init_attr->cap = extended.cap;
    return qp;
  });
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  URNIC_FORWARD(qp->context, ibv_qp_to_qp_ex, qp);
  return Qp::of(qp).wr_start != nullptr ? &Qp::of(qp) : nullptr;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  URNIC_FORWARD(qp->context, ibv_modify_qp, qp, attr, attr_mask);
  return errno_of("modify_qp", [&] {
    Qp& own = Qp::of(qp);
    const bool has_state = (attr_mask & IBV_QP_STATE) != 0;
    if (observer != nullptr && has_state) observer->will_enter(own, attr->qp_state);
    own.owner.connection().call(abi::ModifyQp{qp->handle, static_cast<uint32_t>(attr_mask), *attr});
    if ((attr_mask & IBV_QP_DEST_QPN) != 0) tools::note_destination(own, attr->dest_qp_num);
    if (!has_state) return;
    if (observer != nullptr) observer->entered(own, attr->qp_state);
    qp->state = attr->qp_state;
    own.in_reset = attr->qp_state == IBV_QPS_RESET;
    if (attr->qp_state == IBV_QPS_RTS) own.has_reached_rts = true;
    if (!own.in_reset) return;
    own.has_reached_rts = false;
    purge_completions(*qp);
    reset(own.sends);
    reset(own.receives);
  });
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask, ibv_qp_init_attr* init_attr) {
  URNIC_FORWARD(qp->context, ibv_query_qp, qp, attr, attr_mask, init_attr);
  return errno_of("query_qp", [&] {
    const Qp& own = Qp::of(qp);
    *attr = own.owner.connection().call(abi::QueryQp{qp->handle});
    attr->cap = own.stated_cap;
    *init_attr = {qp->qp_context, qp->send_cq, qp->recv_cq,           qp->srq,
                  own.stated_cap, qp->qp_type, own.signal_all ? 1 : 0};
    if ((attr_mask & IBV_QP_STATE) != 0) qp->state = attr->qp_state;
  });
}

// A message's last bytes land last, but the rest in no promised order.
int ibv_query_qp_data_in_order(ibv_qp* qp, ibv_wr_opcode op, uint32_t flags) {
  URNIC_FORWARD(qp->context, ibv_query_qp_data_in_order, qp, op, flags);
  return 0;
}

int ibv_attach_mcast(ibv_qp* qp, const ibv_gid* gid, uint16_t lid) {
  URNIC_FORWARD(qp->context, ibv_attach_mcast, qp, gid, lid);
  return errno_of("attach_mcast", [&] {
    Qp::of(qp).owner.connection().call(abi::AttachGroup{qp->handle, 1, *gid});
  });
}

int ibv_detach_mcast(ibv_qp* qp, const ibv_gid* gid, uint16_t lid) {
  URNIC_FORWARD(qp->context, ibv_detach_mcast, qp, gid, lid);
  return errno_of("detach_mcast", [&] {
    Qp::of(qp).owner.connection().call(abi::AttachGroup{qp->handle, 0, *gid});
  });
}

int ibv_destroy_qp(ibv_qp* qp) {
  URNIC_FORWARD(qp->context, ibv_destroy_qp, qp);
  Qp* own = &Qp::of(qp);
  if (observer != nullptr) observer->will_destroy(*own);
  return own->owner.destroy("destroy_qp", qp->handle, [&] {
    if (observer != nullptr) observer->destroyed(*own);
    own->cq_links = {};
    purge_completions(*qp);
    own->domain = own->srq = nullptr;
    if (own->owner.events().remove(qp->handle)) delete own;
  });
}
