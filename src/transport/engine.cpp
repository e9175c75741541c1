#include "transport/engine.h"

#include "transport/queue_pair.h"
#include "wire/icrc.h"

namespace urnic::transport {

Engine::Engine(Setup setup, DeviceTables& tables)
    : setup_(std::move(setup)), tables_(tables), burst_(counters_, setup_.blocking_watch) {}

bool Engine::join_burst_of_another(const QueuePair& qp) {
  if (burst_.qp == nullptr) burst_.qp = &qp;
  return &burst_.qp->memory_hold() == &qp.memory_hold();
}

Engine::Burst Engine::suspend_burst() {
  counters_.add(Counter::kDmaStalls);
  burst_.qp->memory_hold().begin_stall(*this);
  if (burst_.qp->type() == IBV_QPT_XRC_RECV) {
    stalled_xrc_domains_.push_back(burst_.qp->setup().xrcd->identity.get());
  }
  return std::exchange(burst_, Burst(counters_, setup_.blocking_watch));
}

void Engine::resume_burst(Burst burst) {
  burst_ = std::move(burst);
  if (burst_.qp->type() == IBV_QPT_XRC_RECV) {
    stalled_xrc_domains_.erase(
        std::ranges::find(stalled_xrc_domains_, burst_.qp->setup().xrcd->identity.get()));
  }
  burst_.qp->memory_hold().end_stall(*this);
}

void Engine::deliver_kept_frames() {
  while (has_kept_frames()) {
    // It stays listed meanwhile, so that a thread which takes over delivers the rest.
    const std::shared_ptr<MemoryHold> hold = holds_.released.back();
    hold->deliver_kept_frames(*this);
    std::erase(holds_.released, hold);
  }
}

void Engine::wake_by(QueuePair& qp, Time deadline) {
  timers_.expire_by(qp.links().timer, deadline);
}

void Engine::catch_up(QueuePair& qp) {
  scheduler_.schedule_acknowledgement(qp);
  scheduler_.schedule(qp);
  wake_by(qp, now_);
}

void Engine::withdraw(QueuePair& qp) {
  EngineLinks& links = qp.links();
  links.turn.unlink();
  links.acknowledgement.unlink();
  timers_.cancel(links.timer);
}

std::shared_ptr<SendWindow> Engine::window_for(const wire::IpAddress& peer) {
  if (auto window = windows_[peer.bytes].lock()) return window;
  if (windows_.size() > 2 * windows_after_sweep_) {
    std::erase_if(windows_, [](const auto& entry) { return entry.second.expired(); });
    windows_after_sweep_ = windows_.size();
  }
  auto window = std::make_shared<SendWindow>();
  windows_[peer.bytes] = window;
  return window;
}

void Engine::handle_packet(QueuePair& qp, const wire::RocePacket& packet, uint32_t flow_tag) {
  if (!wire::icrc_is_valid(packet.datagram, dma().next_landing())) {
    return counters_.add(Counter::kDropBadIcrc);
  }
  counters_.add(Counter::kRxRocePackets);
  // Another QP may have dropped the same frame.
  const std::optional<Counter> earlier_drop = std::exchange(counters_.last_drop, std::nullopt);
  qp.handle_packet(packet, flow_tag);
  if (counters_.last_drop) return;
  counters_.last_drop = earlier_drop;
  counters_.add(Counter::kRxQpPackets);
}

void Engine::handle_timeouts() {
  if (next_deadline() > now_) return;
  do {
    timers_.pop().handle_timeout();
  } while (next_deadline() <= now_);
  settle();
}

void Engine::poll_transmit(TxBatch& batch) {
  scheduler_.fill(batch, *this);
  finish_copies(batch.frames());
  finish_frames(batch.frames());
  publish();
}

/// Counts the frames, and gives the RoCE packets their ICRCs and any payload that is still missing.
void Engine::finish_frames(std::span<const TxBatch::Frame> frames) {
  for (const TxBatch::Frame& frame : frames) {
    if (frame.length == 0) continue;
    if (frame.sender != nullptr) frame.sender->activity().sent.add(frame.length - frame.ip_offset);
    counters_.add(frame.ip_offset != 0 ? Counter::kTxQpPackets : Counter::kTxRawPackets);
    if (frame.ip_offset == 0) continue;
    const wire::MutableBytes datagram{frame.data + frame.ip_offset, frame.data + frame.length};
    if (frame.payload_source == nullptr) {
      wire::write_icrc(datagram);
    } else {
      const bool is_last = &frame == &frames.back();
      wire::copy_payload_and_write_icrc(datagram, frame.data + frame.payload_offset,
                                        {frame.payload_source, frame.payload_bytes},
                                        is_last ? nullptr : (&frame + 1)->payload_source);
    }
  }
}

void Engine::read_payload(TxBatch& batch, const Extent& source, uint8_t* payload,
                          const Origin& origin, bool is_whole) {
  // Below this, a second CRC costs more than a second pass over the bytes.
  constexpr uint32_t kWorthFusingBytes = 512;
  TxBatch::Frame& frame = batch.frames().back();
  if (!is_whole || source.length < kWorthFusingBytes || frame.ip_offset == 0 ||
      !dma().can_read_now(source)) {
    return dma().read(source, payload, origin);
  }
  frame.payload_offset = payload - frame.data;
  frame.payload_bytes = source.length;
  frame.payload_source = source.direct;
  counters_.add(Counter::kDmaReadShared, source.length);
}

void Engine::settle() {
  finish_copies({});
  publish();
}

void Engine::finish_copies(std::span<TxBatch::Frame> frames) {
  dma().flush();
  for (const FailedCopy& copy : dma().failures()) completions().handle_failed_copy(copy, frames);
  dma().failures().clear();
}

void Engine::publish() {
  completions().publish(counters_, tables_);
  burst_.qp = nullptr;
}

}  // namespace urnic::transport
