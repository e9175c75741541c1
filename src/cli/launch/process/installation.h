// Finds urnic's other parts relative to this program, in an installed prefix or a build tree.
#pragma once

#include <filesystem>

namespace urnic::cli {

inline constexpr const char* kShimName = "liburnic.so.0";
inline constexpr const char* kHeapHooksName = "liburnic-heap.so";

/// Each gives an absolute path, or throws abi::Error.
std::filesystem::path find_self();
std::filesystem::path find_daemon();
std::filesystem::path find_shim();
std::filesystem::path find_heap_hooks();

}  // namespace urnic::cli
