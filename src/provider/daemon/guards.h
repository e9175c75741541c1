// Scopes that keep the shim's own work from showing in the calling thread.
#pragma once

#include <pthread.h>

#include <cerrno>
#include <csignal>
#include <exception>

namespace urnic::provider {

class KeptErrno {
 public:
  KeptErrno() = default;
  KeptErrno(const KeptErrno&) = delete;
  KeptErrno& operator=(const KeptErrno&) = delete;
  ~KeptErrno() { errno = before_; }

 private:
  int before_ = errno;
};

class Uncancellable {
 public:
  Uncancellable() { ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  Uncancellable(const Uncancellable&) = delete;
  Uncancellable& operator=(const Uncancellable&) = delete;
  ~Uncancellable() { ::pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = 0;
};

/// For a static that a program may use from its own exit handlers. Unlike an object on the heap, it
/// is no leak, and TSan does not take its first use by another thread for a race with its
/// allocation.
template <typename Type>
union NeverDestroyed {
  NeverDestroyed() : value() {}
  NeverDestroyed(const NeverDestroyed&) = delete;
  NeverDestroyed& operator=(const NeverDestroyed&) = delete;
  ~NeverDestroyed() {}  // NOLINT(modernize-use-equals-default): that would delete it.

  Type* operator->() { return &value; }

  Type value;
};

/// For work, such as an explanation, whose failure must not change what the verb does.
template <typename Body>
void if_possible(const Body& body) noexcept {
  const KeptErrno kept;
  const Uncancellable uncancellable;
  try {
    body();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

/// Blocks this thread's signals until it is destroyed.
class SignalsHeld {
 public:
  SignalsHeld() {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  SignalsHeld(const SignalsHeld&) = delete;
  SignalsHeld& operator=(const SignalsHeld&) = delete;
  ~SignalsHeld() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

/// While one exists, the hooks show this thread the kernel's own RDMA devices and none of urnic's.
/// The stock library lists devices under it, since it has no driver for urnic's.
class KernelView {
 public:
  KernelView() { ++depth; }
  KernelView(const KernelView&) = delete;
  KernelView& operator=(const KernelView&) = delete;
  ~KernelView() { --depth; }

  static bool is_active() { return depth != 0; }

 private:
  static inline thread_local unsigned depth = 0;
};

}  // namespace urnic::provider
