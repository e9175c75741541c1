#include "provider/check/requests/contents.h"

#include <sys/uio.h>

#include "provider/tools/marks.h"

namespace urnic::provider::check {
namespace {

constexpr uint32_t kChunkBytes = 4096;
/// Fewer bytes of the pattern beside changed ones are taken for a part of what was written there.
constexpr uint32_t kShortestPatternBytes = 8;
using Chunk = std::array<uint8_t, kChunkBytes>;

constexpr Chunk kPatternChunk = [] {
  Chunk chunk{};
  chunk.fill(Contents::kPattern);
  return chunk;
}();

uint8_t* memory_of(const Buffer& buffer) { return reinterpret_cast<uint8_t*>(buffer.bytes.start); }

/// Calls `visit` with the offset and the length of each chunk of the buffer.
template <typename Visit>
void for_each_chunk(const Buffer& buffer, const Visit& visit) {
  for (uint64_t offset = 0; offset < buffer.bytes.length(); offset += kChunkBytes)
    visit(offset, std::min<uint64_t>(kChunkBytes, buffer.bytes.length() - offset));
}

/// False if the bytes are not mapped, as those of an on-demand region need not be.
bool load_bytes(const Buffer& buffer, uint64_t offset, uint8_t* destination, uint64_t length) {
  if (!buffer.region->is_on_demand()) {
    tools::copy_unseen(destination, memory_of(buffer) + offset, length);
    return true;
  }
  const iovec local{destination, length};
  const iovec remote{memory_of(buffer) + offset, length};
  return bare_call(SYS_process_vm_readv, bare_call(SYS_getpid), &local, 1, &remote, 1, 0) ==
         static_cast<long>(length);
}

Kind kind_of_change(const Request& request) {
  if (!request.is_target) return Kind::kSendBufferChanged;
  return request.queue.is_send_queue ? Kind::kReadBufferWritten : Kind::kReceiveBufferWritten;
}

void allow_buffers(Request& request) {
  for (Buffer& buffer : request.buffers) {
    if (std::exchange(buffer.is_forbidden, false)) tools::allow_access(buffer.bytes);
  }
}

/// How many of the first bytes are the pattern.
uint64_t length_of_pattern(const uint8_t* memory, uint64_t length) {
  uint64_t done = 0;
  while (done < length) {
    const uint64_t chunk = std::min<uint64_t>(kChunkBytes, length - done);
    if (!tools::are_equal_unseen(memory + done, kPatternChunk.data(), chunk)) break;
    done += chunk;
  }
  while (done < length && memory[done] == Contents::kPattern) ++done;
  return done;
}

/// Takes the pattern out of a part of the buffer. Bytes that somebody has changed stay changed, and
/// it returns whether there were any.
bool remove_pattern(const Request& request, const Buffer& buffer, Range part) {
  if (part.is_empty()) return false;
  auto* const memory = reinterpret_cast<uint8_t*>(part.start);
  const uint8_t* const shadow =
      request.shadow.bytes() + buffer.offset + (part.start - buffer.bytes.start);
  bool has_changed = false;
  for (uint64_t done = 0; done < part.length();) {
    const uint64_t run = length_of_pattern(memory + done, part.length() - done);
    if (run >= kShortestPatternBytes || run == part.length())
      tools::copy_unseen(memory + done, shadow + done, run);
    for (done += run; done < part.length() && memory[done] != Contents::kPattern; ++done)
      has_changed = true;
  }
  return has_changed;
}

/// `written_length` is that of the WRITE with immediate data that has used the receive, if any.
/// Returns whether anything but that WRITE has changed the pattern.
bool end_diversion(Request& request, uint64_t written_length) {
  if (!std::exchange(request.is_diverted, false)) return false;
  abi::ShadowHeader& header = *request.shadow.header;
  const uint64_t start = header.written_address;
  const Range written{start, start == 0 ? 0 : start + written_length};
  bool has_changed = false;
  for (const Buffer& buffer : request.buffers) {
    const Range all = buffer.bytes;
    has_changed |= remove_pattern(request, buffer, {all.start, std::min(all.end, written.start)});
    has_changed |= remove_pattern(request, buffer, {std::max(all.start, written.end), all.end});
  }
  header.is_diverted.store(0);
  const uint32_t placed = header.placed.load();
  for (const Buffer& buffer : request.buffers) {
    if (buffer.offset >= placed) break;
    tools::copy_unseen(memory_of(buffer), request.shadow.bytes() + buffer.offset,
                       std::min<uint64_t>(buffer.bytes.length(), placed - buffer.offset));
  }
  return has_changed;
}

}  // namespace

struct Contents::Change {
  void add(uint32_t at, uint8_t expected_byte, uint8_t found_byte) {
    if (count++ == 0) *this = {1, at, at, expected_byte, found_byte};
    last = at;
  }

