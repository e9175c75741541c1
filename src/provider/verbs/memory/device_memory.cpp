// Device memory. The daemon keeps it in a memfd, which the shim maps for the two copying verbs.

#include <cstring>
#include <optional>

#include "abi/import_commands.h"
#include "provider/verbs/memory/regions.h"

namespace urnic::provider {
namespace {

struct Dm : ibv_dm {
  /// Null if the range is not within the device memory.
  uint8_t* at(uint64_t offset, size_t size) const {
    const std::span<uint8_t> bytes = mapping.bytes();
    if (offset > bytes.size() || size > bytes.size() - offset) return nullptr;
    return bytes.data() + offset;
  }

  abi::Mapping mapping;
  LiveObject live{"device memory"};
};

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

ibv_dm* map_dm(ibv_context* context, abi::Handle handle) {
  std::vector<abi::Fd> received;
  const uint64_t length =
      Context::of(context).connection().call(abi::ImportDeviceMemory{handle}, {}, &received).length;
  return new Dm{{context, copy_to_dm, copy_from_dm, IBV_DM_MASK_HANDLE, handle},
                {take_fd(received, 0), length}};
}

ibv_dm* alloc_dm(ibv_context* context, ibv_alloc_dm_attr* attributes) {
  return object_or_null("alloc_dm", [&] {
    check_mask("comp_mask", attributes->comp_mask, 0);
    Connection& connection = Context::of(context).connection();
    const abi::Handle handle = connection.call(abi::AllocDeviceMemory{attributes->length}).handle;
    try {
      return map_dm(context, handle);
    } catch (const std::exception&) {
      connection.call(abi::Destroy{handle});
      throw;
    }
  });
}

int free_dm(ibv_dm* dm) {
  return Context::of(dm->context).destroy("free_dm", dm->handle, [&] {
    delete static_cast<Dm*>(dm);
  });
}

ibv_mr* reg_dm_mr(ibv_pd* pd, ibv_dm* dm, uint64_t offset, size_t length, unsigned access) {
  return object_or_null("reg_dm_mr", [&] {
    Context& context = Context::of(pd->context);
    if ((access & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND)) != IBV_ACCESS_ZERO_BASED) {
      throw abi::Error(EINVAL, "a region of device memory must be zero-based, and not on-demand");
    }
    const abi::RegisterRegion command{.pd = pd->handle,
                                      .device_memory = handle_in(context, dm),
                                      .access = access,
                                      .address = offset,
                                      .length = length};
    return adopt_region(pd, Mr::Source::kDeviceMemory, command, context.connection().call(command));
  });
}

}  // namespace

void install_device_memory_verbs(verbs_context& verbs) {
  verbs.alloc_dm = alloc_dm;
  verbs.free_dm = free_dm;
  verbs.reg_dm_mr = reg_dm_mr;
}

}  // namespace urnic::provider

using namespace urnic::provider;

ibv_dm* ibv_import_dm(ibv_context* context, uint32_t dm_handle) {
  URNIC_FORWARD(context, ibv_import_dm, context, dm_handle);
  return object_or_null("import_dm", [&] { return map_dm(context, dm_handle); });
}

void ibv_unimport_dm(ibv_dm* dm) {
  URNIC_FORWARD(dm->context, ibv_unimport_dm, dm);
  delete static_cast<Dm*>(dm);
}
