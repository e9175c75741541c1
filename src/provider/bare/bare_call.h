// System calls that bypass the C library. They reach no hook, whether the shim's or UCX's, are not
// cancellation points, and touch no memory of their own, not even errno.
#pragma once

#include <sys/syscall.h>

#include <array>

namespace urnic::provider {

/// The kernel's own result, in which an error is a negated errno.
template <typename... Arguments>
long bare_call(long number, Arguments... arguments) {
  // NOLINTNEXTLINE(google-readability-casting): the arguments are both pointers and integers.
  const std::array<long, 6> words{(long)arguments...};
  // Plain copies: a sanitizer makes a call for each read of the array, which would clobber the
  // registers that are set below.
  const long first = words[0], second = words[1], third = words[2];
  const long fourth = words[3], fifth = words[4], sixth = words[5];
#if defined(__x86_64__)
  register long r10 __asm__("r10") = fourth;
  register long r8 __asm__("r8") = fifth;
  register long r9 __asm__("r9") = sixth;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(first), "S"(second), "d"(third), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
#elif defined(__aarch64__)
  register long x8 __asm__("x8") = number;
  register long x0 __asm__("x0") = first;
  register long x1 __asm__("x1") = second;
  register long x2 __asm__("x2") = third;
  register long x3 __asm__("x3") = fourth;
  register long x4 __asm__("x4") = fifth;
  register long x5 __asm__("x5") = sixth;
  __asm__ volatile("svc 0"
                   : "+r"(x0)
                   : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                   : "memory");
  return x0;
#else
#error "the shim makes system calls only on x86-64 and AArch64"
#endif
}

}  // namespace urnic::provider
