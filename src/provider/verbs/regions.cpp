// Memory regions, windows and device memory.

#include <unistd.h>

#include <cstring>

#include "provider/memory/populate.h"
#include "provider/verbs/domains.h"

namespace urnic::provider {
namespace {

constexpr uint32_t kWritable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                               IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND;

struct Mr : ibv_mr {
  abi::RegisterRegion registration;
  Users::Claim domain = Users::none();
};

struct Mw : ibv_mw {
  Users::Claim domain;
};

/// "Device" memory is ordinary memory that the program reaches only through verbs.
struct Dm : ibv_dm {
  std::vector<uint64_t> words;
  size_t length;

  /// Null if the range is not within it.
  uint8_t* at(uint64_t offset, size_t size) {
    if (offset > length || size > length - offset) return nullptr;
    return reinterpret_cast<uint8_t*>(words.data()) + offset;
  }
};

uint64_t page_offset(uint64_t address) { return address % ::getpagesize(); }

/// Registers `mr` anew or, if it has a handle, changes it. On failure it stays as it was.
void apply(Mr& mr, ibv_pd* pd, abi::RegisterRegion command) {
  Context& context = Context::of(mr.context);
  const bool on_demand = (command.access & IBV_ACCESS_ON_DEMAND) != 0;
  // Linux counts the pages that a region touches, and an empty one inside a page touches that page.
  if (command.length == 0 && command.device_memory == 0 && page_offset(command.address) == 0) {
    throw abi::Error(EINVAL, "a region of 0 bytes cannot start on a page boundary");
  }
  if (!on_demand && command.is_null == 0 && command.device_memory == 0) {
    populate(command.address, command.length, (command.access & kWritable) != 0);
  }
  if ((command.access & IBV_ACCESS_ZERO_BASED) != 0) command.iova = 0;
  command.pd = handle_in(context, pd);
  command.replaces = mr.handle;
  const abi::Created created = context.pages().register_region(context.connection(), command);

  const std::scoped_lock lock(context.on_demand.mutex);
  mr.registration = command;
  mr.pd = pd;
  mr.domain = Pd::of(pd).users.claim();
  mr.addr = command.device_memory != 0 ? nullptr : reinterpret_cast<void*>(command.address);
  mr.length = command.length;
  mr.handle = created.handle;
  mr.lkey = mr.rkey = created.number;
  context.on_demand.regions.erase(mr.lkey);
  if (on_demand) context.on_demand.regions.emplace(mr.lkey, &mr);
}

ibv_mr* create_region(ibv_pd* pd, const abi::RegisterRegion& command) {
  auto mr = std::make_unique<Mr>();
  mr->context = pd->context;
  apply(*mr, pd, command);
  return mr.release();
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
  const abi::RegisterRegion& region = static_cast<const Mr*>(found->second)->registration;
  const bool writable = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
  if (region.pd != pd.handle || (writable && (region.access & kWritable) == 0)) {
    throw abi::Error(EPERM, "the region is of another domain, or is not writable");
  }
  const uint64_t offset = range.addr - region.iova;
  if (offset > region.length || range.length > region.length - offset) {
    throw abi::Error(EFAULT, "the range is not within the region");
  }
  if (advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) {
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
                  Pd::of(pd).users.claim()};
  });
}

int dealloc_mw(ibv_mw* mw) {
  return Context::of(mw->context).destroy("dealloc_mw", mw->handle, [&] {
    delete static_cast<Mw*>(mw);
  });
}

/// As on mlx5, device memory is copied in whole 32-bit words.
bool is_aligned(uint64_t offset, size_t length) {
  return (offset | length) % sizeof(uint32_t) == 0;
}

int refuse_dm_copy(const char* verb, int error, uint64_t offset, size_t length) {
  return report(verb, abi::Error(error, std::to_string(length) + " bytes at offset " +
                                            std::to_string(offset) +
                                            (error == EFAULT ? " are not within the device memory"
                                                             : " are not whole 32-bit words")));
}

int copy_to_dm(ibv_dm* dm, uint64_t offset, const void* source, size_t length) {
  uint8_t* destination = static_cast<Dm*>(dm)->at(offset, length);
  if (destination == nullptr) return refuse_dm_copy("memcpy_to_dm", EFAULT, offset, length);
  if (!is_aligned(offset, length)) return refuse_dm_copy("memcpy_to_dm", EINVAL, offset, length);
  std::memcpy(destination, source, length);
  return 0;
}

int copy_from_dm(void* destination, ibv_dm* dm, uint64_t offset, size_t length) {
  const uint8_t* source = static_cast<Dm*>(dm)->at(offset, length);
  if (source == nullptr) return refuse_dm_copy("memcpy_from_dm", EFAULT, offset, length);
  if (!is_aligned(offset, length)) return refuse_dm_copy("memcpy_from_dm", EINVAL, offset, length);
  std::memcpy(destination, source, length);
  return 0;
}

ibv_dm* alloc_dm(ibv_context* context, ibv_alloc_dm_attr* attributes) {
  return object_or_null("alloc_dm", [&] {
    check_mask("comp_mask", attributes->comp_mask, 0);
    const size_t length = attributes->length;
    const abi::Handle handle =
        Context::of(context).connection().call(abi::AllocDeviceMemory{length}).handle;
    return new Dm{{context, copy_to_dm, copy_from_dm, IBV_DM_MASK_HANDLE, handle},
                  std::vector<uint64_t>(length / sizeof(uint64_t) + 1),
                  length};
  });
}

int free_dm(ibv_dm* dm) {
  return Context::of(dm->context).destroy("free_dm", dm->handle, [&] {
    delete static_cast<Dm*>(dm);
  });
}

ibv_mr* reg_dm_mr(ibv_pd* pd, ibv_dm* dm, uint64_t offset, size_t length, unsigned access) {
  return object_or_null("reg_dm_mr", [&] {
    const abi::Handle handle = handle_in(Context::of(pd->context), dm);
    const uint8_t* start = static_cast<Dm*>(dm)->at(offset, length);
    if (start == nullptr) throw abi::Error(EINVAL, "the range is not within the device memory");
    if ((access & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND)) != IBV_ACCESS_ZERO_BASED) {
      throw abi::Error(EINVAL, "a region of device memory must be zero-based, and not on-demand");
    }
    return create_region(pd, {.device_memory = handle,
                              .access = access,
                              .address = reinterpret_cast<uintptr_t>(start),
                              .length = length});
  });
}

}  // namespace

void install_region_verbs(verbs_context& verbs) {
  verbs.alloc_null_mr = alloc_null_mr;
  verbs.advise_mr = advise_mr;
  verbs.alloc_dm = alloc_dm;
  verbs.free_dm = free_dm;
  verbs.reg_dm_mr = reg_dm_mr;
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
    if (command.is_null != 0 || command.device_memory != 0) {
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
    apply(own, pd, command);
  };
  return errno_of("rereg_mr", change) == 0 ? 0 : IBV_REREG_MR_ERR_CMD;
}

int ibv_dereg_mr(ibv_mr* mr) {
  URNIC_FORWARD(mr->context, ibv_dereg_mr, mr);
  Context& context = Context::of(mr->context);
  return context.destroy("dereg_mr", mr->handle, [&] {
    context.pages().release(mr->handle);
    const std::scoped_lock lock(context.on_demand.mutex);
    context.on_demand.regions.erase(mr->lkey);
    delete static_cast<Mr*>(mr);
  });
}
