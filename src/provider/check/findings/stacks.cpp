#include "provider/check/findings/stacks.h"

#include <fcntl.h>
#include <link.h>
#include <sys/auxv.h>
#include <unwind.h>

#include <climits>
#include <span>

#include "provider/bare/memory_map.h"
#include "provider/daemon/guards.h"

namespace urnic::provider::check {
namespace {

constexpr size_t kMaxKnownFrames = 4096;
constexpr size_t kMaxWalksOfFrame = 64;

bool has_address(Range range, uintptr_t address) { return range.overlaps({address, address + 1}); }

Range addresses_of_module(const dl_phdr_info& module) {
  Range all{UINT64_MAX, 0};
  for (const ElfW(Phdr) & segment : std::span(module.dlpi_phdr, module.dlpi_phnum)) {
    if (segment.p_type != PT_LOAD) continue;
    all.start = std::min<uint64_t>(all.start, module.dlpi_addr + segment.p_vaddr);
    all.end = std::max<uint64_t>(all.end, module.dlpi_addr + segment.p_vaddr + segment.p_memsz);
  }
  return all;
}

template <typename Visit>
void for_each_module(Visit visit) {
  ::dl_iterate_phdr(
      [](dl_phdr_info* module, size_t /*size*/, void* erased) {
        (*static_cast<Visit*>(erased))(*module);
        return 0;
      },
      &visit);
}

/// Where a frame keeps a return address: at its top on x86-64, and anywhere in it on AArch64, where
/// the upper bits may be a signature. Null if it is not there, as across a signal handler.
const uintptr_t* find_return_slot(Range frame, uintptr_t address) {
  constexpr uint64_t kAddressBits = (uint64_t{1} << 48) - 1;
  constexpr uint64_t kMaxSearchedBytes = 64 << 10;
  if (frame.is_empty()) return nullptr;
#ifdef __x86_64__
  frame.start = frame.end - sizeof(uintptr_t);
#endif
  const std::span words(reinterpret_cast<const uintptr_t*>(frame.start),
                        std::min(frame.length(), kMaxSearchedBytes) / sizeof(uintptr_t));
  const auto found = std::ranges::find_if(
      words, [&](uintptr_t word) { return ((word ^ address) & kAddressBits) == 0; });
  return found != words.end() ? &*found : nullptr;
}

}  // namespace

/// One walk of the stack, outwards from capture()'s frame.
struct Stacks::Unwinding {
  static constexpr size_t kMaxSlots = 64;

  static _Unwind_Reason_Code step(_Unwind_Context* context, void* erased) {
    return static_cast<Unwinding*>(erased)->add_frame(*context) ? _URC_NO_REASON
                                                                : _URC_END_OF_STACK;
  }

  bool add_frame(_Unwind_Context& context) {
    int is_interrupted = 0;
    const uintptr_t address = _Unwind_GetIPInfo(&context, &is_interrupted);
    // That of the function which returns to `address`.
    const Range frame{frame_end, _Unwind_GetCFA(&context)};
    frame_end = frame.end;
    if (address == 0) return false;
    if (frame.end <= first_frame && slot_count == 0) return true;
    const uintptr_t* slot =
        is_recognisable && is_interrupted == 0 ? find_return_slot(frame, address) : nullptr;
    is_recognisable = slot != nullptr;
    slots[slot_count++] = {slot, slot != nullptr ? *slot : 0};
    // A reader takes one from a return address, to find the call.
    if (!has_address(own_code[0], address) && !has_address(own_code[1], address))
      addresses[address_count++] = address + is_interrupted;
    return slot_count != slots.size() && address_count != addresses.size();
  }

