// Memory as Linux and a NIC that pins pages have it. A Page is a physical page. The program's
// address space and each key hold references to pages, and an action changes only the references
// that it would change in the kernel.
#pragma once

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <list>
#include <memory_resource>
#include <optional>

#include "verbs/fixture.h"

namespace urnic::pinning {

using namespace verbs;

inline constexpr size_t kPageBytes = 4096;
inline constexpr size_t kMostPages = 640;
inline constexpr int kReadWrite = PROT_READ | PROT_WRITE;

/// Adds a line to the history of the run, which is its standard output.
template <typename... Values>
void note(fmt::format_string<Values...> format, Values&&... values) {
  fmt::print(format, std::forward<Values>(values)...);
  std::putchar('\n');
  std::fflush(stdout);
}

template <typename... Values>
void require(bool holds, fmt::format_string<Values...> format, Values&&... values) {
  if (holds) return;
  fmt::print(stderr, "FAILED: {}\n", fmt::format(format, std::forward<Values>(values)...));
  std::_Exit(EXIT_FAILURE);
}

/// For a call that sets errno.
inline void require_call(bool has_worked, const char* call) {
  require(has_worked, "{}: {}", call, std::strerror(errno));
}

inline size_t offset_in_page(const void* memory) { return address_of(memory) % kPageBytes; }
inline size_t pages_spanned(const void* start, size_t size) {
  return (offset_in_page(start) + size + kPageBytes - 1) / kPageBytes;
}

/// Returns false if the program may not read `from`.
inline bool try_read(void* from, std::span<uint8_t> to) {
  const iovec local{to.data(), to.size()};
  const iovec remote{from, to.size()};
  return ::process_vm_readv(::getpid(), &local, 1, &remote, 1, 0) > 0;
}

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  size_t below(size_t limit) { return engine_() % limit; }
  size_t between(size_t least, size_t most) { return least + below(most - least + 1); }
  bool one_in(size_t count) { return below(count) == 0; }
  auto any_of(auto& items) { return std::next(items.begin(), below(items.size())); }
  void fill(std::span<uint8_t> bytes) {
    std::minstd_rand stream(engine_());
    for (uint8_t& byte : bytes) byte = stream() >> 8;
  }

 private:
  std::mt19937_64 engine_;
};

struct Page {
  std::array<uint8_t, kPageBytes> bytes{};
  /// The allocator may use it, so a key may not write it, and may read anything from it.
  bool is_recycled = false;
  bool is_in_flight = false;
};
using PagePointer = std::shared_ptr<Page>;

/// Pages are kept off the heap, where they would stop the allocator from trimming it.
inline PagePointer new_page(const Page& contents = {}) {
  static std::array<std::byte, size_t{256} << 20> storage;
  static std::pmr::monotonic_buffer_resource buffer(storage.data(), storage.size());
  static std::pmr::unsynchronized_pool_resource pool({64, 2 * sizeof(Page)}, &buffer);
  return std::allocate_shared<Page>(std::pmr::polymorphic_allocator<Page>(&pool), contents);
}

/// Calls `visit(page index, offset in the page, length, offset in the range)` for each page of a
/// range. `first` counts from the start of page 0.
void for_each_part(size_t first, size_t size, const auto& visit) {
  for (size_t done = 0; done < size;) {
    const size_t offset = (first + done) % kPageBytes;
    const size_t length = std::min(size - done, kPageBytes - offset);
    visit((first + done) / kPageBytes, offset, length, done);
    done += length;
  }
}

inline void require_same(const uint8_t* seen, const uint8_t* expected, size_t size, const char* who,
                         const void* address) {
  if (std::memcmp(seen, expected, size) == 0) return;
  const auto [wrong, right] = std::mismatch(seen, seen + size, expected);
  require(false, "{} has {:#04x} at {:#x}, and hardware would have {:#04x}", who, *wrong,
          address_of(address) + (wrong - seen), *right);
}

enum class Backing : uint8_t { kAnonymous, kPrivateFile, kShared, kSharedTwice, kSystemV, kHeap };

/// A page table entry, with what its mapping says about it.
struct Slot {
  [[nodiscard]] bool is_shared() const {
    return backing == Backing::kShared || backing == Backing::kSharedTwice ||
           backing == Backing::kSystemV;
  }
  [[nodiscard]] bool allows(int access) const { return (protection & access) == access; }

  PagePointer page;
  Backing backing = Backing::kAnonymous;
  PagePointer file_page;  ///< what a private mapping of a file goes back to
  int protection = kReadWrite;
  bool is_inherited = true;
  bool is_wiped_on_fork = false;
  /// Neighbours with the same number are sure to be one mapping to the kernel.
  unsigned mapping = 0;
};

