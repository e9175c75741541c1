// liburing and libaio make their own system calls, so no hook learns of a ring. The evidence is in
// the process's mappings and descriptors. Listing those is slow, so a listing is repeated only when
// figures that are quick to read have changed.

#include "provider/bare/kernel_access.h"

#include <sys/stat.h>

#include <atomic>

#include "provider/bare/memory_map.h"
#include "provider/bare/proc_files.h"

namespace urnic::provider {
namespace {

/// Up to this many descriptors are listed every time.
constexpr uint64_t kFewDescriptors = 32;

std::atomic<bool> has_made_userfaultfd;

/// Figures that a new ring or device changes, unless the program gave up just as many descriptors
/// and just as many mapped bytes since the last call.
struct Footprint {
  bool operator==(const Footprint&) const = default;

  /// The size of the shared and read-only mappings, other than those of the page file.
  uint64_t mapped_bytes;
  /// The number of descriptors, other than the page file's. Zero before Linux 6.2.
  uint64_t descriptors;
  /// The whole machine's count, which is needed because an AIO ring has no descriptor.
  uint64_t aio_events;
};

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

/// `name` is that of a mapping or of a descriptor's file.
bool file_may_use_pages(std::string_view name) {
  if (!name.starts_with("/dev/")) {
    return starts_with_any(name, {"/[aio]", "anon_inode:[io_uring]", "anon_inode:[userfaultfd]",
                                  "anon_inode:kvm", "anon_inode:[vfio", "anon_inode:[iommufd"});
  }
  // What the kernel's RDMA devices pin is counted in VmPin.
  return !starts_with_any(
      name.substr(std::size("/dev/") - 1),
      {"null", "zero", "full", "random", "urandom", "pts/", "ptmx", "tty", "console", "kmsg",
       "shm/", "hugepages", "mqueue/", "fuse", "net/tun", "cpu_dma_latency", "infiniband/"});
}

/// Nothing if the map cannot be read.
std::optional<bool> mappings_may_use_pages() {
  AreaReader areas(AreaReader::kEverything);
  while (const Area* area = areas.next()) {
    // An AF_XDP socket has rings, and pins its buffers.
    if (file_may_use_pages(area->name) || area->name.starts_with("socket:")) return true;
  }
  return areas.has_failed() ? std::nullopt : std::optional(false);
}

std::optional<bool> descriptors_may_use_pages() {
  const ProcFile folder("/proc/thread-self/fd");
  bool is_found = false;
  const bool is_listed = folder.all_entries([&](const char* number) {
    std::array<char, 64> name;
    const long size = bare_call(SYS_readlinkat, folder.fd(), number, name.data(), name.size());
    if (size < 0) return size == -ENOENT;
    is_found = file_may_use_pages({name.data(), static_cast<size_t>(size)});
    return !is_found;
  });
  return is_listed || is_found ? std::optional(is_found) : std::nullopt;
}

std::optional<uint64_t> status_bytes(std::string_view status, std::string_view label) {
  const size_t start = status.find(label);
  if (start == std::string_view::npos) return std::nullopt;
  status.remove_prefix(start + label.size());
  const std::optional<uint64_t> kibibytes = take_proc_number(status);
  return kibibytes && status.starts_with(" kB") ? std::optional(*kibibytes * 1024) : std::nullopt;
}

uint64_t count_descriptors() {
  struct statx status{};
  bare_call(SYS_statx, AT_FDCWD, "/proc/thread-self/fd", 0, STATX_SIZE, &status);
  return status.stx_size;
}

uint64_t count_aio_events() {
  std::array<char, 32> buffer;
  std::string_view text = ProcFile("/proc/sys/fs/aio-nr").read(buffer);
  return take_proc_number(text).value_or(0);
}

}  // namespace

bool kernel_may_use_pages(uint64_t page_file_bytes) {
  if (has_made_userfaultfd) return true;

  // The user's groups come first, and may be thousands.
  static std::array<char, 65536> buffer;
  const std::string_view status = ProcFile("/proc/thread-self/status").read(buffer);
  const std::optional<uint64_t> all = status_bytes(status, "\nVmSize:");
  const std::optional<uint64_t> data = status_bytes(status, "\nVmData:");
  const std::optional<uint64_t> stack = status_bytes(status, "\nVmStk:");
  if (!all || !data || !stack || status_bytes(status, "\nVmPin:") != 0) return true;

  static Footprint last;
  static std::optional<bool> by_mappings;
  static std::optional<bool> by_descriptors;
  uint64_t descriptors = count_descriptors();
  if (descriptors != 0 && page_file_bytes != 0) --descriptors;
  const Footprint now{*all - *data - *stack - page_file_bytes, descriptors, count_aio_events()};
  if (now != last) by_mappings = by_descriptors = std::nullopt;
  last = now;

  if (!by_descriptors || now.descriptors <= kFewDescriptors)
    by_descriptors = descriptors_may_use_pages();
  if (by_descriptors.value_or(true)) return true;
  if (!by_mappings) by_mappings = mappings_may_use_pages();
  return by_mappings.value_or(true);
}

bool has_direct_io_descriptor() {
  bool is_found = false;
  (void)ProcFile("/proc/thread-self/fd").all_entries([&](std::string_view number) {
    const long flags = bare_call(SYS_fcntl, take_proc_number(number).value_or(-1), F_GETFL);
    is_found = flags >= 0 && (flags & O_DIRECT) != 0;
    return !is_found;
  });
  return is_found;
}

void note_userfaultfd() { has_made_userfaultfd = true; }

}  // namespace urnic::provider
