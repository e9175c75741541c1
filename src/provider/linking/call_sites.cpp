#include "provider/linking/call_sites.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "provider/bare/bare_call.h"
#include "provider/linking/dynamic_linker.h"
#include "provider/linking/machine_code.h"
#include "provider/tools/marks.h"

namespace urnic::provider {
namespace {

constexpr size_t kMaxRedirections = 32;
/// glibc 2.41 has 85 calls to the functions that the shim redirects.
constexpr size_t kMaxCallSites = 512;

/// Lets code be changed. The code stays executable throughout.
class CodeWriter {
 public:
  explicit CodeWriter(Range code)
      : code_(code),
        protection_(protection_of_code(code.start)),
        is_writable_(protect(protection_ | PROT_WRITE)) {
    // Under MemoryDenyWriteExecute, the kernel still writes to code as it would for a debugger,
    // and then flushes the instruction cache itself.
    if (!is_writable_)
      memory_ = bare_call(SYS_openat, AT_FDCWD, "/proc/thread-self/mem", O_WRONLY | O_CLOEXEC);
  }
  CodeWriter(const CodeWriter&) = delete;
  CodeWriter& operator=(const CodeWriter&) = delete;
  ~CodeWriter() {
    tools::note_changed_code(code_);
    if (is_writable_) protect(protection_);
    if (memory_ >= 0) bare_call(SYS_close, memory_);
  }

  template <typename Value>
  [[nodiscard]] bool write(uintptr_t address, const Value& value, long size = sizeof(Value)) const {
    if (!is_writable_) return bare_call(SYS_pwrite64, memory_, &value, size, address) == size;
    auto* bytes = reinterpret_cast<char*>(address);
    std::memcpy(bytes, &value, size);
    __builtin___clear_cache(bytes, bytes + size);
    return true;
  }

 private:
  bool protect(int protection) const {
    const uintptr_t start = code_.start - code_.start % ::getpagesize();
    return bare_call(SYS_mprotect, start, code_.end - start, protection) == 0;
  }

  Range code_;
  int protection_;
  bool is_writable_;
  long memory_ = -1;
};

/// Maps an executable page that all of these calls can reach. Zero if there is no room.
uintptr_t map_page_near(std::span<const CallSite> sites) {
  constexpr uintptr_t kStep = 1 << 20;
  const auto try_at = [&](uintptr_t hint) -> uintptr_t {
    const long page = bare_call(SYS_mmap, hint, ::getpagesize(), PROT_READ | PROT_EXEC,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page < 0) return 0;
    if (sites.front().field_for(page + ::getpagesize()) && sites.back().field_for(page))
      return page;
    bare_call(SYS_munmap, page, ::getpagesize());
    return 0;
  };
  if (const uintptr_t page = try_at(0)) return page;
  const uintptr_t origin = sites.front().field / kStep * kStep;
  for (uintptr_t distance = kStep; sites.front().field_for(origin + distance); distance += kStep) {
    if (const uintptr_t page = try_at(origin - distance)) return page;
    if (const uintptr_t page = try_at(origin + distance)) return page;
  }
  return 0;
}

/// If any of `destinations` is out of the calls' reach, replaces each with a far jump to it.
bool bring_in_reach(std::span<const CallSite> sites, std::span<uintptr_t> destinations) {
  const auto is_in_reach = [&](uintptr_t address) {
    return sites.front().field_for(address) && sites.back().field_for(address);
  };
  if (std::ranges::all_of(destinations, is_in_reach)) return true;
  uintptr_t next = map_page_near(sites);
  if (next == 0) return false;
  const CodeWriter writer({next, next + destinations.size() * sizeof(FarJump)});
  for (uintptr_t& destination : destinations) {
    if (!writer.write(next, far_jump_to(destination))) return false;
    destination = next;
    next += sizeof(FarJump);
  }
  return true;
}

/// Sends the calls in `code` to each of `targets` to the destination with the same index.
bool redirect_calls(Range code, std::span<const uintptr_t> targets,
                    std::span<uintptr_t> destinations) {
  std::array<CallSite, kMaxCallSites> room;
  const size_t count = find_calls(code, targets, room);
  if (count == 0 || count > room.size()) return false;
  const std::span sites(room.data(), count);
  if (!bring_in_reach(sites, destinations)) return false;

  const CodeWriter writer(code);
  return std::ranges::all_of(sites, [&](const CallSite& site) {
    const size_t index = std::ranges::find(targets, site.target) - targets.begin();
    const std::optional<uint32_t> field = site.field_for(destinations[index]);
    return field && writer.write(site.field, *field);
  });
}

}  // namespace

bool redirect_libc_calls(std::span<const Redirection> redirections) {
  if (redirections.size() > kMaxRedirections) return false;
  std::array<uintptr_t, kMaxRedirections> targets{};
  std::array<uintptr_t, kMaxRedirections> replacements{};
  size_t count = 0;
  for (const Redirection& redirection : redirections) {
    void* original = libc_symbol(redirection.name);
    if (original == nullptr) continue;
    *redirection.original = original;
    targets[count] = reinterpret_cast<uintptr_t>(original);
    replacements[count++] = reinterpret_cast<uintptr_t>(redirection.replacement);
  }
  return redirect_calls(libc_code(), {targets.data(), count}, {replacements.data(), count}) &&
         count == redirections.size();
}

bool redirect_linker_unmapping(void* replacement) {
  const Range code = linker_code();
  const auto entries = find_munmap_stub(code);
  const auto address = reinterpret_cast<uintptr_t>(replacement);
  std::array destinations{address, address};
  return entries && redirect_calls(code, *entries, destinations);
}

bool redirect_libc_entry(const char* name, void* replacement) {
  const auto function = reinterpret_cast<uintptr_t>(libc_symbol(name));
  if (function == 0) return false;
  if (is_diverted(function)) return true;
  const EntryJump entry(function);
  auto destination = reinterpret_cast<uintptr_t>(replacement);
  if (!bring_in_reach({&entry.jump, 1}, {&destination, 1})) return false;
  const std::optional<uint32_t> field = entry.jump.field_for(destination);
  return field && CodeWriter({entry.address, entry.address + entry.size})
                      .write(entry.address, EntryJump::code_with(*field), entry.size);
}

}  // namespace urnic::provider
