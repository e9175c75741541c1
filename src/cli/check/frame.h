// One line of a stack in a report.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace urnic::cli {

/// What is unknown is empty, or 0.
struct Frame {
  std::string module;
  uint64_t offset = 0;   ///< of the return address, as in the module's ELF file
  std::string function;  ///< demangled
  std::string file;
  int line = 0;
  bool is_inlined = false;  ///< into the next frame, which has the same offset
};

inline std::string_view base_name(std::string_view path) {
  return path.substr(path.rfind('/') + 1);
}

}  // namespace urnic::cli
