// The actions that change the program's mappings, each made in the kernel and in the model.
#pragma once

#include <sys/shm.h>
#include <sys/syscall.h>

#include <deque>

#include "pinning/model.h"

namespace urnic::pinning {

inline constexpr const char* kFileName = "pinning-test";

class Mappings {
 public:
  explicit Mappings(AddressSpace& space) : space_(space), random_(space.random) {}

  /// Maps new memory, and leaves it untouched.
  Range map() {
    const size_t count = random_.one_in(40) ? kMostPages : random_.between(1, 40);
    if (random_.one_in(10)) return attach_segment(count);
    if (random_.one_in(12)) return map_twice(count);
    return add(map_at(nullptr, count, 0));
  }

  void unmap() {
    if (const auto range = space_.pick(is_ordinary)) unmap(*range);
  }

  /// Puts new memory at the addresses of old memory, in one call or in two.
  void replace() {
    const auto range = space_.pick(is_ordinary);
    if (!range) return;
    const bool unmaps_first = random_.one_in(2);
    if (unmaps_first) call_munmap(*range);
    const Area fresh =
        map_at(range->start(), range->count, unmaps_first ? MAP_FIXED_NOREPLACE : MAP_FIXED);
    std::copy(fresh.slots.begin(), fresh.slots.end(), range->slots().begin());
  }

  void resize() {
    const auto range = space_.pick(is_one_mapping);
    if (!range) return;
    std::vector<Slot> slots = slots_of(*range);
    const Slot last = slots.back();
    const size_t most = last.backing == Backing::kAnonymous ? range->count + 16 : range->count;
    slots.resize(random_.between(1, std::min(most, kMostPages)), last);
    for (size_t i = range->count; i < slots.size(); ++i) slots[i].page = new_page();
    uint8_t* const start = call_mremap(*range, slots.size(), MREMAP_MAYMOVE);
    forget(*range);
    add(as_area(start, std::move(slots)));
  }

  /// Moves pages over some of another area's.
  void move() {
    auto from = space_.pick(is_one_mapping);
    auto to = space_.pick(is_ordinary);
    if (!from || !to || from->area == to->area) return;
    from->count = to->count = std::min(from->count, to->count);
    call_mremap(*from, from->count, MREMAP_MAYMOVE | MREMAP_FIXED, to->start());
    std::copy_n(from->slots().begin(), from->count, to->slots().begin());
    renumber(to->slots());
    forget(*from);
  }

  void move_and_keep_mapped() {
    const auto range = space_.pick([](const Slot& slot, const Slot& first) {
      return slot.backing == Backing::kAnonymous && is_one_mapping(slot, first);
    });
    if (!range) return;
    uint8_t* const start = call_mremap(*range, range->count, MREMAP_MAYMOVE | MREMAP_DONTUNMAP);
    add(as_area(start, slots_of(*range)));
    for (Slot& slot : range->slots()) slot.page = new_page();
    renumber(range->slots());
  }

  void protect() {
    static constexpr std::array kProtections{PROT_NONE, PROT_READ, kReadWrite, kReadWrite};
    const auto range = space_.pick(is_mapped);
    if (!range) return;
    const int protection = *random_.any_of(kProtections);
    note("mprotect {} + {:#x} to {}", fmt::ptr(range->start()), range->size(), protection);
    require_call(::mprotect(range->start(), range->size(), protection) == 0, "mprotect");
    for (Slot& slot : range->slots()) slot.protection = protection;
    split(*range);
  }

  void drop() {
    const auto range = space_.pick(is_mapped);
    if (!range) return;
    advise(*range, MADV_DONTNEED, "DONTNEED");
    for (Slot& slot : range->slots()) {
      if (!slot.is_shared()) slot.page = slot.file_page ? new_page(*slot.file_page) : new_page();
    }
  }

  /// Linux never reclaims a pinned page, so keys see what the program stores there next.
  void free_lazily() {
    const auto range = space_.pick([](const Slot& slot, const Slot&) {
      return slot.backing == Backing::kAnonymous && slot.allows(kReadWrite);
    });
    if (!range) return;
    advise(*range, MADV_FREE, "FREE");
    range->area->store(random_, range->first * kPageBytes, range->size());
  }

