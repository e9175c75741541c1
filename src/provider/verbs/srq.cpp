// Shared receive queues, plain and XRC.

#include "provider/verbs/cq.h"

namespace urnic::provider {
namespace {

struct Srq : ibv_srq {
  Srq(Context& owner, const ibv_srq_attr& size)
      : ibv_srq{}, queue(owner, size.max_wr, size.max_sge, true) {}

  static Srq& of(ibv_srq* srq) { return *static_cast<Srq*>(srq); }

  ReceiveQueue queue;
  uint32_t number = 0;  ///< only an XRC SRQ has one
  UseCount::Reference domain;
  UseCount uses;
  AttachedQueues::Link cq_link;  ///< on the CQ of an XRC SRQ
  uint32_t stated_max_wr = 0;    ///< what the program was told
  LiveObject live{"SRQ"};
};

void check_depth(uint32_t max_wr) { abi::check_limit("max_wr", max_wr, 1, abi::kMaxWorkRequests); }

ibv_srq* create_srq(Context& context, ibv_srq_init_attr_ex& attributes) {
  const auto has = [&](uint32_t bits) { return (attributes.comp_mask & bits) == bits; };
  check_mask(
      "comp_mask", attributes.comp_mask,
      IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
      EOPNOTSUPP);
  const ibv_srq_type type = has(IBV_SRQ_INIT_ATTR_TYPE) ? attributes.srq_type : IBV_SRQT_BASIC;
  const bool is_xrc = type == IBV_SRQT_XRC;
  if (!is_xrc && type != IBV_SRQT_BASIC)
    throw abi::Error(EOPNOTSUPP, "tag matching is not supported");
  if (!has(IBV_SRQ_INIT_ATTR_PD) ||
      (is_xrc &&
       (!has(IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ) || attributes.xrcd == nullptr))) {
    throw abi::Error(EINVAL, "an SRQ needs a protection domain, and for XRC a domain and a CQ too");
  }
  check_depth(attributes.attr.max_wr);
  abi::check_limit("max_sge", attributes.attr.max_sge, 0, abi::kMaxSge);

  const ibv_srq_attr size{abi::granted_depth(attributes.attr.max_wr),
                          std::max(attributes.attr.max_sge, 1U)};
  auto srq = std::make_unique<Srq>(context, size);
  const abi::Created created = context.connection().call(
      abi::CreateSrq{.memory = srq->queue.placement(),
                     .max_wr = size.max_wr,
                     .max_sge = size.max_sge,
                     .pd = handle_in(context, attributes.pd),
                     .xrcd = is_xrc ? handle_in(context, static_cast<Xrcd*>(attributes.xrcd)) : 0,
                     .cq = is_xrc ? handle_in(context, attributes.cq) : 0});
  srq->context = &context.context;
  srq->srq_context = attributes.srq_context;
  srq->pd = attributes.pd;
  srq->handle = created.handle;
  srq->number = created.number;
  srq->domain = Pd::of(srq->pd).uses.acquire();
  if (is_xrc) srq->cq_link = Cq::of(attributes.cq).attached_queues.add(&srq->queue, 0);
  context.events().add(srq->handle, srq.get());
  attributes.attr.max_wr = srq->stated_max_wr = stated_size(attributes.attr.max_wr, size.max_wr);
  attributes.attr.max_sge = size.max_sge;
  if (observer != nullptr)
    observer->created(*srq, srq->queue, attributes.attr, is_xrc ? attributes.cq : nullptr);
  return srq.release();
}

ibv_srq* create_srq_ex(ibv_context* context, ibv_srq_init_attr_ex* attributes) {
  return object_or_null("create_srq_ex",
                        [&] { return create_srq(Context::of(context), *attributes); });
}

int get_srq_num(ibv_srq* srq, uint32_t* number) {
  if (Srq::of(srq).number == 0) return EOPNOTSUPP;
  *number = Srq::of(srq).number;
  return 0;
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** bad_request) {
  return Srq::of(srq).queue.post(request, bad_request, 0);
}

}  // namespace

ReceiveQueue& acquire_srq(ibv_srq* srq, UseCount::Reference& reference) {
  reference = Srq::of(srq).uses.acquire();
  return Srq::of(srq).queue;
}

void install_srq_verbs(verbs_context& verbs) {
  verbs.create_srq_ex = create_srq_ex;
  verbs.get_srq_num = get_srq_num;
  verbs.context.ops.post_srq_recv = post_srq_recv;
}

}  // namespace urnic::provider

using namespace urnic;
using namespace urnic::provider;

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
  URNIC_FORWARD(pd->context, ibv_create_srq, pd, srq_init_attr);
  return object_or_null("create_srq", [&] {
    ibv_srq_init_attr_ex extended{srq_init_attr->srq_context, srq_init_attr->attr,
                                  IBV_SRQ_INIT_ATTR_PD, IBV_SRQT_BASIC, pd};
    ibv_srq* srq = create_srq(Context::of(pd->context), extended);
    srq_init_attr->attr = extended.attr;
    return srq;
  });
}

int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* srq_attr, int srq_attr_mask) {
  URNIC_FORWARD(srq->context, ibv_modify_srq, srq, srq_attr, srq_attr_mask);
  return errno_of("modify_srq", [&] {
    const auto modify = [&](const abi::Placement& memory) {
      const abi::ModifySrq command{srq->handle, static_cast<uint32_t>(srq_attr_mask),
                                   srq_attr->max_wr, srq_attr->srq_limit, memory};
      const ibv_srq_attr result = Context::of(srq->context).connection().call(command);
      if ((srq_attr_mask & IBV_SRQ_MAX_WR) == 0) return;
      srq_attr->max_wr = Srq::of(srq).stated_max_wr = stated_size(srq_attr->max_wr, result.max_wr);
      if (observer != nullptr) observer->resized(*srq, srq_attr->max_wr);
    };
    if ((srq_attr_mask & IBV_SRQ_MAX_WR) == 0) return modify({});
    check_depth(srq_attr->max_wr);
    Srq::of(srq).queue.resize(srq_attr->max_wr, modify);
  });
}

int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* srq_attr) {
  URNIC_FORWARD(srq->context, ibv_query_srq, srq, srq_attr);
  return errno_of("query_srq", [&] {
    *srq_attr = Context::of(srq->context).connection().call(abi::ModifySrq{srq->handle});
    srq_attr->max_wr = Srq::of(srq).stated_max_wr;
  });
}

int ibv_destroy_srq(ibv_srq* srq) {
  URNIC_FORWARD(srq->context, ibv_destroy_srq, srq);
  Context& context = Context::of(srq->context);
  return context.destroy(
      "destroy_srq", srq->handle,
      [&] {
        if (observer != nullptr) observer->destroyed(*srq);
        Srq::of(srq).cq_link.reset();
        Srq::of(srq).domain.reset();
        if (context.events().remove(srq->handle)) delete &Srq::of(srq);
      },
      Srq::of(srq).uses.any());
}
