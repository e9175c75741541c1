#include "transport/check/shadowed_buffer.h"

#include <algorithm>
#include <cstring>

#include "transport/engine.h"

namespace urnic::transport {
namespace {

/// Copied memory is compared for so many packets at once, since each read is a system call, and
/// must follow another that makes the queued writes.
constexpr uint32_t kPacketsComparedAhead = 8;
constexpr uint32_t kComparedAtOnceBytes = 32768;

/// How a buffer differs from its shadow.
struct ShadowDifference {
  void add(const Shadow& shadow, uint64_t offset, wire::Bytes buffer) {
    const uint8_t* expected = shadow.bytes + offset;
    if (std::memcmp(expected, buffer.data(), buffer.size()) == 0) return;
    for (size_t i = 0; i < buffer.size(); ++i) {
      const uint8_t wanted = expected[i];
      const uint8_t found = buffer[i];
      if (wanted == found || count++ != 0) continue;
      first = offset + i;
      expected_byte = wanted;
      found_byte = found;
    }
  }

  void record_in(abi::ShadowHeader& header) const {
    if (count == 0) return;
    if (header.changed_bytes == 0) {
      header.first_changed = first;
      header.expected_byte = expected_byte;
      header.found_byte = found_byte;
    }
    header.changed_bytes += count;
  }

  uint32_t count = 0;
  uint32_t first = 0;
  uint8_t expected_byte = 0;
  uint8_t found_byte = 0;
};

/// Bytes that cannot be read make no difference.
[[gnu::noinline]] void compare_by_copying(DmaQueue& dma, const Extent& extent, const Shadow& shadow,
                                          uint64_t offset, ShadowDifference& difference) {
  // On the stack, which stays this thread's if the read stalls.
  std::array<uint8_t, kComparedAtOnceBytes> copy;  // NOLINT(*-member-init)
  for (uint32_t done = 0; done < extent.length; done += copy.size()) {
    const Extent part = extent.part(done, std::min<uint32_t>(copy.size(), extent.length - done));
    difference.add(shadow, offset + done, {copy.data(), dma.inspect(part, copy.data())});
  }
}

ShadowDifference compare_with_shadow(DmaQueue& dma, std::span<const Extent> extents,
                                     const Shadow& shadow, uint64_t offset) {
  ShadowDifference difference;
  for (const Extent& extent : extents) {
    if (extent.direct != nullptr) {
      difference.add(shadow, offset, {extent.direct, extent.length});
    } else if (extent.space != nullptr) {
      compare_by_copying(dma, extent, shadow, offset, difference);
    }
    offset += extent.length;
  }
  return difference;
}

/// Records how the bytes that the piece is about to replace differ from the shadow. Returns the
/// offset up to which the buffer is known to have no difference, or else 0.
uint64_t record_changes(Engine& engine, const ShadowedBuffer& buffer, const Shadow& shadow,
                        const ShadowedBuffer::Piece& piece) {
  DmaQueue& dma = engine.dma();
  // What was compared ahead holds only while the piece before this one is the newest in the queue.
  if (dma.newest_write_ends_at(shadow.bytes + piece.offset) &&
      piece.offset + piece.bytes.size() <= engine.shadow_matches_until()) {
    return engine.shadow_matches_until();
  }
  dma.flush();
  if (!piece.ends_message && piece.destinations.back().direct == nullptr) {
    uint64_t capacity = 0;
    for (const ibv_sge& sge : buffer.list) capacity += sge.length;
    const uint64_t end = std::min(
        {piece.offset + kPacketsComparedAhead * piece.bytes.size(), capacity, shadow.room});
    Extents ahead;
    if (engine.keys().resolve_local(buffer.pd, buffer.list, piece.offset, end - piece.offset,
                                    IBV_ACCESS_LOCAL_WRITE, ahead) &&
        compare_with_shadow(dma, ahead.all(), shadow, piece.offset).count == 0) {
      return end;
    }
  }
  compare_with_shadow(dma, piece.destinations, shadow, piece.offset).record_in(*shadow.header);
  return 0;
}

}  // namespace

bool ShadowedBuffer::place(Engine& engine, const Piece& piece) const {
  const std::optional<Shadow> shadow =
      check != nullptr ? check->find_shadow(position) : std::nullopt;
  const uint64_t end = piece.offset + piece.bytes.size();
  if (!shadow || piece.destinations.empty() || end > shadow->room) return false;
  abi::ShadowHeader& header = *shadow->header;
  DmaQueue& dma = engine.dma();
  const uint64_t matches_until =
      header.is_diverted.load() == 0 ? record_changes(engine, *this, *shadow, piece) : 0;
  engine.shadow_matches_until() = matches_until;
  // An earlier copy has failed, so the buffer will not get these bytes.
  if (dma.skips(piece.origin)) return true;

  uint8_t* const in_shadow = shadow->bytes + piece.offset;
  size_t done = 0;
  for (const Extent& extent : piece.destinations) {
    // The null region keeps nothing.
    if (extent.space != nullptr) std::memmove(in_shadow + done, &piece.bytes[done], extent.length);
    done += extent.length;
  }
  // It never goes back, since the shadow keeps the bytes of a UC message that was abandoned.
  header.placed.store(std::max<uint32_t>(header.placed.load(std::memory_order_relaxed), end));

  // The buffer is written from the shadow, because a lent payload may change between two reads.
  if (header.is_diverted.load() == 0) {
    dma.scatter(piece.destinations, in_shadow, piece.origin, piece.ends_message);
  } else {
    dma.pass_over(piece.destinations, in_shadow, piece.origin);
  }
  return true;
}

}  // namespace urnic::transport
