// The C boundary: telling our objects from other devices', and turning exceptions into errno.
#pragma once

#include <infiniband/verbs.h>

#include <exception>

#include "abi/error.h"
#include "provider/explain/explain.h"
#include "provider/verbs/dispatch/stock_library.h"

// The header puts macros in front of these functions, which the shim defines.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace urnic::provider {

bool is_ours(const ibv_device* device);
inline bool is_ours(const ibv_context* context) { return is_ours(context->device); }

inline StockLibrary& stock_library_of(const ibv_device* device) { return StockLibrary::of(device); }
inline StockLibrary& stock_library_of(const ibv_context* context) {
  return StockLibrary::of(context->device);
}

/// Passes the call on to the stock library unless `owner`, a device or a context, is ours.
#define URNIC_FORWARD(owner, function, ...)                                                \
  do {                                                                                     \
    if (::urnic::provider::is_ours(owner)) break;                                          \
    return URNIC_STOCK(::urnic::provider::stock_library_of(owner), function)(__VA_ARGS__); \
  } while (false)

/// The same for a verb that came after rdma-core 44. If the library lacks it, the result is
/// `failure` and errno is EOPNOTSUPP.
#define URNIC_FORWARD_RECENT(owner, failure, function, ...)                               \
  do {                                                                                    \
    if (::urnic::provider::is_ours(owner)) break;                                         \
    const auto stock = URNIC_STOCK(::urnic::provider::stock_library_of(owner), function); \
    if (stock != nullptr) return stock(__VA_ARGS__);                                      \
    errno = EOPNOTSUPP;                                                                   \
    return failure;                                                                       \
  } while (false)

/// Declares a verb that came after rdma-core 44. It goes in the namespace `recent`, with types of
/// the shim's own, so that the shim builds alike whether or not the headers have it.
// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a type and a parameter list.
#define URNIC_RECENT_VERB(Result, name, parameters) Result name parameters __asm__(#name)

/// For a verb that returns an errno.
template <typename Body>
int errno_of(const char* verb, const Body& body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    return report(verb, error);
  }
}

/// For a verb that returns 0, or -1 with errno set.
template <typename Body>
int zero_or_minus_one(const char* verb, const Body& body) {
  return errno_of(verb, body) == 0 ? 0 : -1;
}

/// For a verb that returns an object, or null with errno set.
template <typename Body>
auto object_or_null(const char* verb, const Body& body) {
  decltype(body()) object = nullptr;
  errno_of(verb, [&] { object = body(); });
  return object;
}

/// Throws unless `mask` has only bits of `known`.
void check_mask(const char* name, uint64_t mask, uint64_t known, int error = EINVAL);

}  // namespace urnic::provider
