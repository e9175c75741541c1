#include "transport/dma.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>

namespace urnic::transport {
namespace {

constexpr uint32_t kTailBytes = 8;
/// One for each packet of a burst.
constexpr size_t kUsualFailures = 64;

/// Lands after every earlier store. memcpy() may store a byte twice, and the second store could
/// undo the answer of a program that saw the first, so what a program may poll on is stored once.
void store_in_order(uint8_t* destination, const uint8_t* source, uint32_t length) {
  std::atomic_thread_fence(std::memory_order_release);
  if (length == kTailBytes) {
    std::memcpy(destination, source, kTailBytes);
  } else if (length > kTailBytes) {
    std::memcpy(destination, source, length);
  } else {
    for (uint32_t i = 0; i < length; ++i) {
      std::atomic_ref(destination[i]).store(source[i], std::memory_order_release);
    }
  }
}

}  // namespace

bool Extent::copy_word(Direction direction, uint64_t& word) const {
  if (direct == nullptr) return space->copy_word(direction, address, word);
  if (direction == Direction::kFromProgram) {
    std::memcpy(&word, direct, sizeof(word));
  } else {
    store_in_order(direct, reinterpret_cast<const uint8_t*>(&word), sizeof(word));
  }
  return true;
}

DmaQueue::DmaQueue() {
  copies_.reserve(IOV_MAX);
  local_.reserve(IOV_MAX);
  program_.reserve(IOV_MAX);
  failures_.reserve(kUsualFailures);
}

void DmaQueue::read(const Extent& source, uint8_t* destination, const Origin& origin) {
  if (can_read_now(source)) {
    std::memcpy(destination, source.direct, source.length);
  } else if (source.space == nullptr) {
    std::memset(destination, 0, source.length);
  } else if (source.length != 0) {
    copies_.push_back({source.space, source.address, source.direct, destination, source.length,
                       Direction::kFromProgram, origin});
  }
}

void DmaQueue::write(const Extent& destination, const uint8_t* source, const Origin& origin,
                     bool ends_message) {
  if (destination.space == nullptr) return;
  const bool goes_on = destination.direct != nullptr && !ends_message;
  next_landing_ = goes_on ? destination.direct + destination.length : nullptr;
  const auto queue = [&](uint32_t offset, uint32_t length) {
    if (length == 0) return;
    uint8_t* direct = destination.direct != nullptr ? destination.direct + offset : nullptr;
    if (direct != nullptr && is_settled()) return store_in_order(direct, source + offset, length);
    has_writes_ = true;
    copies_.push_back({destination.space, destination.address + offset, direct,
                       const_cast<uint8_t*>(source) + offset, length, Direction::kToProgram,
                       origin});
  };
  // The stores of one string copy may land in any order, but those of two copies do not mix.
  const uint32_t tail = ends_message ? std::min(kTailBytes, destination.length) : 0;
  queue(0, destination.length - tail);
  queue(destination.length - tail, tail);
}

void DmaQueue::scatter(std::span<const Extent> destinations, const uint8_t* source,
                       const Origin& origin, bool ends_message) {
  for (const Extent& extent : destinations) {
    write(extent, source, origin, ends_message && &extent == &destinations.back());
    source += extent.length;
  }
}

const uint8_t* DmaQueue::hold(uint64_t word) {
  if (held_count_ == held_.size()) flush();
  held_[held_count_] = word;
  return reinterpret_cast<const uint8_t*>(&held_[held_count_++]);
}

void DmaQueue::flush() {
  held_count_ = 0;
  if (!failures_.empty()) drop_skipped(0);
  for (size_t next = 0; next < copies_.size();) next = flush_run(next);
  copies_.clear();
  has_writes_ = false;
}

bool DmaQueue::skips(const Origin& origin) const {
  return std::ranges::any_of(failures_, [&](const Origin& failed) {
    return failed.qp == origin.qp && failed.is_responder() == origin.is_responder();
  });
}

void DmaQueue::drop_skipped(size_t first) {
  copies_.erase(std::remove_if(copies_.begin() + static_cast<ptrdiff_t>(first), copies_.end(),
                               [&](const Copy& copy) { return skips(copy.origin); }),
                copies_.end());
}

/// Makes the copies from `first` on that can share a call, and returns the index after them.
size_t DmaQueue::flush_run(size_t first) {
  if (const Copy& copy = copies_[first]; copy.direct != nullptr) {
    if (copy.direction == Direction::kToProgram) {
      store_in_order(copy.direct, copy.local, copy.length);
    } else {
      std::memcpy(copy.local, copy.direct, copy.length);
    }
    return first + 1;
  }

  AddressSpace* space = copies_[first].space;
  const Direction direction = copies_[first].direction;
  local_.clear();
  program_.clear();
  size_t end = first;
  for (uint64_t previous_end = 0; end < copies_.size() && local_.size() < IOV_MAX; ++end) {
    const Copy& copy = copies_[end];
    if (copy.space != space || copy.direction != direction || copy.direct != nullptr) break;
    local_.push_back({copy.local, copy.length});
    // The kernel pins pages range by range, so adjacent ranges are much cheaper as one.
    if (end != first && copy.address == previous_end) {
      program_.back().iov_len += copy.length;
    } else {
      program_.push_back({reinterpret_cast<void*>(copy.address), copy.length});
    }
    previous_end = copy.address + copy.length;
  }

  size_t copied = space->copy(direction, local_, program_);
  size_t index = first;
  for (; index < end && copied >= copies_[index].length; ++index) copied -= copies_[index].length;
  if (index == end) return end;

  const Copy& failed = copies_[index];
  failures_.push_back({failed.origin, failed.address, failed.length, space->has_ended()});
  drop_skipped(index);
  return index;
}

}  // namespace urnic::transport
