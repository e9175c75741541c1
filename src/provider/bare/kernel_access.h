// The kernel and devices can write to a process's pages while all its threads sleep. A page that
// moved meanwhile would lose the store, and one that is pinned would be left behind for good.
#pragma once

#include <cstdint>

namespace urnic::provider {

/// Whether the process has an io_uring or AIO ring, pinned pages, a userfaultfd, or a device that
/// might pin pages. True if that cannot be told. One thread may call it at a time.
///
/// `page_file_bytes` is how much of the page file is mapped. With it, a move of pages is not taken
/// for a new mapping of the program's. A wrong value costs a reading of the whole memory map.
bool kernel_may_use_pages(uint64_t page_file_bytes = 0);

/// Whether a descriptor has O_DIRECT, with which a running thread's read pins its buffer.
bool has_direct_io_descriptor();

/// The program has made a userfaultfd, which it may hand to another process and close.
void note_userfaultfd();

}  // namespace urnic::provider
