#include "cli/check/call_stack.h"

#include "abi/findings.h"

namespace urnic::cli {
namespace {

bool is_in_libc(const ReturnAddress& call) {
  return call.module && base_name(call.module->path()).starts_with("libc.so.");
}

}  // namespace

// The C library is usually stripped, so these calls are known by their place and not by name.
void CallStack::drop_startup_calls() {
  if (calls.size() == abi::FindingStack::kMaxFrames) return;  // its outer end was cut off
  // The program's _start calls the C library, which calls main.
  if (calls.size() > 2 && is_in_libc(calls[calls.size() - 2])) calls.pop_back();
  while (calls.size() > 1 && is_in_libc(calls.back())) calls.pop_back();
}

std::vector<Frame> CallStack::frames() const {
  std::vector<Frame> all;
  for (const auto& [module, address] : calls) {
    if (!module) {
      all.push_back({.offset = address});
      continue;
    }
    const std::vector<Frame>& inlined = module->frames_at(address);
    all.insert(all.end(), inlined.begin(), inlined.end());
    if (all.back().function == "main") break;
  }
  return all;
}

}  // namespace urnic::cli
