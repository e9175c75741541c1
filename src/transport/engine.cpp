#include "transport/engine.h"

#include "transport/queue_pair.h"
#include "wire/icrc.h"

namespace urnic::transport {
namespace {

/// How many packets a queue pair may send before the next one's turn.
constexpr uint32_t kTurnPackets = 32;
constexpr size_t kUsualCompletions = 1024;
constexpr size_t kUsualEvents = 256;
constexpr size_t kMaxIncidents = 256;

void enqueue(Ticket::Queue& queue, Ticket::Node& node) { queue.splice(queue.end(), node.parked); }

void dequeue(Ticket::Queue& queue, Ticket::Node& node) {
  if (node.parked.empty()) node.parked.splice(node.parked.end(), queue, node.position);
}

}  // namespace

Engine::Engine(Setup setup)
    : setup_(std::move(setup)),
      tables_(new Tables{setup_.port, KeyTable(setup_.key_seed),
                         NumberTable<QueuePair>(setup_.first_qp_number),
                         NumberTable<ReceiveQueue>(setup_.first_qp_number)}) {
  incidents_.reserve(kMaxIncidents);
  staged_.reserve(kUsualCompletions);
  events_.reserve(kUsualEvents);
}

std::unique_ptr<Engine> Engine::make_sibling() const {
  auto sibling = std::make_unique<Engine>(setup_);
  sibling->tables_ = tables_;
  return sibling;
}

void Engine::enrol(QueuePair& qp) {
  Ticket& ticket = qp.ticket();
  for (Ticket::Node* node : {&ticket.turn, &ticket.acknowledgement}) {
    node->position = node->parked.insert(node->parked.end(), &qp);
  }
  ticket.parked_timer = timers_.extract(timers_.emplace(kNever, &qp));
}

void Engine::withdraw(QueuePair& qp) {
  Ticket& ticket = qp.ticket();
  dequeue(turns_, ticket.turn);
  dequeue(acknowledgements_, ticket.acknowledgement);
  if (ticket.parked_timer.empty()) ticket.parked_timer = timers_.extract(ticket.timer);
}

std::shared_ptr<SendWindow> Engine::window_for(const wire::IpAddress& peer) {
  if (auto window = windows_[peer.bytes].lock()) return window;
  std::erase_if(windows_, [](const auto& entry) { return entry.second.expired(); });
  auto window = std::make_shared<SendWindow>();
  windows_[peer.bytes] = window;
  return window;
}

void Engine::schedule(QueuePair& qp) { enqueue(turns_, qp.ticket().turn); }

void Engine::schedule_acknowledgement(QueuePair& qp) {
  enqueue(acknowledgements_, qp.ticket().acknowledgement);
}

void Engine::wake_by(QueuePair& qp, Time deadline) {
  Ticket& ticket = qp.ticket();
  if (ticket.parked_timer.empty()) {
    // Most calls push a deadline back. That is left until the old one comes up.
    if (ticket.timer->first <= deadline) return;
    ticket.parked_timer = timers_.extract(ticket.timer);
  }
  ticket.parked_timer.key() = deadline;
  ticket.timer = timers_.insert(std::move(ticket.parked_timer));
}

void Engine::handle_packet(const wire::RocePacket& packet, uint32_t flow_tag) {
  QueuePair* qp = qps().find(value_of(packet.destination_qp()));
  if (qp == nullptr) return counters_.add(Counter::kDropUnknownQp);
  qp->handle_packet(packet, flow_tag);
}

void Engine::handle_timeouts() {
  if (next_deadline() > now_) return;
  do {
    QueuePair& qp = *timers_.begin()->second;
    qp.ticket().parked_timer = timers_.extract(timers_.begin());
    qp.handle_timeout();
  } while (next_deadline() <= now_);
  settle();
}

void Engine::transmit_final_replies(TxBatch& batch) {
  auto reply = final_replies_.begin();
  for (; reply != final_replies_.end() && batch.room() != 0; ++reply) {
    const OpenPacket packet = batch.add_roce(nullptr, reply->route, reply->head, 0);
    packet.set(packet.info.aeth, reply->aeth);
    packet.set(packet.info.atomic_ack_eth, wire::Be64(reply->original));
  }
  final_replies_.erase(final_replies_.begin(), reply);
}

void Engine::poll_transmit(TxBatch& batch) {
  if (!final_replies_.empty()) transmit_final_replies(batch);
  while (batch.room() != 0 && !acknowledgements_.empty()) {
    QueuePair& qp = *acknowledgements_.front();
    dequeue(acknowledgements_, qp.ticket().acknowledgement);
    qp.transmit_acknowledgement(batch);
  }
  // Turns are bounded too, since one can be all local operations or flushes.
  for (uint32_t turn = 0; turn < TxBatch::kMaxFrames && batch.room() != 0 && !turns_.empty();
       ++turn) {
    QueuePair& qp = *turns_.front();
    dequeue(turns_, qp.ticket().turn);
    if (qp.transmit(batch, std::min(kTurnPackets, batch.room()))) schedule(qp);
  }

  finish_copies(batch.frames());
  for (const TxBatch::Frame& frame : batch.frames()) {
    if (frame.length == 0) continue;
    if (frame.sender != nullptr) frame.sender->activity().sent.add(frame.length - frame.ip_offset);
    counters_.add(frame.ip_offset != 0 ? Counter::kTxQpPackets : Counter::kTxRawPackets);
    if (frame.ip_offset == 0) continue;
    const wire::MutableBytes datagram{frame.data + frame.ip_offset, frame.data + frame.length};
    if (frame.payload_source == nullptr) {
      wire::write_icrc(datagram);
    } else {
      const bool is_last = &frame == &batch.frames().back();
      wire::copy_payload_and_write_icrc(datagram, frame.data + frame.payload_offset,
                                        {frame.payload_source, frame.payload_bytes},
                                        is_last ? nullptr : (&frame + 1)->payload_source);
    }
  }
  publish();
}

void Engine::read_payload(TxBatch& batch, const Extent& source, uint8_t* payload,
                          const Origin& origin, bool is_whole) {
  // Below this, a second CRC costs more than a second pass over the bytes.
  constexpr uint32_t kWorthFusingBytes = 512;
  TxBatch::Frame& frame = batch.frames().back();
  if (!is_whole || source.length < kWorthFusingBytes || frame.ip_offset == 0 ||
      !dma_.can_read_now(source)) {
    return dma_.read(source, payload, origin);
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

StagedCompletion& Engine::stage(QueuePair& qp, CompletionQueue& cq) {
  StagedCompletion& staged = staged_.emplace_back();
  staged.cq = &cq;
  staged.qp = &qp;
  staged.completion.qp_number = value_of(qp.number());
  staged.completion.timestamp = now_.count();
  return staged;
}

void Engine::report(QueuePair& qp, Fault fault, const Evidence& evidence) {
  if (const auto counter = info_of(fault).counter) counters_.add(*counter);
  qp.activity().last_fault = fault;
  qp.expect_questions();
  // The device's one incident stands for those of all its QPs.
  if (fault != Fault::kDeviceFatal) record({fault, false, qp.sketch(), evidence});
}

void Engine::record(const Incident& incident) {
  if (incidents_.size() == kMaxIncidents) {
    ++lost_incidents_;
    return;
  }
  incidents_.push_back(incident);
  if (tables_->alert) tables_->alert();
}

uint64_t Engine::take_incidents(std::vector<Incident>& taken) {
  taken.insert(taken.end(), incidents_.begin(), incidents_.end());
  incidents_.clear();
  return std::exchange(lost_incidents_, 0);
}

void Engine::note_departure(const QpSketch& qp) {
  if (qp.state < IBV_QPS_RTR || qp.peer_number == wire::Qpn{}) return;
  tables_->departed.at(tables_->departures++ % tables_->departed.size()) = qp;
}

void Engine::finish_copies(std::span<TxBatch::Frame> frames) {
  dma_.flush();
  for (const FailedCopy& origin : dma_.failures()) {
    for (size_t i = origin.frame; i < frames.size(); ++i) {
      if (frames[i].sender == origin.qp) frames[i].length = 0;
    }
    origin.qp->handle_copy_failure(origin, revoke_completions(origin));
  }
  dma_.failures().clear();
}

/// Turns the completions that were staged on the strength of a failed copy into errors. True if
/// the work request at fault was among them.
bool Engine::revoke_completions(const Origin& origin) {
  bool blamed = false;
  for (StagedCompletion& staged : std::span(staged_).subspan(origin.completions_before)) {
    if (staged.qp != origin.qp || staged.is_receive != origin.is_responder()) continue;
    Fault fault = Fault::kNone;
    if (!blamed && origin.role != Origin::Role::kTargetData) {
      fault = staged.is_receive ? Fault::kReceiveMemory : Fault::kLocalMemory;
      blamed = true;
    }
    staged.completion.status = info_of(fault).status;
    staged.completion.vendor_error = static_cast<uint8_t>(fault);
    staged.completion.has_explanation = fault != Fault::kNone ? 1 : 0;
    staged.silent = false;
  }
  return blamed;
}

/// The work has had its effect. Only its completion says otherwise, and the QP then stops.
void Engine::apply_forced_status() {
  ForcedStatus wanted = tables_->forced_status.load();
  const auto victim = std::ranges::find_if(staged_, [&](const StagedCompletion& staged) {
    return !staged.silent && staged.completion.status == IBV_WC_SUCCESS &&
           (wanted.qp == wire::Qpn{} || wanted.qp == staged.qp->number());
  });
  if (victim == staged_.end() || wanted.status == IBV_WC_SUCCESS ||
      !tables_->forced_status.compare_exchange_strong(wanted, {})) {
    return;
  }
  QueuePair& qp = *victim->qp;
  for (StagedCompletion& staged : std::span(victim, staged_.end())) {
    if (staged.qp != &qp) continue;
    staged.completion.status = IBV_WC_WR_FLUSH_ERR;
    staged.silent = false;
  }
  victim->completion.status = wanted.status;
  victim->completion.vendor_error = static_cast<uint8_t>(Fault::kForcedStatus);
  victim->completion.has_explanation = 1;
  qp.fail(Fault::kForcedStatus, {.wr_id = victim->completion.wr_id, .actual = wanted.status});
}

void Engine::report_overrun(QueuePair& qp, CompletionQueue& cq) {
  const Evidence evidence{.allowed = cq.occupancy().depth};
  const bool is_news = cq.take_news_of_overrun();
  // A QP that has already stopped can overflow a CQ too, with its flushes.
  if (is_news && qp.state() == IBV_QPS_ERR) {
    record({Fault::kCqOverrun, false, qp.sketch(), evidence});
  }
  qp.fail(Fault::kCqOverrun, evidence);
  // Last, because the program asks for the reason as soon as it reads the event.
  if (is_news) cq.setup().events.raise(IBV_EVENT_CQ_ERR);
}

void Engine::publish() {
  if (tables_->forced_status.load(std::memory_order_relaxed).status != IBV_WC_SUCCESS)
      [[unlikely]] {
    apply_forced_status();
  }
  CompletionQueue* current = nullptr;
  // By index, because an overrun stages the flush of its queue pair.
  for (size_t i = 0; i < staged_.size(); ++i) {  // NOLINT(modernize-loop-convert)
    const StagedCompletion& staged = staged_[i];
    if (staged.silent) continue;
    if (staged.completion.status != IBV_WC_SUCCESS) [[unlikely]] {
      counters_.add(staged.is_receive ? Counter::kResponderError : Counter::kRequesterError);
    }
    if (current != nullptr && current != staged.cq) current->announce();
    current = staged.cq;
    if (!current->push(staged.completion, staged.solicited)) {
      report_overrun(*staged.qp, *current);
    }
  }
  if (current != nullptr) current->announce();
  staged_.clear();
  for (const auto& [qp, type] : events_) qp->raise(type);
  events_.clear();
}

}  // namespace urnic::transport
