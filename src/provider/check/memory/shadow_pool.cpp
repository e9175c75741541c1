#include "provider/check/memory/shadow_pool.h"

#include <fcntl.h>

#include "abi/check_commands.h"
#include "abi/process_commands.h"
#include "provider/bare/bare_memory.h"
#include "provider/daemon/arena.h"
#include "provider/daemon/guards.h"

namespace urnic::provider::check {
namespace {

constexpr uint32_t kUnitBytes = sizeof(abi::ShadowHeader);
/// The pages of a shadow of this size or more go back to the system with it.
constexpr uint64_t kLargeShadowBytes = 16 << 20;

/// Four sizes to each doubling, so that a shadow that is given back is likely to fit another.
uint32_t units_for(uint32_t length) {
  const auto units = static_cast<uint32_t>(1 + (uint64_t{length} + kUnitBytes - 1) / kUnitBytes);
  const uint32_t step = std::max(std::bit_floor(units) / 4, 1U);
  return (units + step - 1) / step * step;
}

}  // namespace

ShadowPool::~ShadowPool() {
  for (uint32_t index = 0; index < segments_.size(); ++index) {
    if (segments_[index].start != nullptr)
      bare_call(SYS_munmap, segments_[index].start, abi::shadow_segment_bytes(index));
  }
}

Shadow ShadowPool::take(uint32_t length) {
  const uint32_t units = units_for(length);
  std::pmr::vector<abi::ShadowPosition>& free = free_[units];
  const abi::ShadowPosition position = free.empty() ? extend(units) : free.back();
  if (!free.empty()) free.pop_back();
  if (position == 0) return {};
  const uint32_t segment = abi::segment_of_shadow(position);
  void* const place = segments_[segment].start + (position - abi::first_position_of(segment));
  return {new (place) abi::ShadowHeader{}, position, units};
}

void ShadowPool::give_back(const Shadow& shadow) {
  free_[shadow.units].push_back(shadow.position);
  const uint64_t length = uint64_t{shadow.units} * kUnitBytes;
  if (length < kLargeShadowBytes) return;
  const auto start = reinterpret_cast<uintptr_t>(shadow.header);
  advise_pages({pages_touched(0, start).end, pages_touched(start + length, 0).start}, MADV_REMOVE);
}

abi::ShadowPosition ShadowPool::extend(uint32_t units) {
  for (uint32_t index = 0; index < segments_.size(); ++index) {
    Segment& segment = segments_[index];
    const abi::ShadowPosition first = abi::first_position_of(index);
    if (first - segment.used_units < units) continue;
    if (segment.start == nullptr && (has_failed_ || !add_segment(index))) continue;
    return first + std::exchange(segment.used_units, segment.used_units + units);
  }
  return 0;
}

/// It makes its own system calls, since it may neither allocate nor throw.
bool ShadowPool::add_segment(uint32_t index) {
  const KeptErrno kept;
  const uint64_t length = abi::shadow_segment_bytes(index);
  const auto file = static_cast<int>(
      bare_call(SYS_memfd_create, "urnic-shadows", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const auto call = [&](const auto& command) {
    abi::Done done;
    return connection_.try_call(command, done, {&file, 1}).error == 0;
  };
  const bool is_sized =
      file >= 0 &&
      (is_within_file_limit(length) ? bare_call(SYS_ftruncate, file, length) == 0
                                    : call(abi::GrowFile{length})) &&
      bare_call(SYS_fcntl, file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
  const long start =
      is_sized ? bare_call(SYS_mmap, 0, length, kReadWrite, MAP_SHARED, file, 0) : -1;
  has_failed_ = start < 0 || !call(abi::AddShadowSegment{index});
  if (file >= 0) bare_call(SYS_close, file);
  if (!has_failed_) {
    segments_[index].start = reinterpret_cast<abi::ShadowHeader*>(start);
    bare_call(SYS_madvise, start, length, MADV_DONTDUMP);
    return true;
  }
  if (start >= 0) bare_call(SYS_munmap, start, length);
  constexpr std::string_view kMessage =
      "urnic: --check cannot get memory for copies of buffers, so it will not see every change to "
      "one; see the limits on descriptors and on address space\n";
  if (!connection_.has_ended())
    bare_call(SYS_write, STDERR_FILENO, kMessage.data(), kMessage.size());
  return false;
}

}  // namespace urnic::provider::check
