// The little of x86-64's and AArch64's machine code that it takes to redirect a call.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "provider/bare/range.h"

namespace urnic::provider {

/// A direct call or tail call.
struct CallSite {
  /// The value for the four bytes at `field` that makes the call go to `address`, if that is in its
  /// reach.
  [[nodiscard]] std::optional<uint32_t> field_for(uintptr_t address) const;

  uintptr_t field;
  uintptr_t target;
};

/// Writes the calls in `code` to any of `targets` to `sites`, in order. Returns how many there are,
/// which may be more than fit.
size_t find_calls(Range code, std::span<const uintptr_t> targets, std::span<CallSite> sites);

/// The addresses at which callers may enter the function in `code` that does nothing but make the
/// munmap system call: with and without the landing pad of control-flow protection.
std::optional<std::array<uintptr_t, 2>> find_munmap_stub(Range code);

/// Whether the function starts with a jump or a breakpoint, which the compiler did not put there.
bool is_diverted(uintptr_t function);

/// Code for the start of a function that sends its callers elsewhere.
struct EntryJump {
  explicit EntryJump(uintptr_t function);
  /// The code, given the value of the jump's field.
  [[nodiscard]] static uint64_t code_with(uint32_t field);

  uintptr_t address;
  size_t size;
  CallSite jump;
};

/// Code that jumps to any address, wherever it is put. It keeps the arguments of a call.
using FarJump = std::array<uint64_t, 2>;
FarJump far_jump_to(uintptr_t address);

}  // namespace urnic::provider
