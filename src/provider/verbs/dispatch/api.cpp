#include "provider/verbs/dispatch/api.h"

#include <cstdio>

namespace urnic::provider {

void check_mask(const char* name, uint64_t mask, uint64_t known, int error) {
  if ((mask & ~known) == 0) return;
  char bits[24];
  std::snprintf(bits, sizeof(bits), "%#llx", static_cast<unsigned long long>(mask & ~known));
  throw abi::MinorError(error, std::string(name) + " has bits that are not supported: " + bits);
}

}  // namespace urnic::provider