/// Addresses that the program owns, with no gap: whole pages, or a block from malloc.
struct Area {
  [[nodiscard]] uint8_t* page_address(size_t index) const {
    return start - offset_in_page(start) + index * kPageBytes;
  }
  [[nodiscard]] bool is_heap() const { return slots.front().backing == Backing::kHeap; }

  /// Stores random bytes wherever the program may, in memory and in the model.
  void store(Random& random, size_t offset, size_t length) {
    for_each_part(offset_in_page(start) + offset, length,
                  [&](size_t index, size_t first, size_t count, size_t done) {
                    if (!slots[index].allows(kReadWrite)) return;
                    uint8_t* const bytes = &slots[index].page->bytes[first];
                    random.fill({bytes, count});
                    std::memcpy(start + offset + done, bytes, count);
                  });
  }

  uint8_t* start;
  size_t size;
  std::vector<Slot> slots;
  bool is_mapped_block = false;  ///< glibc's malloc gave it a mapping of its own
};
using Areas = std::list<Area>;

/// Some pages of an area.
struct Range {
  [[nodiscard]] uint8_t* start() const { return area->page_address(first); }
  [[nodiscard]] size_t size() const { return count * kPageBytes; }
  [[nodiscard]] std::span<Slot> slots() const { return {&area->slots[first], count}; }

  Areas::iterator area;
  size_t first;
  size_t count;
};

struct AddressSpace {
  /// Pages that all satisfy `fits(slot, the first slot)`, if a few tries find some.
  std::optional<Range> pick(const std::function<bool(const Slot&, const Slot&)>& fits) {
    for (int attempt = 0; attempt < 8 && !areas.empty(); ++attempt) {
      auto area = random.any_of(areas);
      if (attempt == 0) area = area_in_flight().value_or(area);
      const std::vector<Slot>& slots = area->slots;
      const size_t first = random.one_in(3) ? 0 : random.below(slots.size());
      const size_t rest = slots.size() - first;
      const size_t most = random.one_in(3) ? rest : random.between(1, rest);
      size_t count = 0;
      while (count < most && fits(slots[first + count], slots[first])) ++count;
      if (count != 0) return Range{area, first, count};
    }
    return std::nullopt;
  }

  std::optional<Areas::iterator> area_in_flight() {
    const auto found = std::find_if(areas.begin(), areas.end(), [](const Area& area) {
      return std::any_of(area.slots.begin(), area.slots.end(),
                         [](const Slot& slot) { return slot.page->is_in_flight; });
    });
    return found == areas.end() ? std::nullopt : std::optional(found);
  }

  /// The page that is mapped at `address` now, if it allows `access` and is not the heap's.
  [[nodiscard]] PagePointer page_at(const uint8_t* address, int access) const {
    for (const Area& area : areas) {
      if (area.is_heap() || address < area.start || address >= area.start + area.size) continue;
      const Slot& slot = area.slots[(address - area.start) / kPageBytes];
      return slot.allows(access) ? slot.page : nullptr;
    }
    return nullptr;
  }

  void store() {
    if (areas.empty()) return;
    Area& area = *random.any_of(areas);
    const size_t offset = random.one_in(2) ? 0 : random.below(area.size);
    const size_t rest = area.size - offset;
    const size_t length = random.one_in(2) ? rest : random.between(1, rest);
    note("store {} + {:#x}", fmt::ptr(area.start + offset), length);
    area.store(random, offset, length);
  }

  /// The program sees the model's bytes, with the model's protection.
  void check() const {
    for (const Area& area : areas) {
      for_each_part(offset_in_page(area.start), area.size,
                    [&](size_t index, size_t first, size_t count, size_t done) {
                      check_part(area.slots[index], area.start + done, first, count);
                    });
    }
  }

  static void check_part(const Slot& slot, uint8_t* address, size_t first, size_t count) {
    uint8_t byte = 0;
    if (!slot.allows(PROT_READ)) {
      require(!try_read(address, {&byte, 1}), "{} is readable", fmt::ptr(address));
      return;
    }
    require_same(address, &slot.page->bytes[first], count, "the program", address);
    if (slot.allows(PROT_WRITE)) return;
    const iovec same{address, 1};
    require(::process_vm_writev(::getpid(), &same, 1, &same, 1, 0) < 0, "{} is writable",
            fmt::ptr(address));
  }

  Random& random;
  Areas areas;
};

}  // namespace urnic::pinning
