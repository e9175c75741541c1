#include "provider/verbs/api.h"

#include <dlfcn.h>

#include <cstdio>

namespace urnic::provider {

void* stock_symbol(const char* name) {
  // Only the oldest functions have two versions, and some releases of dlsym pick the wrong one.
  void* symbol = ::dlvsym(RTLD_NEXT, name, "IBVERBS_1.1");
  return symbol != nullptr ? symbol : ::dlsym(RTLD_NEXT, name);
}

void check_mask(const char* name, uint64_t mask, uint64_t known, int error) {
  if ((mask & ~known) == 0) return;
  char bits[24];
  std::snprintf(bits, sizeof(bits), "%#llx", static_cast<unsigned long long>(mask & ~known));
  throw abi::Error(error, std::string(name) + " has bits that are not supported: " + bits);
}

}  // namespace urnic::provider
