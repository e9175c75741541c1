// Copies of frames on their way from one thread to another, each with a note. Neither thread ever
// waits, and a slow reader keeps no packet buffer from anyone.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "abi/work_queue.h"
#include "wire/bytes.h"

namespace urnic::dataplane {

template <typename Note>
class FrameRing {
 public:
  struct alignas(uint64_t) Record {
    [[nodiscard]] wire::Bytes frame() const {
      return {reinterpret_cast<const uint8_t*>(this + 1), length};
    }

    Note note;
    uint16_t length;
  };

  /// `capacity` is a power of two. Its pages exist only once they have been used.
  explicit FrameRing(size_t capacity)
      : capacity_(capacity), bytes_(new uint8_t[capacity + kSlack]) {}

  // For the writer.

  /// False if there is no room. A frame that `is_optional` must also leave half of the ring free.
  bool push(const Note& note, wire::Bytes frame, bool is_optional = false) {
    const size_t start = written_.load(std::memory_order_relaxed);
    const size_t end = start + size_of(frame.size());
    // Acquire: pairs with the release in pop(), after the reader has finished with those bytes.
    if (end - read_.load(std::memory_order_acquire) > capacity_ >> (is_optional ? 1 : 0))
      return false;
    auto* record =
        new (&bytes_[start & (capacity_ - 1)]) Record{note, static_cast<uint16_t>(frame.size())};
    std::ranges::copy(frame, reinterpret_cast<uint8_t*>(record + 1));
    written_.store(end, std::memory_order_release);
    return true;
  }

  // For the reader.

  /// The oldest record, or null.
  [[nodiscard]] const Record* front() const {
    const size_t start = read_.load(std::memory_order_relaxed);
    // Acquire: pairs with the release in push(), which follows the writing of the record.
    if (start == written_.load(std::memory_order_acquire)) return nullptr;
    return reinterpret_cast<const Record*>(&bytes_[start & (capacity_ - 1)]);
  }
  /// Requires a record.
  void pop() {
    read_.store(read_.load(std::memory_order_relaxed) + size_of(front()->length),
                std::memory_order_release);
  }

 private:
  /// A record never wraps. One that starts near the end runs on into this many more bytes.
  static constexpr size_t kSlack = sizeof(Record) + UINT16_MAX + 1;

  static size_t size_of(size_t length) {
    return sizeof(Record) + length + -length % alignof(Record);
  }

  size_t capacity_;
  std::unique_ptr<uint8_t[]> bytes_;
  alignas(abi::kBlockBytes) std::atomic<size_t> written_ = 0;
  alignas(abi::kBlockBytes) std::atomic<size_t> read_ = 0;
};

}  // namespace urnic::dataplane
