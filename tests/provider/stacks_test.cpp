// Stacks leaves out the frames of the module that it is in, so these tests link it as a library.

#include "provider/check/findings/stacks.h"

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <link.h>
#include <unwind.h>

#include <filesystem>
#include <thread>

namespace urnic::provider::check {
namespace {

thread_local unsigned unwindings = 0;

/// What Stacks made of one call.
struct Capture {
  const Stack* stack;
  uintptr_t return_address;  ///< into the caller of capture_here()
  uintptr_t frame;
  bool was_unwound;
};

[[gnu::noinline]] Capture capture_here(Stacks& stacks) {
  const unsigned before = unwindings;
  const Stack* stack = stacks.capture();
  return {stack, reinterpret_cast<uintptr_t>(__builtin_return_address(0)),
          reinterpret_cast<uintptr_t>(__builtin_frame_address(0)), unwindings != before};
}

/// Each instance is another function, with a frame of the same size.
template <int kNumber, int kDepth>
[[gnu::noinline]] Capture call_through(Stacks& stacks) {
  if constexpr (kDepth == 0) {
    return capture_here(stacks);
  } else {
    return call_through<0, kDepth - 1>(stacks);
  }
}

[[gnu::noinline]] Capture recurse(Stacks& stacks, unsigned depth) {
  return depth == 0 ? capture_here(stacks) : recurse(stacks, depth - 1);
}

uintptr_t address_in_file(uintptr_t address) {
  Dl_info symbol{};
  link_map* module = nullptr;
  ::dladdr1(reinterpret_cast<void*>(address), &symbol, reinterpret_cast<void**>(&module),
            RTLD_DL_LINKMAP);
  return address - module->l_addr;
}

TEST(Stacks, GivesTheCallersByModuleAndAddress) {
  Stacks stacks;
  const Capture capture = capture_here(stacks);
  ASSERT_GE(capture.stack->count, 2U);
  EXPECT_EQ(capture.stack->frames[1].module, 0U);
  EXPECT_EQ(capture.stack->frames[1].address, address_in_file(capture.return_address));
  EXPECT_EQ(stacks.module_path(0), std::filesystem::read_symlink("/proc/self/exe").string());
}

TEST(Stacks, UnwindsAStackOnlyOnce) {
  Stacks stacks;
  std::array<Capture, 3> captures{};
  for (Capture& capture : captures) capture = recurse(stacks, 3);
  for (const Capture& capture : captures) {
    EXPECT_EQ(capture.stack, captures.front().stack);
    EXPECT_EQ(capture.was_unwound, &capture == &captures.front());
  }
}

TEST(Stacks, TellsApartCallersWhoseFramesHaveOneSize) {
  using Caller = Capture (*)(Stacks&);
  constexpr std::array<std::array<Caller, 3>, 2> kCallersByDepth{
      {{call_through<1, 0>, call_through<2, 0>, call_through<3, 0>},
       {call_through<1, 8>, call_through<2, 8>, call_through<3, 8>}}};
  for (const std::array<Caller, 3>& callers : kCallersByDepth) {
    Stacks stacks;
    std::array<Capture, 9> captures{};
    for (size_t i = 0; i < captures.size(); ++i) captures[i] = callers[i % callers.size()](stacks);
    for (size_t i = 0; i < captures.size(); ++i) {
      EXPECT_EQ(captures[i].frame, captures.front().frame);
      EXPECT_EQ(captures[i].was_unwound, i < callers.size());
      for (size_t earlier = 0; earlier < i; ++earlier)
        EXPECT_EQ(captures[i].stack == captures[earlier].stack,
                  (i - earlier) % callers.size() == 0);
    }
  }
}

TEST(Stacks, KeepsTheInnermostFramesOfADeepStack) {
  Stacks stacks;
  const Stack* deep = recurse(stacks, 100).stack;
  EXPECT_EQ(deep->count, abi::FindingStack::kMaxFrames);
  EXPECT_EQ(recurse(stacks, 200).stack, deep);
}

TEST(Stacks, GivesThreadsOneObjectForEqualStacks) {
  Stacks stacks;
  std::array<const Stack*, 4> seen{};
  {
    std::array<std::jthread, seen.size()> threads;
    for (size_t i = 0; i < seen.size(); ++i)
      threads[i] = std::jthread([&, i] { seen[i] = recurse(stacks, 2).stack; });
  }
  for (const Stack* stack : seen) EXPECT_EQ(stack, seen.front());
}

}  // namespace
}  // namespace urnic::provider::check

/// Counts the calls, and passes them on.
extern "C" _Unwind_Reason_Code _Unwind_Backtrace(_Unwind_Trace_Fn step, void* argument) {
  ++urnic::provider::check::unwindings;
  return reinterpret_cast<decltype(&_Unwind_Backtrace)>(::dlsym(RTLD_NEXT, "_Unwind_Backtrace"))(
      step, argument);
}
