// Regions of a dma-buf, or of any other file that can be mapped.
//
// The daemon maps a dma-buf or a memory file itself. It will not map other files, so the shim maps
// one where the program does not look, and registers that like any other memory.

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "abi/memory_commands.h"
#include "provider/verbs/memory/regions.h"

namespace urnic::provider {
namespace {

/// Linux's checks, in its order. Programs pass -1 and take EBADF to mean that dma-buf is supported.
void check_file_region(uint64_t offset, size_t length, uint64_t iova, int fd, uint32_t access) {
  constexpr uint32_t kRemoteChange = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  if ((offset - iova) % ::getpagesize() != 0) {
    throw abi::Error(EINVAL, "the iova and the offset must have the same offset in a page");
  }
  check_mask("access", access,
             IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | kRemoteChange |
                 IBV_ACCESS_RELAXED_ORDERING);
  if ((access & kRemoteChange) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    throw abi::Error(EINVAL, "remote write and atomic access need IBV_ACCESS_LOCAL_WRITE too");
  }
  if (length > UINT64_MAX - offset) throw abi::Error(EINVAL, "the offset and the length overflow");
  if (fd < 0) throw abi::MinorError(EBADF, "the descriptor is negative");

  struct stat status{};
  struct statfs filesystem{};
  abi::checked(::fstat(fd, &status), "cannot examine the descriptor");
  abi::checked(::fstatfs(fd, &filesystem), "cannot examine the descriptor");
  const bool has_size = S_ISREG(status.st_mode) || filesystem.f_type == DMA_BUF_MAGIC;
  if (has_size && offset + length > static_cast<uint64_t>(status.st_size)) {
    throw abi::Error(EINVAL, "the range ends at byte " + std::to_string(offset + length) +
                                 ", but the buffer has " + std::to_string(status.st_size));
  }
  if (length == 0 && offset % ::getpagesize() == 0) {
    throw abi::Error(EINVAL, "a region of 0 bytes cannot start on a page boundary");
  }
}

/// Returns the address of the byte at `offset`. The pages stay mapped while the result is held.
std::shared_ptr<void> map_hidden(int fd, uint64_t offset, size_t length, bool is_writable) {
  struct statfs filesystem{};
  ::fstatfs(fd, &filesystem);
  const uint64_t page = filesystem.f_type == HUGETLBFS_MAGIC ? filesystem.f_bsize : ::getpagesize();
  // DRM's drivers ignore the offset of a mapping of a dma-buf.
  const uint64_t lead = filesystem.f_type == DMA_BUF_MAGIC ? offset : offset % page;
  const size_t size = (lead + length + page - 1) / page * page;
  void* start = ::mmap(nullptr, size, PROT_READ | (is_writable ? PROT_WRITE : 0), MAP_SHARED, fd,
                       static_cast<off_t>(offset - lead));
  if (start == MAP_FAILED) {
    // Linux gives EINVAL for a descriptor that is no dma-buf.
    const int code = errno;
    throw abi::Error(
        code == ENOMEM || code == EACCES ? code : EINVAL,
        abi::system_error(std::string("urnic reaches only memory that the processor can map, and "
                                      "the descriptor cannot be mapped for ") +
                              (is_writable ? "writing" : "reading"),
                          code)
            .what());
  }
  return {static_cast<uint8_t*>(start) + lead, [start, size](void*) { ::munmap(start, size); }};
}

Mr* register_hidden_mapping(ibv_pd* pd, abi::RegisterRegion command, int fd) {
  const std::shared_ptr<void> mapping = map_hidden(fd, command.address, command.length,
                                                   (command.access & IBV_ACCESS_LOCAL_WRITE) != 0);
  command.address = reinterpret_cast<uintptr_t>(mapping.get());
  Mr* mr = nullptr;
  try {
    mr = create_region(pd, command);
  } catch (const abi::Error& error) {
    if (error.code() != EFAULT) throw;
    throw abi::Error(EFAULT,
                     "the descriptor can be mapped, but the kernel cannot pin the pages: they are "
                     "a device's own, or past its end. Register a dma-buf of them");
  }
  mr->source = Mr::Source::kFile;
  Context::HiddenMappings& hidden = Context::of(pd->context).hidden_mappings;
  const std::scoped_lock lock(hidden.mutex);
  hidden.by_region.emplace(mr->handle, mapping);
  return mr;
}

}  // namespace

ibv_mr* create_file_region(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                           uint32_t access) {
  check_file_region(offset, length, iova, fd, access);
  const abi::RegisterRegion command{
      .pd = pd->handle, .access = access, .address = offset, .length = length, .iova = iova};
  const auto reply =
      Context::of(pd->context).connection().call(abi::RegisterFile{command}, std::array{fd});
  Mr* mr = reply.is_mapped != 0 ? adopt_region(pd, Mr::Source::kFile, command, reply.created)
                                : register_hidden_mapping(pd, command, fd);
  mr->addr = reinterpret_cast<void*>(offset);
  return mr;
}

}  // namespace urnic::provider

using namespace urnic::provider;

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                          int access) {
  URNIC_FORWARD(pd->context, ibv_reg_dmabuf_mr, pd, offset, length, iova, fd, access);
  return object_or_null("reg_dmabuf_mr",
                        [&] { return create_file_region(pd, offset, length, iova, fd, access); });
}
