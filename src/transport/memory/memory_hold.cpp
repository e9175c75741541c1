#include "transport/memory/memory_hold.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "abi/error.h"
#include "transport/datagram.h"
#include "transport/queue_pair.h"

namespace urnic::transport {

MemoryHold::Guard::Guard(std::shared_ptr<MemoryHold> hold, Engine& engine)
    : hold_(std::move(hold)), engine_(engine) {
  if (!hold_->is_held()) hold_->begin(engine_);
  ++hold_->guards_;
}

MemoryHold::Guard::~Guard() {
  if (--hold_->guards_ == 0) hold_->end(engine_);
}

void MemoryHold::Waiter::join(MemoryHold& hold) {
  hold.waiting_.splice(hold.waiting_.end(), parked_);
  awaited_ = &hold;
  first_frame_ = hold.frames_used_;
}

void MemoryHold::Waiter::leave() {
  if (awaited_ == nullptr) return;
  parked_.splice(parked_.end(), std::exchange(awaited_, nullptr)->waiting_, place_);
}

const std::shared_ptr<MemoryHold>& MemoryHold::never() {
  static const auto instance = std::make_shared<MemoryHold>();
  return instance;
}

void MemoryHold::Unmap::operator()(Store* store) const { ::munmap(store, sizeof(Store)); }

void MemoryHold::begin(Engine& engine) {
  if (!store_) {
    void* pages = ::mmap(nullptr, sizeof(Store), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
      throw abi::system_error("the daemon cannot map room for waiting frames");
    // One kept frame should not have the kernel clear a huge page.
    ::madvise(pages, sizeof(Store), MADV_NOHUGEPAGE);
    store_.reset(static_cast<Store*>(pages));
  }
  held_since_ = engine.now();
  ++engine.holds().count;
}

const uint8_t* MemoryHold::copy_in(const QueuePair& qp, wire::Bytes bytes) {
  std::atomic<size_t>& on_device = qp.engine().holds().kept_bytes;
  if (frames_used_ == kMaxFrames || bytes_used_ + bytes.size() > kMaxBytes ||
      on_device.load(std::memory_order_relaxed) + bytes.size() > kMaxBytesOnDevice) {
    qp.count(Counter::kDropHoldOverflow);
    return nullptr;
  }
  on_device.fetch_add(bytes.size(), std::memory_order_relaxed);
  uint8_t* copy = store_->bytes.data() + bytes_used_;
  std::ranges::copy(bytes, copy);
  bytes_used_ += bytes.size();
  return copy;
}

void MemoryHold::keep(const QueuePair& qp, const wire::RocePacket& packet, uint32_t flow_tag) {
  const uint8_t* copy = copy_in(qp, packet.datagram);
  if (copy == nullptr) return;
  const auto in_copy = [&](const void* part) {
    return copy + (static_cast<const uint8_t*>(part) - packet.datagram.data());
  };
  store_->frames[frames_used_++] = {
      .qp_number = qp.number(),
      .flow_tag = flow_tag,
      .packet = {.datagram = {copy, packet.datagram.size()},
                 .bth = reinterpret_cast<const wire::Bth*>(in_copy(packet.bth)),
                 .info = packet.info,
                 .payload = {in_copy(packet.payload.data()), packet.payload.size()}}};
}

void MemoryHold::keep(const QueuePair& qp, const RawFrame& frame) {
  const uint8_t* copy = copy_in(qp, frame.bytes);
  if (copy == nullptr) return;
  store_->frames[frames_used_++] = {.qp_number = qp.number(),
                                    .flow_tag = frame.flow_tag,
                                    .packet = {.datagram = {copy, frame.bytes.size()}},
                                    .checksums_are_right = frame.checksums_are_right};
}

void MemoryHold::end(Engine& engine) {
  time_held_ += engine.now() - held_since_;
  --engine.holds().count;
  engine.holds().kept_bytes -= std::exchange(bytes_used_, 0);

  for (size_t index = 0; index < frames_used_; ++index) {
    QueuePair* qp = engine.qps().find(value_of(store_->frames[index].qp_number));
    if (qp != nullptr && qp->waiter().awaited_ == this && qp->waiter().first_frame_ <= index) {
      store_->frames[index].receiver = qp;
    } else {
      engine.counters().add(qp == nullptr ? Counter::kDropUnknownQp : Counter::kDropQpNotReady);
    }
  }
  while (!waiting_.empty()) waiting_.front()->resume();
  if (frames_used_ == 0) return;
  deliver_kept_frames();
  frames_used_ = 0;
  ::madvise(store_.get(), sizeof(Store), MADV_DONTNEED);
}

/// An XRC receive QP may come upon a frame for another held SRQ, and then waits for that hold.
void MemoryHold::deliver_kept_frames() {
  // Engines have room for the copies and completions of a burst, and the receivers share an engine.
  constexpr unsigned kBurstFrames = 32;
  Engine* engine = nullptr;
  unsigned delivered = 0;
  for (const KeptFrame& frame : std::span(store_->frames).first(frames_used_)) {
    if (frame.receiver == nullptr) continue;
    engine = &frame.receiver->engine();
    if (frame.packet.bth != nullptr) {
      frame.receiver->handle_packet(frame.packet, frame.flow_tag);
    } else {
      receive_frame(*frame.receiver,
                    {frame.packet.datagram, frame.flow_tag, frame.checksums_are_right});
    }
    if (++delivered % kBurstFrames == 0) engine->settle();
  }
  if (engine != nullptr) engine->settle();
}

}  // namespace urnic::transport
