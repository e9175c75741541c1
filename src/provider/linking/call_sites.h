// The C library calls its own functions directly, so `free` unmaps memory without passing through a
// hook of `munmap`. This points those calls at the shim. A jump at the start of the function would
// not do by itself, since UCX, Open MPI and libfabric write their own there.
#pragma once

#include <span>

namespace urnic::provider {

struct Redirection {
  const char* name;  ///< of a function that the C library exports
  void* replacement;
  /// Receives the library's own function, before any call can reach the replacement. It is not what
  /// RTLD_NEXT finds if an allocator or a sanitizer also defines the name.
  void** original;
};

/// Redirects the C library's own calls and tail calls to these functions. It is for a constructor,
/// when the process has one thread. False if a function is missing or the code cannot be changed.
bool redirect_libc_calls(std::span<const Redirection> redirections);

/// The same for the calls of the dynamic linker to its own `munmap`, by which `dlclose` unmaps a
/// library. The replacement must make the system call itself.
bool redirect_linker_unmapping(void* replacement);

/// Writes a jump over the start of the C library's own function, for callers that find it without
/// the usual search for symbols. The replacement must make the system call itself. A start that
/// another library or a debugger has written to is left alone, which is no failure.
bool redirect_libc_entry(const char* name, void* replacement);

}  // namespace urnic::provider
