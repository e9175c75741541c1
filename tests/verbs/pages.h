// A mapping for a test to register.
#pragma once

#include <sys/mman.h>

#include "verbs/fixture.h"

namespace urnic::verbs {

class Pages {
 public:
  static constexpr uint32_t kUsualSize = 65536;

  explicit Pages(size_t size = kUsualSize, int file = -1)
      : size_(size),
        start_(::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED, file,
                      0)) {
    if (start_ == MAP_FAILED) must(errno);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { ::munmap(start_, size_); }

  [[nodiscard]] uint8_t* data() const { return static_cast<uint8_t*>(start_); }
  [[nodiscard]] Bytes bytes() const { return {data(), data() + size_}; }
  void protect(int rights) const { ASSERT_EQ(::mprotect(start_, size_, rights), 0); }
  /// Like unmapping, but nothing else can come to be mapped at the address.
  void discard() const {
    ASSERT_EQ(::mmap(start_, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
              start_);
  }

 private:
  size_t size_;
  void* start_;
};

}  // namespace urnic::verbs
