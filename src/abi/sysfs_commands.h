// The commands behind the devices' entries under /sys and /dev.
#pragma once

#include "abi/commands.h"

namespace urnic::abi {

enum class FileKind : uint32_t {
  kMissing,
  kFile,
  kUnreadable,  ///< a file that opens, but whose reads fail
  kDirectory,
  kDevice,
};

/// Describes what the kernel would have at a path under /sys/class or /dev/infiniband.
struct LookUpFile {
  static constexpr Op kOp = Op::kLookUpFile;
  struct Reply {
    FileKind kind;
    uint32_t size;
    std::array<char, 8192> text;  ///< a file's content, or a directory's names, one on each line
  };
  std::array<char, 240> path;  ///< absolute, with no ".", ".." or spare slash
};

}  // namespace urnic::abi