  void punch_hole() {
    const auto range = space_.pick([](const Slot& slot, const Slot&) {
      return (slot.backing == Backing::kShared || slot.backing == Backing::kSystemV) &&
             slot.allows(kReadWrite);
    });
    if (!range) return;
    advise(*range, MADV_REMOVE, "REMOVE");
    for (Slot& slot : range->slots()) slot.page = new_page();
  }

  void set_inheritance() {
    const auto range = space_.pick(is_mapped);
    if (!range) return;
    const bool inherits = random_.one_in(2);
    advise(*range, inherits ? MADV_DOFORK : MADV_DONTFORK, inherits ? "DOFORK" : "DONTFORK");
    for (Slot& slot : range->slots()) slot.is_inherited = inherits;
    split(*range);
  }

  void set_wiping() {
    const auto range = space_.pick(
        [](const Slot& slot, const Slot&) { return slot.backing == Backing::kAnonymous; });
    if (!range) return;
    const bool wipes = random_.one_in(2);
    advise(*range, wipes ? MADV_WIPEONFORK : MADV_KEEPONFORK, wipes ? "WIPEONFORK" : "KEEPONFORK");
    for (Slot& slot : range->slots()) slot.is_wiped_on_fork = wipes;
    split(*range);
  }

  /// For any area but a block from malloc.
  void remove(Areas::iterator area) {
    if (area->slots.front().backing != Backing::kSystemV) {
      unmap({area, 0, area->slots.size()});
      return;
    }
    note("shmdt {}", fmt::ptr(area->start));
    require_call(::shmdt(area->start) == 0, "shmdt");
    space_.areas.erase(area);
  }

  void close_files(size_t kept = 0) {
    for (; files_.size() > kept; files_.pop_front()) ::close(files_.front());
  }

 private:
  static bool is_mapped(const Slot& slot, const Slot&) { return slot.backing != Backing::kHeap; }
  static bool is_ordinary(const Slot& slot, const Slot& first) {
    return is_mapped(slot, first) && slot.backing != Backing::kSystemV;
  }
  static bool is_one_mapping(const Slot& slot, const Slot& first) {
    return is_ordinary(slot, first) && slot.mapping == first.mapping;
  }
  static std::vector<Slot> slots_of(const Range& range) {
    return {range.slots().begin(), range.slots().end()};
  }
  static std::vector<Slot> zero_slots(size_t count, Backing backing) {
    std::vector<Slot> slots(count);
    for (Slot& slot : slots) slot = {new_page(), backing};
    return slots;
  }

  void renumber(std::span<Slot> slots) {
    ++last_mapping_;
    for (Slot& slot : slots) slot.mapping = last_mapping_;
  }

  /// Each mapping's part of the range becomes a mapping of its own.
  void split(const Range& range) {
    for (std::span<Slot> rest = range.slots(); !rest.empty();) {
      size_t count = 1;
      while (count < rest.size() && rest[count].mapping == rest[0].mapping) ++count;
      renumber(rest.first(count));
      rest = rest.subspan(count);
    }
  }

  Area as_area(uint8_t* start, std::vector<Slot> slots) {
    renumber(slots);
    return {start, slots.size() * kPageBytes, std::move(slots)};
  }

  Range add(Area area) {
    const size_t count = area.slots.size();
    return {space_.areas.insert(space_.areas.end(), std::move(area)), 0, count};
  }

  /// Takes the range out of the model, which may leave its area in two pieces.
  void forget(const Range& range) {
    const size_t end = range.first + range.count;
    for (const Range& piece : {Range{range.area, 0, range.first},
                               Range{range.area, end, range.area->slots.size() - end}}) {
      if (piece.count != 0) add({piece.start(), piece.size(), slots_of(piece)});
    }
    space_.areas.erase(range.area);
  }

  /// A file with random bytes in the slots' pages, which start at its second page.
  int new_file(std::span<Slot> slots) {
    const int file = ::memfd_create(kFileName, MFD_CLOEXEC);
    require_call(file >= 0, "memfd_create");
    off_t offset = 0;
    for (const Slot& slot : slots) {
      random_.fill(slot.page->bytes);
      offset += kPageBytes;
      require_call(::pwrite(file, slot.page->bytes.data(), kPageBytes, offset) > 0, "pwrite");
    }
    files_.push_back(file);
    return file;
  }

