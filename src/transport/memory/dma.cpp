#include "transport/memory/dma.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <climits>
#include <cstring>
#include <utility>

namespace urnic::transport {
namespace {

constexpr uint32_t kTailBytes = 8;
/// Up to this size, a copy costs little more than its setting up.
constexpr uint32_t kSmallBytes = 256;
constexpr size_t kBounceBytes = 8192;
/// One for each packet of a burst.
constexpr size_t kUsualFailures = 64;
constexpr size_t kMaxHeldWords = 64;

void copy_directly(Direction direction, uint8_t* memory, uint8_t* local, size_t length) {
  if (direction == Direction::kToProgram) return store_in_order(memory, local, length);
  std::memcpy(local, memory, length);
}

/// The last bytes of a message get a copy of their own. The stores of one string copy may land in
/// any order, but those of two copies do not mix.
uint32_t tail_bytes(uint32_t length, bool ends_message) {
  return ends_message ? std::min(kTailBytes, length) : 0;
}

inline void store_body_and_tail(uint8_t* destination, const uint8_t* source, uint32_t length,
                                uint32_t tail) {
  const uint32_t body = length - tail;
  if (body != 0) store_in_order(destination, source, body);
  if (tail != 0) store_in_order(destination + body, source + body, tail);
}

/// The size of the largest aligned word at the start of a range that is not empty.
uint32_t first_word_bytes(uint64_t address, uint64_t length) {
  return 1U << std::countr_zero(address | std::bit_floor(length) | kTailBytes);
}

/// Release: a program that sees the word also sees the words before it.
template <typename Word>
void store_word(uint8_t* destination, const uint8_t* source) {
  Word word = 0;
  std::memcpy(&word, source, sizeof(word));
  std::atomic_ref(*reinterpret_cast<Word*>(destination)).store(word, std::memory_order_release);
}

void store_words(uint8_t* destination, const uint8_t* source, size_t length) {
  for (size_t done = 0, size = 0; done < length; done += size) {
    size = first_word_bytes(reinterpret_cast<uintptr_t>(destination + done), length - done);
    switch (size) {
      case sizeof(uint8_t): store_word<uint8_t>(destination + done, source + done); break;
      case sizeof(uint16_t): store_word<uint16_t>(destination + done, source + done); break;
      case sizeof(uint32_t): store_word<uint32_t>(destination + done, source + done); break;
      default: store_word<uint64_t>(destination + done, source + done);
    }
  }
}

}  // namespace

/// memcpy() may store a byte twice, and the second store could undo the answer of a program that
/// saw the first, so what a program may poll on is stored once.
void store_in_order(uint8_t* destination, const uint8_t* source, size_t length) {
  // Orders every earlier access to a program's memory before these stores. It pairs with the
  // acquiring load, or the barrier, of a program that polls on them.
  std::atomic_thread_fence(std::memory_order_release);
  if (kCopiesLandInOrder && length == kTailBytes) {
    std::memmove(destination, source, kTailBytes);
  } else if (length > kTailBytes) {
    // A lent payload may overlap its destination.
    std::memmove(destination, source, length);
  } else {
    store_words(destination, source, length);
  }
}

size_t DmaQueue::copy_in_space(AddressSpace& space, Direction direction,
                               std::span<const iovec> local, std::span<const iovec> program) {
  const MayBlock call(watch_);
  return space.copy(direction, local, program);
}

bool DmaQueue::program_has_ended(const AddressSpace& space) {
  const MayBlock call(watch_);
  return space.has_ended();
}

std::unique_lock<std::mutex> DmaQueue::lock_word(const Extent& word) {
  // A word has the same offset in its page in every program that maps it.
  constexpr size_t kPageBytes = 4096;
  static std::array<std::mutex, kPageBytes / sizeof(uint64_t)> locks;
  // The wait for a page that is absent should not be made under the lock.
  if (uint64_t unused = 0; word.direct == nullptr) copy_word(word, Direction::kFromProgram, unused);
  std::unique_lock lock(locks[word.address % kPageBytes / sizeof(uint64_t)], std::try_to_lock);
  if (!lock) {
    const MayBlock call(watch_);
    lock.lock();
  }
  return lock;
}

bool DmaQueue::copy_word(const Extent& extent, Direction direction, uint64_t& word) {
  auto* const bytes = reinterpret_cast<uint8_t*>(&word);
  if (extent.direct != nullptr) {
    copy_directly(direction, extent.direct, bytes, sizeof(word));
    return true;
  }
  for (uint32_t done = 0; done < sizeof(word);) {
    const ExtentMap::Piece piece =
        extent.map->first_piece(*extent.space, extent.address + done, sizeof(word) - done);
    const iovec local{bytes + done, piece.length};
    const iovec program{reinterpret_cast<void*>(piece.source), piece.length};
    if (piece.is_direct()) {
      copy_directly(direction, piece.memory(), bytes + done, piece.length);
    } else if (copy_in_space(*piece.space, direction, {&local, 1}, {&program, 1}) != piece.length) {
      return false;
    }
    done += piece.length;
  }
  return true;
}

uint32_t DmaQueue::inspect(const Extent& source, uint8_t* destination) {
  for (uint32_t done = 0; done < source.length;) {
    const ExtentMap::Piece piece =
        source.map->first_piece(*source.space, source.address + done, source.length - done);
    const iovec local{destination + done, piece.length};
    const iovec program{reinterpret_cast<void*>(piece.source), piece.length};
    if (piece.is_direct()) {
      std::memcpy(destination + done, piece.memory(), piece.length);
    } else if (const size_t copied =
                   copy_in_space(*piece.space, Direction::kFromProgram, {&local, 1}, {&program, 1});
               copied != piece.length) {
      return done + copied;
    }
    done += piece.length;
  }
  return source.length;
}

DmaQueue::DmaQueue(Counters& counters, BlockingWatch* watch) : counters_(&counters), watch_(watch) {
  held_.reserve(kMaxHeldWords);
  copies_.reserve(IOV_MAX);
  local_.reserve(IOV_MAX);
  program_.reserve(IOV_MAX);
  bounced_.reserve(IOV_MAX);
  bounce_buffer_.resize(kBounceBytes);
  failures_.reserve(kUsualFailures);
}

void DmaQueue::read(const Extent& source, uint8_t* destination, const Origin& origin) {
  if (can_read_now(source)) {
    std::memcpy(destination, source.direct, source.length);
    counters_->add(Counter::kDmaReadShared, source.length);
  } else if (source.space == nullptr) {
    std::memset(destination, 0, source.length);
  } else {
    for (uint32_t done = 0; done < source.length;) {
      const ExtentMap::Piece piece =
          source.map->first_piece(*source.space, source.address + done, source.length - done);
      count(piece, Direction::kFromProgram);
      enqueue(piece, destination + done, Direction::kFromProgram, origin);
      done += piece.length;
    }
  }
}

const uint8_t* DmaQueue::source_for(const wire::RocePacket& packet,
                                    std::span<const Extent> destinations) const {
  const uint8_t* room = packet.payload_room();
  if (packet.payload.data() == room) return room;
  const auto is_direct = [](const Extent& extent) { return extent.direct != nullptr; };
  if (is_settled() && std::ranges::all_of(destinations, is_direct)) return packet.payload.data();
  std::memcpy(const_cast<uint8_t*>(room), packet.payload.data(), packet.payload.size());
  return room;
}

bool DmaQueue::try_write(const Extent& destination, const uint8_t* source, bool ends_message) {
  uint8_t* const memory = destination.direct;
  const uint32_t length = destination.length;
  next_landing_ = memory != nullptr && !ends_message ? memory + length : nullptr;
  if (small_count_ != 0) store_small_writes();
  if (memory == nullptr || !is_settled()) return false;
  counters_->add(Counter::kDmaWriteShared, length);
  store_body_and_tail(memory, source, length, tail_bytes(length, ends_message));
  return true;
}

bool DmaQueue::try_write_small(const Extent& destination, const uint8_t* source) {
  if (destination.direct == nullptr || destination.length > kSmallBytes || !is_settled()) {
    return false;
  }
  if (small_count_ == small_writes_.size()) store_small_writes();
  small_writes_[small_count_++] = {destination.direct, source, destination.length};
  counters_->add(Counter::kDmaWriteShared, destination.length);
  return true;
}

[[gnu::noinline]] void DmaQueue::store_small_writes() {
  for (const SmallWrite& write : std::span(small_writes_).first(std::exchange(small_count_, 0))) {
    store_body_and_tail(write.destination, write.source, write.length,
                        tail_bytes(write.length, true));
  }
}

void DmaQueue::write(const Extent& destination, const uint8_t* source, const Origin& origin,
                     bool ends_message) {
  if (destination.space == nullptr || try_write(destination, source, ends_message)) return;
  const uint32_t body = destination.length - tail_bytes(destination.length, ends_message);
  for (uint32_t done = 0; done < destination.length;) {
    const uint64_t address = destination.address + done;
    uint32_t most = destination.length - done;
    // Within a range the kernel has no barrier, so each word of the tail is a range of its own.
    const bool starts_range = !kCopiesLandInOrder && done >= body;
    if (!kCopiesLandInOrder) most = starts_range ? first_word_bytes(address, most) : body - done;
    const ExtentMap::Piece piece = destination.map->first_piece(*destination.space, address, most);
    count(piece, Direction::kToProgram);
    const uint32_t end = done + piece.length;
    const uint32_t tail = done < body && end > body ? end - body : 0;
    if (piece.is_direct() && is_settled()) {
      store_body_and_tail(piece.memory(), source + done, piece.length, tail);
    } else {
      Copy& copy =
          enqueue(piece, const_cast<uint8_t*>(source + done), Direction::kToProgram, origin);
      copy.tail_bytes = tail;
      copy.starts_range = starts_range;
    }
    done = end;
  }
}

[[gnu::always_inline]] inline DmaQueue::Copy& DmaQueue::enqueue(const ExtentMap::Piece& piece,
                                                                uint8_t* local, Direction direction,
                                                                const Origin& origin) {
  // A packet may be in any number of extents, and the queue must not grow.
  if (copies_.size() == IOV_MAX) make_copies();
  has_writes_ |= direction == Direction::kToProgram;
  // Member by member, since a copy of the whole would have to wait for the caller's small stores.
  Copy& copy = copies_.emplace_back();
  copy.piece.space = piece.space;
  copy.piece.source = piece.source;
  copy.piece.address = piece.address;
  copy.piece.length = piece.length;
  copy.piece.kind = piece.kind;
  copy.local = local;
  copy.direction = direction;
  copy.origin.qp = origin.qp;
  copy.origin.role = origin.role;
  copy.origin.marker = origin.marker;
  copy.origin.completions_before = origin.completions_before;
  copy.origin.frame = origin.frame;
  return copy;
}

void DmaQueue::count(const ExtentMap::Piece& piece, Direction direction) {
  const bool writes = direction == Direction::kToProgram;
  if (piece.kind == ExtentKind::kShared) {
    counters_->add(writes ? Counter::kDmaWriteShared : Counter::kDmaReadShared, piece.length);
  } else if (piece.kind == ExtentKind::kCopied) {
    counters_->add(writes ? Counter::kDmaWriteCopied : Counter::kDmaReadCopied, piece.length);
  }
}

void DmaQueue::scatter(std::span<const Extent> destinations, const uint8_t* source,
                       const Origin& origin, bool ends_message) {
  for (const Extent& extent : destinations) {
    write(extent, source, origin, ends_message && &extent == &destinations.back());
    source += extent.length;
  }
}

void DmaQueue::pass_over(std::span<const Extent> destinations, const uint8_t* source,
                         const Origin& origin) {
  for (const Extent& extent : destinations) {
    for (uint32_t done = 0; extent.space != nullptr && done < extent.length;) {
      const ExtentMap::Piece piece =
          extent.map->first_piece(*extent.space, extent.address + done, extent.length - done);
      count(piece, Direction::kToProgram);
      if (piece.kind == ExtentKind::kLost) {
        enqueue(piece, const_cast<uint8_t*>(source + done), Direction::kToProgram, origin);
      }
      done += piece.length;
    }
    source += extent.length;
  }
}

const uint8_t* DmaQueue::hold(uint64_t word) {
  if (held_.size() == kMaxHeldWords) flush();
  return reinterpret_cast<const uint8_t*>(&held_.emplace_back(word));
}

void DmaQueue::flush() {
  make_copies();
  held_.clear();
}

[[gnu::noinline]] void DmaQueue::make_copies() {
  store_small_writes();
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

/// The kernel takes longer over a range than over its first few hundred bytes, so small reads of
/// adjacent bytes share a range of the bounce buffer. Writes cannot, as their tails must be apart.
void DmaQueue::add_local_ranges(const Copy& copy, bool continues_range) {
  const uint32_t length = copy.piece.length;
  if (copy.direction == Direction::kToProgram || length > kSmallBytes ||
      length > bounce_buffer_.size() - bounced_bytes_) {
    const uint32_t body = length - copy.tail_bytes;
    local_.push_back({copy.local, body});
    if (body != length) local_.push_back({copy.local + body, copy.tail_bytes});
    return;
  }
  uint8_t* place = &bounce_buffer_[bounced_bytes_];
  if (continues_range &&
      static_cast<uint8_t*>(local_.back().iov_base) + local_.back().iov_len == place) {
    local_.back().iov_len += length;
  } else {
    local_.push_back({place, length});
  }
  bounced_.push_back({copy.local, length});
  bounced_bytes_ += length;
}

/// Makes the copies from `first` on that can share a call, and returns the index after them.
size_t DmaQueue::flush_run(size_t first) {
  if (const Copy& copy = copies_[first]; copy.piece.is_direct()) {
    if (copy.direction == Direction::kToProgram) {
      store_body_and_tail(copy.piece.memory(), copy.local, copy.piece.length, copy.tail_bytes);
    } else {
      std::memcpy(copy.local, copy.piece.memory(), copy.piece.length);
    }
    return first + 1;
  }

  AddressSpace* space = copies_[first].piece.space;
  const Direction direction = copies_[first].direction;
  local_.clear();
  bounced_.clear();
  bounced_bytes_ = 0;
  program_.clear();
  size_t end = first;
  for (uint64_t previous_end = 0; end < copies_.size(); ++end) {
    const Copy& copy = copies_[end];
    const ExtentMap::Piece& piece = copy.piece;
    if (piece.space != space || copy.direction != direction || local_.size() + 2 > IOV_MAX) break;
    // The kernel pins pages range by range, so adjacent ranges are much cheaper as one.
    const bool continues_range = end != first && piece.source == previous_end && !copy.starts_range;
    add_local_ranges(copy, continues_range);
    if (continues_range) {
      program_.back().iov_len += piece.length;
    } else {
      program_.push_back({reinterpret_cast<void*>(piece.source), piece.length});
    }
    previous_end = piece.source + piece.length;
  }

  size_t copied = copy_in_space(*space, direction, local_, program_);
  const uint8_t* bounce = bounce_buffer_.data();
  for (const iovec& range : bounced_) {
    std::memcpy(range.iov_base, std::exchange(bounce, bounce + range.iov_len), range.iov_len);
  }
  size_t index = first;
  for (; index < end && copied >= copies_[index].piece.length; ++index) {
    copied -= copies_[index].piece.length;
  }
  if (index == end) return end;

  const bool has_ended = program_has_ended(*space);
  const ExtentMap::Piece& failed = copies_[index].piece;
  failures_.push_back(
      {copies_[index].origin, failed.address, failed.length, has_ended, failed.kind});
  drop_skipped(index);
  return index;
}

}  // namespace urnic::transport
