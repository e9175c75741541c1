// Which of the program's descriptors lead to emulated files. A file lives for as long as any
// descriptor leads to it, or any call on it is under way.
//
// Every call on any descriptor comes through here, so each function returns quickly for a
// descriptor that is not emulated, and keeps errno.
#pragma once

#include <memory>

#include "abi/fd.h"
#include "provider/files/emulated_file.h"

namespace urnic::provider {

struct OpenedFile {
  std::shared_ptr<EmulatedFile> file;
  abi::Fd fd;
};

/// Gives the descriptor to the program. Throws EMFILE if its number is too high to keep track of.
int install_file(OpenedFile opened);

/// Null unless `fd` leads to an emulated file.
std::shared_ptr<EmulatedFile> find_file(int fd);

/// Records that `copy` has just been duplicated from `original`, replacing whatever it was before.
void note_copy(int original, int copy);

/// Records that the descriptors from `first` to `last` may just have been closed.
void note_closed(unsigned first, unsigned last);

}  // namespace urnic::provider
