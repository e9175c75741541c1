// Making, resizing and destroying completion queues.

#include "provider/verbs/cq.h"

namespace urnic::provider {
namespace {

ibv_cq_ex* create_cq(ibv_context* verbs, const ibv_cq_init_attr_ex& attributes) {
  Context& context = Context::of(verbs);
  abi::check_cq_size(static_cast<int32_t>(attributes.cqe));
  abi::check_range("comp_vector", attributes.comp_vector, 0, verbs->num_comp_vectors - 1);
  check_mask("comp_mask", attributes.comp_mask,
             IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD);
  check_mask("wc_flags", attributes.wc_flags, IBV_CREATE_CQ_SUP_WC_FLAGS & ~IBV_WC_EX_WITH_TM_INFO,
             EOPNOTSUPP);
  const uint32_t flags =
      (attributes.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? attributes.flags : 0;
  check_mask("flags", flags,
             IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);

  auto cq = std::make_unique<Cq>(context, attributes.cqe);
  bool single_threaded = (flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED) != 0;
  if ((attributes.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) != 0) {
    if (handle_in(context, attributes.parent_domain) == 0)
      throw abi::Error(EINVAL, "parent_domain is null");
    cq->parent_domain = Pd::of(attributes.parent_domain).uses.acquire();
    single_threaded |= Pd::of(attributes.parent_domain).is_single_threaded();
  }
  const abi::Created created = context.connection().call(
      abi::CreateCq{.memory = cq->memory.placement(),
                    .entries = attributes.cqe,
                    .channel = handle_of(context, attributes.channel),
                    .ignore_overrun = flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN});
  cq->context = verbs;
  cq->channel = attributes.channel;
  cq->cq_context = attributes.cq_context;
  cq->handle = created.handle;
  cq->cqe = static_cast<int>(stated_size(attributes.cqe, cq->ring.depth()));
  if (single_threaded) cq->lock.disable();
  install_readers(*cq, single_threaded);
  if (observer != nullptr) observer->created(*cq, (flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) != 0);
  context.events().add(cq->handle, ibv_cq_ex_to_cq(cq.get()));
  tools::annotate(*cq);
  return cq.release();
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
  return object_or_null("create_cq_ex", [&] { return create_cq(context, *attributes); });
}

}  // namespace

void Cq::purge(uint32_t qp_number) {
  const std::scoped_lock guard(lock);
  const uint32_t end = polled + count_ready(polled);
  // The entries that stay move towards the newest, since the daemon may be adding more behind it.
  uint32_t first_kept = end;
  for (uint32_t index = end; index-- != polled;) {
    if (ring.entry(index).qp_number != qp_number && --first_kept != index) {
      ring.publish(first_kept, ring.entry(index));
    }
  }
  polled = first_kept;
  ring.record().polled.store(polled, std::memory_order_release);
}

bool Cq::flush_if_daemon_gone() {
  if (is_inherited() || !owner.is_daemon_gone()) return false;
  const std::scoped_lock guard(lock);
  if (ring.is_ready(polled)) return true;
  errno_of("poll_cq", [&] {
    uint32_t index = polled;
    for (const abi::Completion& completion : attached_queues.flush(ring.depth())) {
      ring.publish(index++, completion);
    }
  });
  return ring.is_ready(polled);
}

void install_cq_verbs(verbs_context& verbs) { verbs.create_cq_ex = create_cq_ex; }

}  // namespace urnic::provider

using namespace urnic;
using namespace urnic::provider;

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int comp_vector) {
  URNIC_FORWARD(context, ibv_create_cq, context, cqe, cq_context, channel, comp_vector);
  return object_or_null("create_cq", [&] {
    return ibv_cq_ex_to_cq(create_cq(context, {static_cast<uint32_t>(cqe), cq_context, channel,
                                               static_cast<uint32_t>(comp_vector)}));
  });
}

int ibv_resize_cq(ibv_cq* cq, int cqe) {
  URNIC_FORWARD(cq->context, ibv_resize_cq, cq, cqe);
  return errno_of("resize_cq", [&] {
    abi::check_cq_size(cqe);
    Cq& own = Cq::of(cq);
    abi::CompletionRing ring(cqe);
    Arena::Block memory = own.owner.arena().place(ring);
    const std::scoped_lock guard(own.lock);
    own.owner.connection().call(abi::ResizeCq{own.handle, ring.depth(), memory.placement()});
    own.ring = ring;
    own.memory = std::move(memory);
    own.polled = 0;
    own.cqe = static_cast<int>(stated_size(cqe, ring.depth()));
  });
}

int ibv_destroy_cq(ibv_cq* cq) {
  URNIC_FORWARD(cq->context, ibv_destroy_cq, cq);
  Cq* own = &Cq::of(cq);
  return own->owner.destroy(
      "destroy_cq", own->handle,
      [&] {
        if (observer != nullptr) observer->destroyed(*own);
        own->parent_domain.reset();
        if (own->owner.events().remove(own->handle)) delete own;
      },
      own->attached_queues.any());
}
