// The C boundary: telling our objects from other devices', and turning exceptions into errno.
#pragma once

#include <infiniband/verbs.h>

#include <exception>

#include "abi/error.h"
#include "provider/daemon/explain.h"

// The header puts macros in front of these functions, which the shim defines.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace urnic::provider {

bool is_ours(const ibv_device* device);
inline bool is_ours(const ibv_context* context) { return is_ours(context->device); }

void* stock_symbol(const char* name);

/// The stock library's function of that name.
#define URNIC_STOCK(function) \
  reinterpret_cast<decltype(&(function))>(::urnic::provider::stock_symbol(#function))

/// Passes the call on to the stock library unless `owner`, a device or a context, is ours.
#define URNIC_FORWARD(owner, function, ...)          \
  do {                                               \
    if (::urnic::provider::is_ours(owner)) break;    \
    static const auto stock = URNIC_STOCK(function); \
    return stock(__VA_ARGS__);                       \
  } while (false)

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
