#include "provider/verbs/domains.h"

namespace urnic::provider {
namespace {

struct Td : ibv_td {
  UseCount uses;
  LiveObject live{"thread domain"};
};

ibv_td* alloc_td(ibv_context* context, ibv_td_init_attr* attributes) {
  return object_or_null("alloc_td", [&] {
    check_mask("comp_mask", attributes->comp_mask, 0);
    return new Td{{context}};
  });
}

int dealloc_td(ibv_td* td) {
  auto* own = static_cast<Td*>(td);
  if (own->uses.any())
    return report("dealloc_td",
                  abi::Error(EBUSY, "a parent domain still uses it; deallocate that first"));
  delete own;
  return 0;
}

/// The program's allocators are never called: queues must be in memory that the daemon can map.
ibv_pd* alloc_parent_domain(ibv_context* context, ibv_parent_domain_init_attr* attributes) {
  return object_or_null("alloc_parent_domain", [&] {
    // This flag permits memory that a confidential guest shares with its host. urnic never needs
    // that.
    constexpr uint32_t kAllowUnprotectedMemory = 1 << 2;
    check_mask("comp_mask", attributes->comp_mask,
               IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT |
                   kAllowUnprotectedMemory);
    if (attributes->pd == nullptr ||
        (attributes->td != nullptr && attributes->td->context != context)) {
      throw abi::Error(EINVAL,
                       "a parent domain needs a protection domain, and both it and the "
                       "thread domain must be of this context");
    }
    auto* parent = new Pd{{context, handle_in(Context::of(context), attributes->pd)}, {}};
    parent->protection_domain = Pd::of(attributes->pd).uses.acquire();
    if (attributes->td != nullptr)
      parent->thread_domain = static_cast<Td*>(attributes->td)->uses.acquire();
    return parent;
  });
}

ibv_xrcd* open_xrcd(ibv_context* context, ibv_xrcd_init_attr* attributes) {
  return object_or_null("open_xrcd", [&] {
    constexpr uint32_t kBoth = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    check_mask("comp_mask", attributes->comp_mask, kBoth, EOPNOTSUPP);
    if (attributes->comp_mask != kBoth)
      throw abi::Error(EINVAL, "both fd and oflags must be given");
    const std::span<const int> file(&attributes->fd, attributes->fd == -1 ? 0 : 1);
    return new Xrcd{
        {context},
        Context::of(context).connection().call(abi::OpenXrcd{attributes->oflags}, file).handle};
  });
}

int close_xrcd(ibv_xrcd* xrcd) {
  auto* own = static_cast<Xrcd*>(xrcd);
  return Context::of(own->context).destroy("close_xrcd", own->handle, [&] { delete own; });
}

}  // namespace

void install_domain_verbs(verbs_context& verbs) {
  verbs.alloc_td = alloc_td;
  verbs.dealloc_td = dealloc_td;
  verbs.alloc_parent_domain = alloc_parent_domain;
  verbs.open_xrcd = open_xrcd;
  verbs.close_xrcd = close_xrcd;
}

}  // namespace urnic::provider

using namespace urnic;
using namespace urnic::provider;

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  URNIC_FORWARD(context, ibv_alloc_pd, context);
  return object_or_null("alloc_pd", [&] {
    return new Pd{{context, Context::of(context).connection().call(abi::AllocPd{}).handle}, {}};
  });
}

int ibv_dealloc_pd(ibv_pd* pd) {
  URNIC_FORWARD(pd->context, ibv_dealloc_pd, pd);
  Context& context = Context::of(pd->context);
  Pd* own = &Pd::of(pd);
  if (own->is_inherited()) return 0;
  if (own->uses.any()) {
    return report("dealloc_pd",
                  abi::Error(EBUSY,
                             "it is still used by a region, a window, an address handle, a QP, an "
                             "SRQ, a work queue, a CQ or a parent domain; destroy those first"));
  }
  if (!own->protection_domain)
    return context.destroy("dealloc_pd", pd->handle, [&] { delete own; });
  delete own;
  return 0;
}
