#include "transport/engine.h"

#include "transport/queue_pair.h"
#include "wire/icrc.h"

namespace urnic::transport {
namespace {

/// Copies in a payload that is still missing, and writes the ICRC unless the frame is to lack it.
void finish_frame(TxBatch::Frame& frame, const uint8_t* next_source) {
  const wire::MutableBytes datagram{frame.data + frame.ip_offset, frame.data + frame.length};
  const uint8_t* source = std::exchange(frame.payload_source, nullptr);
  uint8_t* payload = frame.data + frame.payload_offset;
  if (frame.lacks_icrc) {
    if (source != nullptr) std::memcpy(payload, source, frame.payload_bytes);
  } else if (source != nullptr) {
    wire::copy_payload_and_write_icrc(datagram, payload, {source, frame.payload_bytes},
                                      next_source);
  } else {
    wire::write_icrc(datagram);
  }
}

}  // namespace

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
  auto window = std::make_shared<SendWindow>(modelled_link().has_value());
  windows_[peer.bytes] = window;
  return window;
}

void Engine::handle_run(QueuePair& qp, PacketRun& run, uint32_t flow_tag) {
  while (!run.empty()) {
    const wire::RocePacket packet = run.front();
    const bool is_sound = run.front_is_sound(dma().next_landing());
    run.pop();
    if (!is_sound) {
      counters_.add(Counter::kDropBadIcrc);
      continue;
    }
    counters_.add(Counter::kRxRocePackets);
    if (!is_taken_by(qp, packet, flow_tag)) continue;
    const uint32_t followers = run.empty() ? 0 : qp.continue_run(packet, run);
    counters_.add(Counter::kRxRocePackets, followers);
    counters_.add(Counter::kRxQpPackets, 1 + followers);
  }
}

/// False if the QP drops the packet.
bool Engine::is_taken_by(QueuePair& qp, const wire::RocePacket& packet, uint32_t flow_tag) {
  // Another QP may have dropped the same frame.
  const std::optional<Counter> earlier_drop = std::exchange(counters_.last_drop, std::nullopt);
  qp.handle_packet(packet, flow_tag);
  if (counters_.last_drop) return false;
  counters_.last_drop = earlier_drop;
  return true;
}

void Engine::expire_timers() {
  do {
    timers_.pop().handle_timeout();
  } while (next_deadline() <= now_);
  settle();
}

void Engine::poll_transmit(TxBatch& batch) {
  scheduler_.fill(batch, *this);
  finish_copies(batch.frames());
  finish_frames(batch);
  if (const std::optional<wire::Trust> trust = modelled_link()) note_priorities(batch, *trust);
  publish();
}

/// Those of the QPs that have no path, and choose one for each frame.
void Engine::note_priorities(TxBatch& batch, wire::Trust trust) const {
  for (const TxBatch::Frame& frame : batch.frames()) {
    if (frame.length == 0 || frame.sender == nullptr || frame.sender->connected() != nullptr)
      continue;
    find_qp(frame.sender->number())->links().priority =
        wire::priority_of(wire::parse({frame.data, frame.length}).outer, trust);
  }
}

/// Counts the frames, and gives the RoCE packets the ICRCs and payloads that the batch asks for.
void Engine::finish_frames(TxBatch& batch) {
  using Unfinished = TxBatch::Unfinished;
  const std::span<TxBatch::Frame> frames = batch.frames();
  const Unfinished unfinished = batch.unfinished();
  // A completion of this burst may give a buffer back, as when a QP has just failed.
  const bool may_lend = completions().size() == 0 && !burst_.has_revoked_key;
  uint32_t roce_frames = 0;
  for (TxBatch::Frame& frame : frames) {
    if (frame.length == 0) continue;
    if (frame.sender != nullptr) frame.sender->activity().sent.add(frame.length - frame.ip_offset);
    if (frame.ip_offset == 0) {
      counters_.add(Counter::kTxRawPackets);
      continue;
    }
    ++roce_frames;
    frame.lacks_icrc = unfinished == Unfinished::kAll ||
                       (unfinished == Unfinished::kToOwnMac &&
                        *reinterpret_cast<const wire::MacAddress*>(frame.data) == port().mac);
    if (frame.lacks_icrc && frame.may_lend && may_lend) continue;
    finish_frame(frame, &frame == &frames.back() ? nullptr : (&frame + 1)->payload_source);
  }
  counters_.add(Counter::kTxQpPackets, roce_frames);
}

bool Engine::defer_payload(TxBatch& batch, const Extent& source, const uint8_t* payload,
                           bool may_lend) {
  // Below this, a second CRC costs more than a second pass over the bytes.
  constexpr uint32_t kWorthFusingBytes = 512;
  TxBatch::Frame& frame = batch.frames().back();
  const bool will_be_lent = may_lend && batch.unfinished() == TxBatch::Unfinished::kAll;
  if ((!will_be_lent && source.length < kWorthFusingBytes) || frame.ip_offset == 0 ||
      !dma().can_read_now(source)) {
    return false;
  }
  frame.may_lend = may_lend;
  frame.payload_offset = payload - frame.data;
  frame.payload_bytes = source.length;
  frame.payload_source = source.direct;
  counters_.add(Counter::kDmaReadShared, source.length);
  return true;
}

void Engine::note_revoked_key() {
  burst_.has_revoked_key = true;
  if (setup_.copy_lent_payloads) setup_.copy_lent_payloads();
  if (!late_writes_.empty()) land_late_writes_through_windows();
}

/// Those of other queue sets cannot join the burst, and land at the next look at the timers.
void Engine::land_late_writes_through_windows() {
  const auto is_in_burst = [&](const LateWrite& late) {
    return late.is_through_window && late.qp.type() != IBV_QPT_XRC_RECV &&
           &late.qp.memory_hold() == &burst_.qp->memory_hold();
  };
  const ContextCheck* check = burst_.qp->check();
  for (const LateWrite& late : late_writes_) {
    if (late.is_through_window && late.region_check == check) {
      late.qp.connected()->responder().hasten_late_write();
    }
  }
  // Each search starts anew, since the list can change while a landing waits for a page.
  for (;;) {
    const auto late = std::ranges::find_if(late_writes_, is_in_burst);
    if (late == late_writes_.end()) return;
    late->qp.connected()->responder().land_late_write();
  }
}

bool Engine::hasten_late_writes(const ContextCheck& check) {
  bool has_any = false;
  for (const LateWrite& late : late_writes_) {
    if (late.region_check != &check && late.qp.check() != &check) continue;
    late.qp.connected()->responder().hasten_late_write();
    has_any = true;
  }
  return has_any;
}

void Engine::settle() {
  finish_copies({});
  publish();
}

void Engine::finish_copies(std::span<TxBatch::Frame> frames) {
  if (dma().is_empty()) return;
  dma().flush();
  for (const FailedCopy& copy : dma().failures()) completions().handle_failed_copy(copy, frames);
  dma().failures().clear();
}

void Engine::publish() {
  if (!completions().empty()) completions().publish(counters_, tables_, setup_.copy_lent_payloads);
  burst_.qp = nullptr;
  burst_.has_revoked_key = false;
}

}  // namespace urnic::transport
