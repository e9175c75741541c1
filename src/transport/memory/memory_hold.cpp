#include "transport/memory/memory_hold.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "transport/datagram.h"
#include "transport/queue_pair.h"

namespace urnic::transport {

bool MemoryHold::Waiter::wait_if_held(MemoryHold* through_srq) {
  if (awaited_ != nullptr) return true;
  QueuePair& qp = link_.qp;
  awaited_ = qp.memory_hold().is_held() ? &qp.memory_hold() : through_srq;
  if (awaited_ == nullptr) return false;
  awaited_->waiting_.add(link_);
  // Other programs' QPs share the send window, and must not wait in line behind this one.
  if (ConnectedPart* connected = qp.connected()) connected->requester().release_window();
  return true;
}

void MemoryHold::Waiter::leave() {
  link_.unlink();
  awaited_ = nullptr;
}

const std::shared_ptr<MemoryHold>& MemoryHold::never() {
  static const auto instance = std::make_shared<MemoryHold>();
  return instance;
}

void MemoryHold::Unmap::operator()(Store* store) const { ::munmap(store, sizeof(Store)); }

void MemoryHold::begin(Engine& engine) {
  if (holders_++ != 0) return;
  held_since_ = engine.now();
  ++engine.holds().count;
}

void MemoryHold::end(Engine& engine) {
  if (--holders_ != 0) return;
  time_held_ += engine.now() - held_since_;
  if (--engine.holds().count == 0) engine.holds().is_half_full = false;
  while (!waiting_.empty()) {
    QueuePair& qp = waiting_.front().qp;
    qp.hold_waiter().leave();
    qp.engine().catch_up(qp);
  }
  if (frames_used_ != 0) engine.holds().released.push_back(shared_from_this());
}

void MemoryHold::begin_stall(Engine& engine) {
  is_stalled_ = true;
  begin(engine);
}

void MemoryHold::end_stall(Engine& engine) {
  is_stalled_ = false;
  end(engine);
}

void MemoryHold::move(Engine& from, Engine& to) {
  if (is_held()) {
    --from.holds().count;
    ++to.holds().count;
  }
  if (std::erase(from.holds().released, shared_from_this()) != 0) {
    to.holds().released.push_back(shared_from_this());
  }
}

bool MemoryHold::map_store() {
  void* pages = ::mmap(nullptr, sizeof(Store), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return false;
  // One kept frame should not have the kernel clear a huge page.
  ::madvise(pages, sizeof(Store), MADV_NOHUGEPAGE);
  store_.reset(static_cast<Store*>(pages));
  return true;
}

uint8_t* MemoryHold::copy_in(const QueuePair& qp, wire::Bytes bytes) {
  std::atomic<size_t>& on_device = qp.engine().tables().kept_bytes;
  if (frames_used_ == kMaxFrames || bytes_used_ + bytes.size() > kMaxBytes ||
      on_device.load(std::memory_order_relaxed) + bytes.size() > kMaxBytesOnDevice ||
      (!store_ && !map_store())) {
    qp.count(Counter::kDropHoldOverflow);
    return nullptr;
  }
  on_device.fetch_add(bytes.size(), std::memory_order_relaxed);
  uint8_t* copy = store_->bytes.data() + bytes_used_;
  std::ranges::copy(bytes, copy);
  bytes_used_ += bytes.size();
  if (frames_used_ > kMaxFrames / 2 || bytes_used_ > kMaxBytes / 2) {
    qp.engine().holds().is_half_full = true;
  }
  return copy;
}

void MemoryHold::keep(const QueuePair& qp, const wire::RocePacket& packet, uint32_t flow_tag) {
  uint8_t* copy = copy_in(qp, packet.datagram);
  if (copy == nullptr) return;
  const auto in_copy = [&](const void* part) {
    return copy + (static_cast<const uint8_t*>(part) - packet.datagram.data());
  };
  uint8_t* payload = in_copy(packet.payload_room());
  if (packet.payload.data() != packet.payload_room()) {
    std::memcpy(payload, packet.payload.data(), packet.payload.size());
  }
  store_->frames[frames_used_++] = {
      .qp_number = qp.number(),
      .incarnation = qp.incarnation(),
      .flow_tag = flow_tag,
      .packet = {.datagram = {copy, packet.datagram.size()},
                 .bth = reinterpret_cast<const wire::Bth*>(in_copy(packet.bth)),
                 .info = packet.info,
                 .payload = {payload, packet.payload.size()}}};
}

void MemoryHold::keep(const QueuePair& qp, const RawFrame& frame) {
  const uint8_t* copy = copy_in(qp, frame.bytes);
  if (copy == nullptr) return;
  store_->frames[frames_used_++] = {.qp_number = qp.number(),
                                    .incarnation = qp.incarnation(),
                                    .flow_tag = frame.flow_tag,
                                    .packet = {.datagram = {copy, frame.bytes.size()}},
                                    .checksums_are_right = frame.checksums_are_right};
}

/// An XRC receive QP may come upon a frame for another held SRQ, and then waits for that hold.
void MemoryHold::deliver_kept_frames(Engine& engine) {
  ++deliverers_;
  // If a settle() is suspended, more frames are kept meanwhile.
  do {
    deliver_burst(engine);
    engine.settle();
  } while (!is_held() && frames_delivered_ != frames_used_);
  if (--deliverers_ != 0 || frames_delivered_ != frames_used_ || frames_used_ == 0) return;
  engine.tables().kept_bytes -= std::exchange(bytes_used_, 0);
  frames_delivered_ = frames_used_ = 0;
  ::madvise(store_.get(), sizeof(Store), MADV_DONTNEED);
}

void MemoryHold::deliver_burst(Engine& engine) {
  // An engine has room for the copies and completions of a burst.
  constexpr unsigned kBurstFrames = 32;
  for (unsigned i = 0; i < kBurstFrames && !is_held() && frames_delivered_ != frames_used_; ++i) {
    const KeptFrame& frame = store_->frames[frames_delivered_];
    QueuePair* qp = engine.find_qp(frame.qp_number);
    if (qp != nullptr && !engine.join_burst(*qp)) return;
    ++frames_delivered_;
    if (qp == nullptr || qp->incarnation() != frame.incarnation) {
      engine.counters().add(qp == nullptr ? Counter::kDropUnknownQp : Counter::kDropQpNotReady);
    } else if (frame.packet.bth != nullptr) {
      qp->handle_packet(frame.packet, frame.flow_tag);
    } else {
      receive_frame(*qp, {frame.packet.datagram, frame.flow_tag, frame.checksums_are_right});
    }
  }
}

}  // namespace urnic::transport
