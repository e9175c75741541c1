// Buffers that the device allocates, and ibv_reg_mr_ex, which registers them and any other memory.

#include <sys/mman.h>

#include <memory>
#include <mutex>
#include <unordered_map>

#include "provider/daemon/guards.h"
#include "provider/verbs/memory/regions.h"

namespace urnic::provider::recent {

/// ibv_buf. Programs see only its address. The fields are in rdma-core 65's order, so that a verb
/// which the shim lacks finds its way to the context.
struct Buffer {
  void* address;
  size_t size;
  ibv_pd* pd;
  int dmabuf_fd = -1;
};

/// ibv_mr_init_attr. An older program's is shorter, so a field is read only if the mask has it.
struct RegionAttributes {
  static constexpr uint64_t kIova = 1 << 0;
  static constexpr uint64_t kAddress = 1 << 1;
  static constexpr uint64_t kFd = 1 << 2;
  static constexpr uint64_t kFdOffset = 1 << 3;
  static constexpr uint64_t kDmaHandle = 1 << 4;
  static constexpr uint64_t kBuffer = 1 << 5;

  [[nodiscard]] bool has(uint64_t fields) const { return (comp_mask & fields) != 0; }

  size_t length;
  int access;
  uint64_t comp_mask;
  uint64_t iova;
  void* address;
  int fd;
  uint64_t fd_offset;
  void* dma_handle;
  Buffer* buffer;
};

URNIC_RECENT_VERB(void*, ibv_alloc_buf, (ibv_pd * pd, size_t size, Buffer** buffer));
URNIC_RECENT_VERB(void, ibv_free_buf, (Buffer * buffer));
URNIC_RECENT_VERB(int, ibv_export_buf_dmabuf_fd, (Buffer * buffer));
URNIC_RECENT_VERB(ibv_mr*, ibv_reg_mr_ex, (ibv_pd * pd, RegionAttributes* attributes));
URNIC_RECENT_VERB(ibv_mr*, ibv_reg_buf_mr,
                  (ibv_pd * pd, Buffer* buffer, void* address, size_t length, int access));

namespace {

/// The device of every buffer. Another device's buffer cannot be asked, as its layout is private.
class BufferOwners {
 public:
  void add(const Buffer* buffer, const ibv_device* device) {
    const std::scoped_lock lock(mutex_);
    devices_[buffer] = device;
  }
  void remove(const Buffer* buffer) {
    const std::scoped_lock lock(mutex_);
    devices_.erase(buffer);
  }
  /// Null for a buffer that did not come through the shim.
  const ibv_device* of(const Buffer* buffer) {
    const std::scoped_lock lock(mutex_);
    const auto found = devices_.find(buffer);
    return found != devices_.end() ? found->second : nullptr;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const Buffer*, const ibv_device*> devices_;
};

BufferOwners& buffer_owners() {
  static NeverDestroyed<BufferOwners> owners;
  return owners.value;
}

void* allocate_buffer(ibv_pd* pd, size_t size, Buffer** buffer) {
  URNIC_FORWARD_RECENT(pd->context, nullptr, ibv_alloc_buf, pd, size, buffer);
  return object_or_null("alloc_buf", [&] {
    if (size == 0) throw abi::Error(EINVAL, "a buffer cannot be empty");
    auto made = std::make_unique<Buffer>(Buffer{.size = size, .pd = pd});
    made->address =
        ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made->address == MAP_FAILED) {
      throw abi::Error(ENOMEM, "the process cannot map " + std::to_string(size) + " more bytes");
    }
    *buffer = made.release();
    return (*buffer)->address;
  });
}

void free_buffer(const ibv_device* device, Buffer* buffer) {
  if (device != nullptr && is_ours(device)) {
    ::munmap(buffer->address, buffer->size);
    delete buffer;
  } else if (const auto stock = URNIC_STOCK(StockLibrary::of(device), ibv_free_buf)) {
    stock(buffer);
  }
}

void check_within_buffer(const ibv_pd* pd, const RegionAttributes& attributes) {
  const Buffer* buffer = attributes.buffer;
  if (buffer_owners().of(buffer) != pd->context->device || buffer->pd != pd) {
    throw abi::Error(EINVAL, "the buffer is not one that ibv_alloc_buf gave this domain");
  }
  const uintptr_t offset = reinterpret_cast<uintptr_t>(attributes.address) -
                           reinterpret_cast<uintptr_t>(buffer->address);
  if (offset > buffer->size || attributes.length > buffer->size - offset) {
    throw abi::Error(EINVAL, "the range is not within the buffer");
  }
}

void check_region(const ibv_pd* pd, const RegionAttributes& attributes) {
  using Field = RegionAttributes;
  check_mask("comp_mask", attributes.comp_mask,
             Field::kIova | Field::kAddress | Field::kFd | Field::kFdOffset | Field::kDmaHandle |
                 Field::kBuffer,
             EOPNOTSUPP);
  if (attributes.has(Field::kFd) && !attributes.has(Field::kAddress | Field::kBuffer)) {
    if (!attributes.has(Field::kFdOffset) || !attributes.has(Field::kIova)) {
      throw abi::Error(EINVAL, "with an fd, comp_mask must give its offset and an iova too");
    }
  } else if (!attributes.has(Field::kAddress) || attributes.has(Field::kFd | Field::kFdOffset)) {
    throw abi::Error(EINVAL, "comp_mask must give either an address, or an fd and its offset");
  }
  if (attributes.has(Field::kDmaHandle)) {
    throw abi::Error(EOPNOTSUPP, "DMA handles are not supported");
  }
  if (attributes.has(Field::kBuffer)) check_within_buffer(pd, attributes);
}

ibv_mr* register_checked(const char* verb, ibv_pd* pd, const RegionAttributes& attributes) {
  if (errno_of(verb, [&] { check_region(pd, attributes); }) != 0) return nullptr;
  if (attributes.has(RegionAttributes::kFd)) {
    return object_or_null(verb, [&] {
      return create_file_region(pd, attributes.fd_offset, attributes.length, attributes.iova,
                                attributes.fd, attributes.access);
    });
  }
  const uint64_t iova = attributes.has(RegionAttributes::kIova)
                            ? attributes.iova
                            : reinterpret_cast<uintptr_t>(attributes.address);
  return ibv_reg_mr_iova2(pd, attributes.address, attributes.length, iova, attributes.access);
}

}  // namespace

void* ibv_alloc_buf(ibv_pd* pd, size_t size, Buffer** buffer) {
  void* address = allocate_buffer(pd, size, buffer);
  const ibv_device* device = pd->context->device;
  if (address == nullptr) return nullptr;
  if (errno_of("alloc_buf", [&] { buffer_owners().add(*buffer, device); }) == 0) return address;
  free_buffer(device, *buffer);
  return nullptr;
}

void ibv_free_buf(Buffer* buffer) {
  const ibv_device* device = buffer_owners().of(buffer);
  buffer_owners().remove(buffer);
  free_buffer(device, buffer);
}

int ibv_export_buf_dmabuf_fd(Buffer* buffer) {
  const ibv_device* device = buffer_owners().of(buffer);
  if (device == nullptr || !is_ours(device)) {
    const auto stock = URNIC_STOCK(StockLibrary::of(device), ibv_export_buf_dmabuf_fd);
    if (stock != nullptr) return stock(buffer);
  }
  // As on mlx5 outside a confidential guest, a buffer is ordinary pages and no dma-buf.
  errno = device != nullptr && is_ours(device) ? ENODATA : EOPNOTSUPP;
  return -1;
}

ibv_mr* ibv_reg_mr_ex(ibv_pd* pd, RegionAttributes* attributes) {
  URNIC_FORWARD_RECENT(pd->context, nullptr, ibv_reg_mr_ex, pd, attributes);
  return register_checked("reg_mr_ex", pd, *attributes);
}

ibv_mr* ibv_reg_buf_mr(ibv_pd* pd, Buffer* buffer, void* address, size_t length, int access) {
  URNIC_FORWARD_RECENT(pd->context, nullptr, ibv_reg_buf_mr, pd, buffer, address, length, access);
  return register_checked("reg_buf_mr", pd,
                          {.length = length,
                           .access = access,
                           .comp_mask = RegionAttributes::kAddress | RegionAttributes::kBuffer,
                           .address = address,
                           .buffer = buffer});
}

}  // namespace urnic::provider::recent
