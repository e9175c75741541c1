// Work queues, indirection tables, and the QPs that spread frames over them.

#include "provider/verbs/cq.h"
#include "provider/verbs/qp.h"

namespace urnic::provider {
namespace {

struct Wq : ibv_wq {
  Wq(Context& owner, uint32_t max_wr, uint32_t max_sge)
      : ibv_wq{}, queue(owner, max_wr, max_sge, false) {}

  static Wq& of(ibv_wq* wq) { return *static_cast<Wq*>(wq); }

  ReceiveQueue queue;
  uint32_t doorbell = 0;
  UseCount::Reference domain;
  AttachedQueues::Link cq_link;
  LiveObject live{"work queue"};
};

struct IndirectionTable : ibv_rwq_ind_table {
  abi::Handle handle;
  LiveObject live{"indirection table"};
};

int post_wq_recv(ibv_wq* wq, ibv_recv_wr* request, ibv_recv_wr** bad_request) {
  return Wq::of(wq).queue.post(request, bad_request, Wq::of(wq).doorbell);
}

ibv_wq* create_wq(ibv_context* verbs, ibv_wq_init_attr* attributes) {
  return object_or_null("create_wq", [&] {
    check_mask("comp_mask", attributes->comp_mask, IBV_WQ_INIT_ATTR_FLAGS, EOPNOTSUPP);
    const uint32_t flags = attributes->comp_mask != 0 ? attributes->create_flags : 0;
    check_mask("create_flags", flags, IBV_WQ_FLAGS_CVLAN_STRIPPING, EOPNOTSUPP);
    abi::check_range("wq_type", attributes->wq_type, IBV_WQT_RQ, IBV_WQT_RQ);
    abi::check_limit("max_wr", attributes->max_wr, 1, abi::kMaxWorkRequests);
    abi::check_limit("max_sge", attributes->max_sge, 0, abi::kMaxSge);

    Context& context = Context::of(verbs);
    const uint32_t max_wr = abi::granted_depth(attributes->max_wr);
    const uint32_t max_sge = std::max(attributes->max_sge, 1U);
    auto wq = std::make_unique<Wq>(context, max_wr, max_sge);
    const abi::Created created = context.connection().call(abi::CreateWq{
        wq->queue.placement(), wq->queue.credits.cookie(), max_wr, max_sge,
        handle_in(context, attributes->pd), handle_in(context, attributes->cq), flags});
    context.prepare_doorbell(created);
    wq->context = verbs;
    wq->pd = attributes->pd;
    wq->cq = attributes->cq;
    wq->wq_num = created.number;
    wq->handle = created.handle;
    wq->post_recv = post_wq_recv;
    wq->doorbell = created.doorbell;
    wq->domain = Pd::of(wq->pd).uses.acquire();
    wq->cq_link = Cq::of(wq->cq).attached_queues.add(&wq->queue, wq->wq_num);
    context.events().add(wq->handle, wq.get());
    attributes->max_wr = stated_size(attributes->max_wr, max_wr);
    attributes->max_sge = max_sge;
    if (observer != nullptr) observer->created(*wq, wq->queue, *attributes, wq->doorbell);
    tools::annotate(*wq);
    return wq.release();
  });
}

int modify_wq(ibv_wq* wq, ibv_wq_attr* attributes) {
  return errno_of("modify_wq", [&] {
    check_mask("attr_mask", attributes->attr_mask, IBV_WQ_ATTR_RESERVED - 1);
    if ((attributes->attr_mask & IBV_WQ_ATTR_FLAGS) != 0) {
      check_mask("flags_mask", attributes->flags_mask, IBV_WQ_FLAGS_CVLAN_STRIPPING, EOPNOTSUPP);
    }
    Context::of(wq->context).connection().call(abi::ModifyWq{wq->handle, *attributes});
    if ((attributes->attr_mask & IBV_WQ_ATTR_STATE) == 0) return;
    if (observer != nullptr) observer->entered(*wq, attributes->wq_state);
    const ibv_wq_state from = std::exchange(wq->state, attributes->wq_state);
    if (wq->state != IBV_WQS_RESET || from == IBV_WQS_RESET) return;
    Cq::of(wq->cq).purge(wq->wq_num);
    const std::scoped_lock guard(Wq::of(wq).queue.lock);
    Wq::of(wq).queue.reset();
  });
}

int destroy_wq(ibv_wq* wq) {
  Context& context = Context::of(wq->context);
  return context.destroy("destroy_wq", wq->handle, [&] {
    if (observer != nullptr) observer->destroyed(*wq);
    Wq::of(wq).cq_link.reset();
    Wq::of(wq).domain.reset();
    Cq::of(wq->cq).purge(wq->wq_num);
    if (context.events().remove(wq->handle)) delete &Wq::of(wq);
  });
}

ibv_rwq_ind_table* create_table(ibv_context* verbs, ibv_rwq_ind_table_init_attr* attributes) {
  return object_or_null("create_rwq_ind_table", [&] {
    check_mask("comp_mask", attributes->comp_mask, 0, EOPNOTSUPP);
    abi::check_range("log_ind_tbl_size", attributes->log_ind_tbl_size, 0,
                     std::countr_zero(abi::kMaxIndirectionEntries));
    Context& context = Context::of(verbs);
    abi::CreateIndirectionTable command{1U << attributes->log_ind_tbl_size};
    for (uint32_t i = 0; i < command.size; ++i)
      command.wqs.at(i) = handle_in(context, attributes->ind_tbl[i]);
    const abi::Handle handle = context.connection().call(command).handle;
    return new IndirectionTable{{verbs, static_cast<int>(handle), static_cast<int>(handle)},
                                handle};
  });
}

int destroy_table(ibv_rwq_ind_table* table) {
  auto* own = static_cast<IndirectionTable*>(table);
  return Context::of(own->context).destroy("destroy_rwq_ind_table", own->handle, [&] {
    delete own;
  });
}

}  // namespace

abi::Created create_rss_qp(Context& context, const ibv_qp_init_attr_ex& attributes) {
  constexpr uint32_t kNeeded =
      IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH;
  const ibv_rx_hash_conf& hash = attributes.rx_hash_conf;
  if ((attributes.comp_mask & kNeeded) != kNeeded || attributes.cap.max_recv_wr != 0 ||
      attributes.cap.max_send_wr != 0) {
    throw abi::Error(EINVAL,
                     "an RSS QP takes a domain, a table and a hash, and has no queues of its own");
  }
  if (attributes.qp_type != IBV_QPT_RAW_PACKET ||
      hash.rx_hash_function != IBV_RX_HASH_FUNC_TOEPLITZ) {
    throw abi::Error(EOPNOTSUPP, "RSS is for raw packet QPs, with the Toeplitz hash");
  }
  if ((attributes.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) != 0) {
    check_mask("create_flags", attributes.create_flags, 0, EOPNOTSUPP);
  }
  abi::CreateRssQp command{
      handle_in(context, attributes.pd),
      handle_in(context, static_cast<IndirectionTable*>(attributes.rwq_ind_tbl)),
      hash.rx_hash_fields_mask};
  constexpr int64_t kKeyBytes = std::tuple_size_v<decltype(command.key)>;
  abi::check_range("rx_hash_key_len", hash.rx_hash_key_len, kKeyBytes, kKeyBytes);
  std::copy_n(hash.rx_hash_key, kKeyBytes, command.key.begin());
  return context.connection().call(command);
}

void install_rss_verbs(verbs_context& verbs) {
  verbs.create_wq = create_wq;
  verbs.modify_wq = modify_wq;
  verbs.destroy_wq = destroy_wq;
  verbs.create_rwq_ind_table = create_table;
  verbs.destroy_rwq_ind_table = destroy_table;
}

}  // namespace urnic::provider
