// The commands behind the devices' entries under /sys and /dev.
#pragma once

#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <string>
#include <vector>

#include "abi/commands.h"
#include "abi/device_numbers.h"

namespace urnic::abi {

/// Every entry is one of these or is under one. The kernel may have the same directories.
inline constexpr std::array<std::string_view, 7> kSysfsRoots{"/dev/infiniband",
                                                             "/sys/class/infiniband",
                                                             "/sys/class/infiniband_mad",
                                                             "/sys/class/infiniband_verbs",
                                                             "/sys/class/misc/rdma_cm",
                                                             "/sys/devices/urnic",
                                                             "/sys/devices/virtual/misc/rdma_cm"};

enum class FileKind : char {
  kMissing = '\0',
  kUnderFile = '!',  ///< the path goes on past something that is not a directory
  kFile = 'f',
  kUnreadable = 'u',  ///< a file that opens, but whose reads fail
  kDirectory = 'd',
  kDevice = 'c',
  kLink = 'l',
};

/// Follows a path through the devices' entries and the directories above them, as the kernel would.
struct LookUpFile {
  static constexpr Op kOp = Op::kLookUpFile;
  using Path = std::array<char, 512>;
  enum Option : uint32_t {
    kFollowLink = 1,  ///< also when it is the path's last name
    kRead = 2,        ///< make a file's content, which interrupts the lcores
  };
  struct Reply {
    FileKind kind;
    NodeNumber node;
    /// With no link, "." or "..". If a name is missing, the rest of the path follows unchanged.
    Path path;
    uint32_t size;
    /// A file's content or a link's target. For a directory, a line for each entry with its kind
    /// and its name.
    std::array<char, 8192> text;
  };
  Path path;  ///< absolute
  uint32_t options;
};

struct ListedFile {
  FileKind kind;
  std::string name;
};

/// Takes a directory's text apart.
inline std::vector<ListedFile> listed_in(std::string_view text) {
  std::vector<ListedFile> files;
  for (size_t end = 0; (end = text.find('\n', 1)) != std::string_view::npos;) {
    files.push_back({static_cast<FileKind>(text[0]), std::string(text.substr(1, end - 1))});
    text.remove_prefix(end + 1);
  }
  return files;
}

constexpr mode_t mode_of(FileKind kind) {
  switch (kind) {
    case FileKind::kDirectory: return S_IFDIR | 0755;
    case FileKind::kDevice: return S_IFCHR | 0666;
    case FileKind::kLink: return S_IFLNK | 0777;
    default: return S_IFREG | 0444;
  }
}

/// What stat() says of an entry, but for its inode.
inline struct stat status_of(FileKind kind, NodeNumber node) {
  constexpr off_t kSysfsFileBytes = 4096;
  struct stat result{};
  result.st_mode = mode_of(kind);
  result.st_nlink = 1;
  result.st_blksize = kSysfsFileBytes;
  if (S_ISREG(result.st_mode)) result.st_size = kSysfsFileBytes;
  // cp would take a file without blocks for a sparse one, and pad its copy to that size.
  result.st_blocks = result.st_size / S_BLKSIZE;
  result.st_rdev = makedev(node.major_number, node.minor_number);
  return result;
}

}  // namespace urnic::abi
