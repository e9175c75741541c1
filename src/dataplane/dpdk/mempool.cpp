#include "dataplane/dpdk/mempool.h"

#include <rte_errno.h>
#include <rte_mbuf.h>
#include <rte_mbuf_dyn.h>

#include <algorithm>

#include "dataplane/dpdk/eal.h"
#include "dataplane/dpdk/race_notes.h"

namespace urnic::dataplane {
namespace {

int source_field_offset = -1;

/// Registering it again gives the same place.
void register_source_field() {
  const rte_mbuf_dynfield field{"urnic_frame_source", sizeof(FrameSource), alignof(FrameSource)};
  source_field_offset = rte_mbuf_dynfield_register(&field);
  if (source_field_offset < 0) throw dpdk_error("cannot add a field to packet buffers", rte_errno);
}

}  // namespace

uint16_t Mempool::Size::frame_bytes() const {
  return RTE_ALIGN_CEIL(std::max(mtu + beyond_mtu, RTE_MBUF_DEFAULT_DATAROOM), int{granule});
}

size_t Mempool::Size::total_bytes() const {
  // An object does not straddle pages unless it must, which can waste as much again.
  constexpr size_t kOverhead = 2048;
  return count * (frame_bytes() + kOverhead);
}

Mempool::Mempool(Size size)
    : size_(size),
      pool_(rte_pktmbuf_pool_create(fresh_dpdk_name("pool").c_str(), size.count, kCacheSize, 0,
                                    RTE_PKTMBUF_HEADROOM + size.frame_bytes(), SOCKET_ID_ANY),
            rte_mempool_free) {
  if (!pool_) throw dpdk_error("cannot allocate packet buffers", rte_errno);
  register_source_field();
  // A buffer is reused after a relaxed read of its count, and a trip through the pool's driver.
  rte_mempool_mem_iter(
      get(),
      [](rte_mempool*, void*, rte_mempool_memhdr* chunk, unsigned) {
        note_ordered_elsewhere(chunk->addr, chunk->len);
      },
      nullptr);
}

bool Mempool::take_holdable() {
  if (held_++ < kHoldable) return true;
  --held_;
  return false;
}

unsigned Mempool::in_use() const { return rte_mempool_in_use_count(get()); }

rte_mbuf* Mempool::make_frame(std::initializer_list<wire::Bytes> parts) const {
  constexpr size_t kMinFrameBytes = 60;
  size_t length = 0;
  for (const wire::Bytes part : parts) length += part.size();
  rte_mbuf* frame = length <= frame_bytes() ? rte_pktmbuf_alloc(get()) : nullptr;
  if (frame == nullptr) return nullptr;
  frame->pkt_len = frame->data_len = std::max(length, kMinFrameBytes);
  source_of(frame) = {};
  uint8_t* cursor = bytes_in(frame).data();
  std::memset(cursor, 0, kMinFrameBytes);
  for (const wire::Bytes part : parts) wire::put_bytes(cursor, part);
  return frame;
}

wire::MutableBytes bytes_in(const rte_mbuf* frame) {
  return {rte_pktmbuf_mtod(frame, uint8_t*), frame->data_len};
}

const wire::MacAddress& destination_of(const rte_mbuf* frame) {
  return *rte_pktmbuf_mtod(frame, const wire::MacAddress*);
}

void free_frames(std::span<rte_mbuf*> frames) {
  if (frames.empty()) return;
  // Nearly always, they can all go straight back to one pool.
  rte_mempool* pool = frames.front()->pool;
  const auto is_plain = [pool](const rte_mbuf* frame) {
    return frame->pool == pool && rte_mbuf_refcnt_read(frame) == 1 && frame->nb_segs == 1 &&
           RTE_MBUF_DIRECT(frame);
  };
  if (!std::ranges::all_of(frames, is_plain)) {
    return rte_pktmbuf_free_bulk(frames.data(), frames.size());
  }
  rte_mempool_put_bulk(pool, reinterpret_cast<void* const*>(frames.data()), frames.size());
}

FrameSource& source_of(rte_mbuf* frame) {
  return *RTE_MBUF_DYNFIELD(frame, source_field_offset, FrameSource*);
}

}  // namespace urnic::dataplane
