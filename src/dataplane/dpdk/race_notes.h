// Tells ThreadSanitizer of the order that DPDK or a program keeps where it cannot see. In any other
// build these do nothing.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>

extern "C" void AnnotateBenignRaceSized(const char* file, int line, void* start, size_t bytes,
                                        const char* why);
#endif

namespace urnic::dataplane {

/// All that this thread has done comes before a later note_taken() of the same object.
inline void note_given([[maybe_unused]] void* object) {
#ifdef __SANITIZE_THREAD__
  __tsan_release(object);
#endif
}

inline void note_taken([[maybe_unused]] void* object) {
#ifdef __SANITIZE_THREAD__
  __tsan_acquire(object);
#endif
}

inline void note_ordered_elsewhere([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef __SANITIZE_THREAD__
  AnnotateBenignRaceSized(__FILE__, __LINE__, start, bytes, "ordered elsewhere");
#endif
}

}  // namespace urnic::dataplane
