// Memory regions and windows.

#include "provider/verbs/memory/regions.h"

#include <unistd.h>

#include "provider/bare/populate.h"
#include "provider/libc/memory_hooks.h"

namespace urnic::provider {
namespace {

constexpr uint32_t kWritable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                               IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND;

struct Mw : ibv_mw {
  UseCount::Reference domain;
  LiveObject live{"memory window"};
};

uint64_t page_offset(uint64_t address) { return address % ::getpagesize(); }

void describe_region(Mr& mr, ibv_pd* pd, const abi::RegisterRegion& registration,
                     const abi::Created& created) {
  Context::OnDemand& on_demand = Context::of(mr.context).on_demand;
  const std::scoped_lock lock(on_demand.mutex);
  mr.registration = registration;
  mr.pd = pd;
  mr.domain = Pd::of(pd).uses.acquire();
  if (mr.source == Mr::Source::kProgram) mr.addr = reinterpret_cast<void*>(registration.address);
  mr.length = registration.length;
  mr.handle = created.handle;
  mr.lkey = mr.rkey = created.number;
  tools::note_region(mr);
  if (mr.source == Mr::Source::kProgram) on_demand.regions.erase(mr.lkey);
  if ((registration.access & IBV_ACCESS_ON_DEMAND) != 0) on_demand.regions.emplace(mr.lkey, &mr);
  if (observer != nullptr) observer->registered(mr);
}

/// Registers `mr` anew or, if it has a handle, changes it. On failure it stays as it was.
void apply(Mr& mr, ibv_pd* pd, abi::RegisterRegion command) {
  Context& context = Context::of(mr.context);
  const bool on_demand = (command.access & IBV_ACCESS_ON_DEMAND) != 0;
  // Linux counts the pages that a region touches, and an empty one inside a page touches that page.
  if (command.length == 0 && page_offset(command.address) == 0) {
    throw abi::Error(EINVAL, "a region of 0 bytes cannot start on a page boundary");
  }
  if (!on_demand && command.is_null == 0 && command.keeps_extents == 0) {
    if (!watch_libc_memory_calls()) {
      throw abi::Error(EPERM,
                       "the shim was not allowed to change the C library's code, so it would not "
                       "see free() unmap this memory; mount /proc, or allow writable code pages");
    }
    check_pages(command.address, command.length, (command.access & kWritable) != 0);
  }
  if ((command.access & IBV_ACCESS_ZERO_BASED) != 0) command.iova = 0;
  command.pd = handle_in(context, pd);
  command.replaces = mr.handle;
  describe_region(mr, pd, command, context.regions().add(command));
}

ibv_mr* register_memory(ibv_pd* pd, void* address, size_t length, uint64_t iova, uint32_t access) {
  return object_or_null("reg_mr", [&] {
    if (page_offset(iova) != page_offset(reinterpret_cast<uintptr_t>(address))) {
      throw abi::Error(EINVAL, "the iova and the address must have the same offset in a page");
    }
    return create_region(pd, {.access = access,
                              .address = reinterpret_cast<uintptr_t>(address),
                              .length = length,
                              .iova = iova});
  });
}

ibv_mr* alloc_null_mr(ibv_pd* pd) {
  return object_or_null("alloc_null_mr", [&] {
    return create_region(pd, {.access = IBV_ACCESS_LOCAL_WRITE, .is_null = 1, .length = SIZE_MAX});
  });
}

void prefetch(const ibv_pd& pd, const ibv_sge& range, ibv_advise_mr_advice advice) {
  Context::OnDemand& on_demand = Context::of(pd.context).on_demand;
  const std::scoped_lock lock(on_demand.mutex);
  const auto found = on_demand.regions.find(range.lkey);
  if (found == on_demand.regions.end())
    throw abi::Error(EINVAL, "the key is not an on-demand region's");
  const Mr& mr = *static_cast<const Mr*>(found->second);
  const abi::RegisterRegion& region = mr.registration;
  const bool writable = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
  if (region.pd != pd.handle || (writable && (region.access & kWritable) == 0)) {
    throw abi::Error(EPERM, "the region is of another domain, or is not writable");
  }
  const uint64_t offset = range.addr - region.iova;
  if (offset > region.length || range.length > region.length - offset) {
    throw abi::Error(EFAULT, "the range is not within the region");
  }
  // An imported region is in another address space, where the daemon faults pages in as it goes.
  if (advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT && mr.source != Mr::Source::kImport) {
    populate(region.address + offset, range.length, writable);
  }
}

int advise_mr(ibv_pd* pd, ibv_advise_mr_advice advice, uint32_t flags, ibv_sge* list,
              uint32_t count) {
  return errno_of("advise_mr", [&] {
    check_mask("flags", flags, IBV_ADVISE_MR_FLAG_FLUSH);
    if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
      throw abi::Error(EOPNOTSUPP, "unknown advice");
    for (const ibv_sge& range : std::span(list, count)) prefetch(*pd, range, advice);
  });
}

ibv_mw* alloc_mw(ibv_pd* pd, ibv_mw_type type) {
  return object_or_null("alloc_mw", [&] {
    const abi::Created created =
        Context::of(pd->context).connection().call(abi::AllocWindow{pd->handle, type});
    return new Mw{{pd->context, pd, created.number, created.handle, type},
                  Pd::of(pd).uses.acquire()};
  });
}

int dealloc_mw(ibv_mw* mw) {
  return Context::of(mw->context).destroy("dealloc_mw", mw->handle, [&] {
    delete static_cast<Mw*>(mw);
  });
}

}  // namespace

Mr* create_region(ibv_pd* pd, const abi::RegisterRegion& command) {
  auto mr = std::make_unique<Mr>();
  mr->context = pd->context;
  apply(*mr, pd, command);
  return mr.release();
}

Mr* adopt_region(ibv_pd* pd, Mr::Source source, const abi::RegisterRegion& registration,
                 const abi::Created& created) {
  auto mr = std::make_unique<Mr>();
  mr->context = pd->context;
  mr->source = source;
  describe_region(*mr, pd, registration, created);
  return mr.release();
}

void release_pages(const Mr& mr) {
  Context& context = Context::of(mr.context);
  context.regions().release(mr.handle);
  const std::scoped_lock lock(context.hidden_mappings.mutex);
  context.hidden_mappings.by_region.erase(mr.handle);
}

void delete_region(Mr* mr) {
  const std::unique_ptr<Mr> owned(mr);
  tools::forget_region(*mr);
  Context::OnDemand& on_demand = Context::of(mr->context).on_demand;
  const std::scoped_lock lock(on_demand.mutex);
  const auto found = on_demand.regions.find(mr->lkey);
  if (found != on_demand.regions.end() && found->second == mr) on_demand.regions.erase(found);
}

void install_region_verbs(verbs_context& verbs) {
  verbs.alloc_null_mr = alloc_null_mr;
  verbs.advise_mr = advise_mr;
  verbs.context.ops.alloc_mw = alloc_mw;
  verbs.context.ops.dealloc_mw = dealloc_mw;
}

}  // namespace urnic::provider

