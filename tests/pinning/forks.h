// A forked child has a copy of the model too, and compares its memory with that.
#pragma once

#include <sys/wait.h>

#include "pinning/model.h"

namespace urnic::pinning {

/// Checks one page's part of an area, and then overwrites it if that should not reach the parent.
inline void check_inherited(const Slot& slot, uint8_t* address, size_t first, size_t count) {
  if (!slot.is_inherited) {
    uint8_t is_resident = 0;
    require(::mincore(address, 1, &is_resident) != 0, "the child has {}, despite MADV_DONTFORK",
            fmt::ptr(address));
    return;
  }
  if (slot.is_shared()) return;
  if (slot.is_wiped_on_fork) slot.page->bytes = {};
  if (slot.is_wiped_on_fork || !slot.page->is_in_flight) {
    AddressSpace::check_part(slot, address, first, count);
  }
  if (slot.allows(kReadWrite)) std::memset(address, 'c', count);
}

/// The child looks only after the parent has run `in_parent`, whose changes it must not see. Then
/// it changes a byte of shared memory, which the parent and its keys must see.
inline void fork_and_check(AddressSpace& space, const std::function<void()>& in_parent,
                           const std::function<void()>& in_child) {
  const auto shared = space.pick([](const Slot& slot, const Slot&) {
    return slot.is_shared() && slot.is_inherited && slot.allows(kReadWrite) &&
           !slot.page->is_in_flight;
  });
  std::array<int, 2> gate{};
  require_call(::pipe(gate.data()) == 0, "pipe");
  note("fork");
  const pid_t child = ::fork();
  require_call(child >= 0, "fork");
  if (child == 0) {
    char byte = 0;
    ::close(gate[1]);
    require_call(::read(gate[0], &byte, 1) == 0, "read");
    in_child();
    for (const Area& area : space.areas) {
      for_each_part(offset_in_page(area.start), area.size,
                    [&](size_t index, size_t first, size_t count, size_t done) {
                      check_inherited(area.slots[index], area.start + done, first, count);
                    });
    }
    if (shared) ++*shared->start();
    std::_Exit(EXIT_SUCCESS);
  }
  in_parent();
  for (const int end : gate) ::close(end);
  int status = 0;
  require_call(::waitpid(child, &status, 0) == child, "waitpid");
  require(status == 0, "the forked child ended with wait status {:#x}", status);
  if (shared) ++shared->slots().front().page->bytes.front();
}

}  // namespace urnic::pinning
