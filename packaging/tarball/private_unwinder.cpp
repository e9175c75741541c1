// Lets libgcc_s unwind through code that has a private copy of the unwinder.
//
// When a thread is cancelled, or a program's callback throws, libgcc_s walks the stack and calls
// the private copy's _Unwind_SetGR to enter each of our destructors. That function aborts unless
// its copy has filled its table of register sizes, which it does as it starts a walk of its own.

#include <unwind.h>

namespace {

[[gnu::constructor]] void prepare_unwinder() {
  _Unwind_Backtrace([](_Unwind_Context*, void*) { return _URC_END_OF_STACK; }, nullptr);
}

}  // namespace