  uint32_t count = 0;
  // Offsets in the message.
  uint32_t first = 0;
  uint32_t last = 0;
  uint8_t expected = 0;
  uint8_t found = 0;
};

Contents::Contents(Findings& findings, bool marks_sources)
    : findings_(findings),
      marks_sources_(marks_sources),
      has_memory_tool_(tools::is_under_valgrind() || tools::is_under_sanitizer()) {}

void Contents::watch(Request& request, uint32_t length, bool diverts) const {
  ShadowPool& shadows = request.queue.device.shadows;
  const Shadow shadow = shadows.take(length);
  if (shadow.header == nullptr) return;
  for (const Buffer& buffer : request.buffers) {
    if (!load_bytes(buffer, 0, shadow.bytes() + buffer.offset, buffer.bytes.length()))
      return shadows.give_back(shadow);
  }
  // Neither tool can forbid writes alone, and a program may read what it is sending.
  bool forbids = has_memory_tool_ && (request.is_target || marks_sources_);
  // A program that is known to use these bytes would crash on the pattern, or be stopped.
  if ((diverts || forbids) &&
      findings_.would_suppress(kind_of_change(request), request.queue.qp_type, request.stack))
    diverts = forbids = false;
  request.shadow = shadow;
  request.is_watched = true;
  request.is_diverted = diverts;
  shadow.header->is_diverted.store(diverts ? 1 : 0, std::memory_order_relaxed);
  for (Buffer& buffer : request.buffers) {
    if (diverts) {
      for_each_chunk(buffer, [&](uint64_t offset, uint64_t bytes) {
        tools::copy_unseen(memory_of(buffer) + offset, kPatternChunk.data(), bytes);
      });
    }
    if (forbids) buffer.is_forbidden = tools::forbid_access(buffer.bytes);
  }
}

Contents::Change Contents::find_change(const Request& request) {
  Change change;
  for (const Buffer& buffer : request.buffers) {
    const uint8_t* const shadow = request.shadow.bytes() + buffer.offset;
    const bool is_mapped = !buffer.region->is_on_demand();
    if (is_mapped && !request.is_diverted &&
        tools::are_equal_unseen(memory_of(buffer), shadow, buffer.bytes.length())) {
      continue;
    }
    for_each_chunk(buffer, [&](uint64_t offset, uint64_t length) {
      const uint8_t* const expected = request.is_diverted ? kPatternChunk.data() : shadow + offset;
      if (is_mapped && tools::are_equal_unseen(memory_of(buffer) + offset, expected, length))
        return;
      Chunk found;
      if (!load_bytes(buffer, offset, found.data(), length) ||
          tools::are_equal_unseen(found.data(), expected, length)) {
        return;
      }
      for (uint32_t i = 0; i < length; ++i) {
        if (found[i] != expected[i]) change.add(buffer.offset + offset + i, expected[i], found[i]);
      }
    });
  }
  const abi::ShadowHeader& header = *request.shadow.header;
  if (change.count != 0 || header.changed_bytes == 0) return change;
  return {header.changed_bytes, header.first_changed, header.first_changed, header.expected_byte,
          header.found_byte};
}

void Contents::report(const Request& request, const Change& change, Place noticed) const {
  if (change.count == 0) return;
  const auto after = std::ranges::upper_bound(request.buffers, change.first, {}, &Buffer::offset);
  const Buffer& buffer = *std::prev(after);
  const uint64_t start = buffer.bytes.start + (change.first - buffer.offset);
  const Range bytes = Range{start, start + (change.last - change.first) + 1}.within(buffer.bytes);
  const Description finding{kind_of_change(request),
                            request.subject(bytes),
                            {request.place(), noticed, buffer.region->place()}};
  const char* const verb = request.is_target ? "written" : "changed";
  if (change.count == 1) {
    return findings_.report(
        finding,
        "the buffer of %s was %s before its completion: byte %u went from 0x%02x to 0x%02x",
        request.name, verb, change.first, change.expected, change.found);
  }
  findings_.report(finding,
                   "the buffer of %s was %s before its completion: %u bytes differ, of which the "
                   "first, byte %u, went from 0x%02x to 0x%02x",
                   request.name, verb, change.count, change.first, change.expected, change.found);
}

void Contents::verify(Request& request, Place noticed, const abi::Completion* completion) const {
  if (!request.is_watched) return;
  allow_buffers(request);
  // The receive of a WRITE with immediate data gets no bytes, and often names the WRITE's target.
  if (completion != nullptr && completion->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
    if (end_diversion(request, completion->byte_length)) {
      for (const Buffer& buffer : request.buffers) buffer.region->has_writes_into_receives = true;
    }
  } else {
    report(request, find_change(request), noticed);
  }
  stop(request);
}

void Contents::verify_outstanding(const Request& request, Place noticed) const {
  const auto is_written_by_peer = [](const Buffer& buffer) {
    return buffer.region->has_writes_into_receives;
  };
  if (!request.is_watched || find_change(request).count == 0 ||
      std::ranges::any_of(request.buffers, is_written_by_peer)) {
    return;
  }
  // The daemon may have been between the shadow and the buffer. It answers only between passes, so
  // the second look holds if nothing was placed from one answer to the next.
  const abi::ShadowHeader& header = *request.shadow.header;
  const uint32_t placed = header.placed;
  if (!request.queue.is_working()) return;
  const Change change = find_change(request);
  if (request.queue.is_working() && header.placed == placed && header.written_address == 0)
    report(request, change, noticed);
}

void Contents::stop(Request& request) {
  request.is_watched = false;
  allow_buffers(request);
  end_diversion(request, abi::kMaxMessageBytes);
}

void Contents::stop_diverting(Request& request, Place noticed) const {
  if (request.is_diverted) verify(request, noticed, nullptr);
}

}  // namespace urnic::provider::check