  static uint8_t* call_mmap(uint8_t* address, size_t count, int flags, int file) {
    void* const start =
        ::mmap(address, count * kPageBytes, kReadWrite, flags, file, file < 0 ? 0 : kPageBytes);
    require_call(start != MAP_FAILED, "mmap");
    note("mmap {} + {:#x}, {} {}{}", start, count * kPageBytes,
         (flags & MAP_SHARED) != 0 ? "shared" : "private", file < 0 ? "anonymous" : "memfd",
         (flags & MAP_FIXED) != 0 ? ", MAP_FIXED" : "");
    return static_cast<uint8_t*>(start);
  }

  Area map_at(uint8_t* address, size_t count, int flags) {
    const bool is_shared = random_.one_in(4);
    const bool has_file = random_.one_in(is_shared ? 2 : 8);
    const Backing private_backing = has_file ? Backing::kPrivateFile : Backing::kAnonymous;
    std::vector<Slot> slots = zero_slots(count, is_shared ? Backing::kShared : private_backing);
    const int file = has_file ? new_file(slots) : -1;
    for (Slot& slot : slots) {
      if (slot.backing == Backing::kPrivateFile) slot.file_page = new_page(*slot.page);
    }
    flags |= (is_shared ? MAP_SHARED : MAP_PRIVATE) | (has_file ? 0 : MAP_ANONYMOUS);
    uint8_t* const start = call_mmap(address, count, flags, file);
    if (has_file) close_files(random_.below(4));
    return as_area(start, std::move(slots));
  }

  Range map_twice(size_t count) {
    std::vector<Slot> slots = zero_slots(count, Backing::kSharedTwice);
    const int file = new_file(slots);
    add(as_area(call_mmap(nullptr, count, MAP_SHARED, file), slots));
    return add(as_area(call_mmap(nullptr, count, MAP_SHARED, file), slots));
  }

  Range attach_segment(size_t count) {
    const int segment = ::shmget(IPC_PRIVATE, count * kPageBytes, 0600);
    require_call(segment >= 0, "shmget");
    void* const start = ::shmat(segment, nullptr, 0);
    require_call(::shmctl(segment, IPC_RMID, nullptr) == 0 && start != MAP_FAILED, "shmat");
    note("shmat {} + {:#x}", start, count * kPageBytes);
    return add(as_area(static_cast<uint8_t*>(start), zero_slots(count, Backing::kSystemV)));
  }

  void call_munmap(const Range& range) {
    const bool is_by_number = random_.one_in(4);
    note("{} {} + {:#x}", is_by_number ? "SYS_munmap" : "munmap", fmt::ptr(range.start()),
         range.size());
    // The kernel rounds the length up.
    const size_t size = range.size() - random_.below(2) * random_.below(kPageBytes);
    require_call((is_by_number ? ::syscall(SYS_munmap, range.start(), size)
                               : ::munmap(range.start(), size)) == 0,
                 "munmap");
  }

  void unmap(const Range& range) {
    call_munmap(range);
    forget(range);
  }

  static uint8_t* call_mremap(const Range& range, size_t count, int flags, void* to = nullptr) {
    note("mremap {} + {:#x} to {} + {:#x}, flags {}", fmt::ptr(range.start()), range.size(), to,
         count * kPageBytes, flags);
    void* const start = ::mremap(range.start(), range.size(), count * kPageBytes, flags, to);
    require_call(start != MAP_FAILED, "mremap");
    note("  gave {}", start);
    return static_cast<uint8_t*>(start);
  }

  static void advise(const Range& range, int advice, const char* name) {
    note("madvise {} + {:#x}, {}", fmt::ptr(range.start()), range.size(), name);
    require_call(::madvise(range.start(), range.size(), advice) == 0, "madvise");
  }

  AddressSpace& space_;
  Random& random_;
  std::deque<int> files_;
  unsigned last_mapping_ = 0;
};

}  // namespace urnic::pinning