using namespace urnic;
using namespace urnic::provider;

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  URNIC_FORWARD(pd->context, ibv_reg_mr, pd, addr, length, access);
  return register_memory(pd, addr, length, reinterpret_cast<uintptr_t>(addr), access);
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, size_t length, uint64_t iova, int access) {
  URNIC_FORWARD(pd->context, ibv_reg_mr_iova, pd, addr, length, iova, access);
  return register_memory(pd, addr, length, iova, access);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  URNIC_FORWARD(pd->context, ibv_reg_mr_iova2, pd, addr, length, iova, access);
  return register_memory(pd, addr, length, iova, access);
}

int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* addr, size_t length, int access) {
  URNIC_FORWARD(mr->context, ibv_rereg_mr, mr, flags, pd, addr, length, access);
  Mr& own = *static_cast<Mr*>(mr);
  abi::RegisterRegion command = own.registration;
  const bool moves = (flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
  const auto check_input = [&] {
    check_mask("flags", flags, IBV_REREG_MR_FLAGS_SUPPORTED);
    if (command.is_null != 0 || own.source != Mr::Source::kProgram) {
      throw abi::Error(EINVAL, "only a region of the program's memory can be reregistered");
    }
    if ((moves && (addr == nullptr || length == 0)) ||
        (access != 0 && (flags & IBV_REREG_MR_CHANGE_ACCESS) == 0)) {
      throw abi::Error(EINVAL, "the arguments do not agree with the flags");
    }
  };
  if (errno_of("rereg_mr", check_input) != 0) return IBV_REREG_MR_ERR_INPUT;

  if (moves) {
    command.address = command.iova = reinterpret_cast<uintptr_t>(addr);
    command.length = length;
  }
  if ((flags & IBV_REREG_MR_CHANGE_ACCESS) != 0) command.access = access;
  if ((flags & IBV_REREG_MR_CHANGE_PD) == 0) pd = mr->pd;
  const auto change = [&] {
    if (flags == 0) throw abi::Error(EINVAL, "flags names nothing to change");
    // Pages that become writable, or pinned, must be looked at again.
    const uint32_t before = own.registration.access;
    const bool pins_again = (command.access & ~before & IBV_ACCESS_LOCAL_WRITE) != 0 ||
                            ((command.access ^ before) & IBV_ACCESS_ON_DEMAND) != 0;
    if (!moves && pins_again && !Context::of(mr->context).regions().is_in_place(mr->handle)) {
      throw abi::Error(EFAULT,
                       "that change of access needs the region's pages, and the program has "
                       "unmapped or moved some; give an address too");
    }
    command.keeps_extents = !moves && !pins_again ? 1 : 0;
    if (observer != nullptr) observer->will_change(own);
    apply(own, pd, command);
  };
  return errno_of("rereg_mr", change) == 0 ? 0 : IBV_REREG_MR_ERR_CMD;
}

int ibv_dereg_mr(ibv_mr* mr) {
  URNIC_FORWARD(mr->context, ibv_dereg_mr, mr);
  Context& context = Context::of(mr->context);
  if (observer != nullptr) observer->will_change(*static_cast<Mr*>(mr));
  return context.destroy("dereg_mr", mr->handle, [&] {
    if (observer != nullptr) observer->deregistered(*static_cast<Mr*>(mr));
    release_pages(*static_cast<Mr*>(mr));
    delete_region(static_cast<Mr*>(mr));
  });
}
