// Telling Valgrind and AddressSanitizer about the program's memory. Without such a tool, each
// function does next to nothing. None allocates, so all may be called from within the allocator.
#pragma once

#include <cstddef>

#include "provider/bare/range.h"

namespace urnic::provider::tools {

bool is_under_valgrind();
bool is_under_tsan();
/// Whether the program has the runtime of ASan or TSan, which is then its allocator.
bool is_under_sanitizer();

/// Has the tool stop at any access to the bytes. It does nothing and returns false if there is no
/// such tool, or if the tool forbids some of the bytes already.
bool forbid_access(Range bytes);
/// Undoes forbid_access(). The bytes then count as initialised.
void allow_access(Range bytes);
/// Has Valgrind count as initialised those of the bytes that it does not forbid.
void mark_initialised(Range bytes);
/// Has Valgrind report any use of the bytes' values. It does nothing if some are forbidden.
void mark_uninitialised(Range bytes);
/// Whether Valgrind would report an access to any of the bytes, as it does once they are freed.
bool is_forbidden_by_valgrind(Range bytes);

/// While one exists, Valgrind reports no error of this thread.
struct MutedValgrind {
  MutedValgrind();
  MutedValgrind(const MutedValgrind&) = delete;
  MutedValgrind& operator=(const MutedValgrind&) = delete;
  ~MutedValgrind();
};

/// Has Valgrind translate the code anew, which it otherwise does only for code outside files.
void note_changed_code(Range code);
/// For a descriptor that a bare system call is about to close. TSan would otherwise see a race
/// with the thread that next gets its number.
void note_bare_close(int fd);

// These stand for the NIC's accesses, which no tool sees or judges. What they write counts as
// initialised, and is not made accessible.

void copy_unseen(void* destination, const void* source, size_t length);
bool are_equal_unseen(const void* first, const void* second, size_t length);

/// Has a sanitizer's allocator call these for each block. False if there is no sanitizer.
bool watch_sanitizer_heap(void (*allocated)(Range block), void (*freed)(Range block));

}  // namespace urnic::provider::tools
