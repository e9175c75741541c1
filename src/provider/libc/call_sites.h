// The C library calls its own functions directly, so `free` unmaps memory without passing through a
// hook of `munmap`. This points those calls at the shim. The functions themselves are left as they
// are, since UCX, Open MPI and libfabric write over their first instructions.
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

}  // namespace urnic::provider
