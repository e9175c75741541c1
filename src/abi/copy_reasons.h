// What each reason for copying an extent is called, in JSON and to people.
#pragma once

#include <array>
#include <string_view>

#include "abi/memory_commands.h"

namespace urnic::abi {

struct CopyReasonInfo {
  CopyReason reason;
  std::string_view name;
  std::string_view explanation;
};

// clang-format off
inline constexpr std::array<CopyReasonInfo, kCopyReasons> kCopyReasonTable{{
    {CopyReason::kCopyMode, "copy_mode", "The daemon runs with --dma copy"},
    {CopyReason::kOnDemand, "on_demand", "The region is on demand, and follows the address space"},
    {CopyReason::kPartialPage, "partial_page", "The region covers only a part of the page"},
    {CopyReason::kThreadsRunning, "threads_running", "Another thread could not be paused while the pages moved"},
    {CopyReason::kKernelAccess, "kernel_access", "Asynchronous I/O, another device or a userfaultfd may use the pages"},
    {CopyReason::kStack, "stack", "The pages are a stack"},
    {CopyReason::kPrivateFile, "private_file", "The pages are a private mapping of a file"},
    {CopyReason::kSharedMapping, "shared_mapping", "The pages are a shared mapping of a file that the daemon cannot map"},
    {CopyReason::kHugePages, "huge_pages", "The pages are private hugetlb pages"},
    {CopyReason::kLocked, "locked", "The pages are locked in memory"},
    {CopyReason::kProtection, "protection", "The pages are executable, or are not writable"},
    {CopyReason::kAdvice, "advice", "The pages have advice or a protection key that a move would lose"},
    {CopyReason::kForked, "forked", "The program forked while other threads were running"},
    {CopyReason::kUnmapped, "unmapped", "The program has unmapped the pages, and they are kept for the key"},
    {CopyReason::kLimit, "limit", "The program or the daemon has too many mappings or descriptors"},
    {CopyReason::kNoPageFile, "no_page_file", "The system refused a memfd, or has no /proc"},
}};
// clang-format on

static_assert(
    [] {
      for (size_t i = 0; i < kCopyReasons; ++i) {
        if (kCopyReasonTable[i].reason != static_cast<CopyReason>(i)) return false;
      }
      return true;
    }(),
    "the table has a row for each reason, in order");

}  // namespace urnic::abi