  uintptr_t first_frame;
  std::array<Range, 2> own_code;
  uintptr_t frame_end = UINTPTR_MAX;
  bool is_recognisable = true;
  size_t slot_count = 0;
  std::array<ReturnSlot, kMaxSlots> slots{};
  uint32_t address_count = 0;
  std::array<uintptr_t, abi::FindingStack::kMaxFrames> addresses{};
};

bool Stacks::StackOrder::operator()(const Stack& first, const Stack& second) const {
  const auto key = [](const abi::CodeAddress& frame) {
    return std::pair(frame.module, frame.address);
  };
  return std::ranges::lexicographical_compare(first.frames, second.frames, {}, key, key);
}

Stacks::Stacks() {
  Range program{};
  for_each_module([&](const dl_phdr_info& module) {
    const Range addresses = addresses_of_module(module);
    if (program.is_empty()) program = addresses;
    if (has_address(addresses, reinterpret_cast<uintptr_t>(&has_address))) own_code_[0] = addresses;
    if (std::string_view(module.dlpi_name).find("liburnic-heap.so") != std::string_view::npos)
      own_code_[1] = addresses;
  });
  std::array<char, PATH_MAX> path{};
  // Without a base, the dynamic linker was itself run as the command, and has loaded the program.
  if (::getauxval(AT_BASE) != 0) {
    bare_call(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", path.data(), path.size() - 1);
  } else if (AreaReader areas(program); const Area* area = areas.next()) {
    area->name.copy(path.data(), path.size() - 1);
  }
  modules_.emplace_back(path[0] != '\0' ? path.data() : program_invocation_name);
}

[[gnu::noinline]] const Stack* Stacks::capture() {
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  const Stack* stack = recognise(frame);
  if (stack == nullptr) stack = learn(frame);
  // A tail call would let learn() take this frame's place.
  __asm__ volatile("" ::: "memory");
  return stack;
}

/// Each return address that matches fixes the size of its function's frame, and so the place of the
/// next. Nothing is read beyond the first that differs.
const Stack* Stacks::recognise(uintptr_t frame) {
  const std::scoped_lock lock(mutex_);
  const auto candidates = walks_.find(frame);
  if (candidates == walks_.end()) return nullptr;
  std::pmr::vector<KnownWalk>& walks = candidates->second;
  const auto found = std::ranges::find_if(walks, [](const KnownWalk& walk) {
    return std::ranges::all_of(walk.slots,
                               [](const ReturnSlot& slot) { return *slot.place == slot.value; });
  });
  if (found == walks.end()) return nullptr;
  const Stack* stack = found->stack;
  if (found != walks.begin()) std::iter_swap(found, found - 1);
  return stack;
}

[[gnu::noinline]] const Stack* Stacks::learn(uintptr_t frame) {
  const KeptErrno kept;
  Unwinding unwinding{frame, own_code_};
  _Unwind_Backtrace(Unwinding::step, &unwinding);
  const Stack located = locate(unwinding);

  const std::scoped_lock lock(mutex_);
  const Stack* stack = &*stacks_.insert(located).first;
  if (!unwinding.is_recognisable || unwinding.slot_count == 0) return stack;
  if (walks_.size() == kMaxKnownFrames) walks_.clear();
  std::pmr::vector<KnownWalk>& walks = walks_[frame];
  if (walks.size() == kMaxWalksOfFrame) walks.pop_back();
  const auto slots = std::span(unwinding.slots).first(unwinding.slot_count);
  walks.push_back({stack, {slots.begin(), slots.end(), heap_.resource()}});
  return stack;
}

Stack Stacks::locate(const Unwinding& unwinding) {
  Stack stack{unwinding.address_count};
  for (uint32_t i = 0; i < stack.count; ++i)
    stack.frames[i] = {abi::CodeAddress::kNoModule, unwinding.addresses[i]};
  for_each_module([&](const dl_phdr_info& module) {
    const Range addresses = addresses_of_module(module);
    for (uint32_t i = 0; i < stack.count; ++i) {
      const uintptr_t address = unwinding.addresses[i];
      if (!has_address(addresses, address - 1)) continue;
      stack.frames[i] = {number_of_module(module.dlpi_name), address - module.dlpi_addr};
    }
  });
  return stack;
}

uint32_t Stacks::number_of_module(const char* name) {
  if (*name == '\0') return 0;
  const std::scoped_lock lock(mutex_);
  std::pmr::string path(heap_.resource());
  if (*name != '/') {
    path.resize(PATH_MAX);
    path.resize(std::max(bare_call(SYS_getcwd, path.data(), path.size()) - 1, 0L));
    path += '/';
  }
  path += name;
  const auto number = static_cast<uint32_t>(std::ranges::find(modules_, path) - modules_.begin());
  if (number == modules_.size()) modules_.push_back(path);
  return number;
}

uint32_t Stacks::module_count() {
  const std::scoped_lock lock(mutex_);
  return modules_.size();
}

std::string_view Stacks::module_path(uint32_t number) {
  const std::scoped_lock lock(mutex_);
  return modules_[number];
}

}  // namespace urnic::provider::check
