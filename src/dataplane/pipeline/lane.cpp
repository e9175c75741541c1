#include "dataplane/pipeline/lane.h"

#include <rte_mbuf.h>
#include <rte_ring.h>

#include "dataplane/pipeline/offloads.h"
#include "transport/datagram.h"
#include "wire/icrc.h"

namespace urnic::dataplane {
namespace {

using transport::Counter;

constexpr unsigned kOneThreadEachEnd = RING_F_SP_ENQ | RING_F_SC_DEQ;

/// Starts the commonest payloads, those of middle packets over IPv4, on a cache line. They are
/// faster to copy there.
constexpr uint16_t kFrameOffset = RTE_PKTMBUF_HEADROOM - sizeof(wire::EthernetHeader) -
                                  sizeof(wire::Ipv4Header) - sizeof(wire::UdpHeader) -
                                  sizeof(wire::Bth);

}  // namespace

Counter counter_for(wire::Defect defect) {
  switch (defect) {
    case wire::Defect::kBadIpHeader: return Counter::kDropBadIpHeader;
    case wire::Defect::kBadUdpLength: return Counter::kDropBadUdpLength;
    case wire::Defect::kRoceWithOptions: return Counter::kDropRoceWithOptions;
    case wire::Defect::kBadRoceVersion: return Counter::kDropBadRoceVersion;
    case wire::Defect::kUnknownOpcode: return Counter::kDropUnknownOpcode;
    case wire::Defect::kBadRoceLength: return Counter::kDropBadRoceLength;
    case wire::Defect::kNone:
    case wire::Defect::kTruncated: break;
  }
  return Counter::kDropTruncated;
}

Lane::Lane(std::unique_ptr<transport::Engine> engine, const Mempool& pool, Lcores& lcores,
           unsigned index)
    : engine_(std::move(engine)),
      pool_(pool),
      first_(lcores[0]),
      own_(lcores[index]),
      parcels_(make_ring(8 * kBurst, kOneThreadEachEnd, sizeof(Parcel))),
      built_(make_ring(4 * kBurst, kOneThreadEachEnd)),
      casualties_(make_ring(8 * kBurst, kOneThreadEachEnd, sizeof(Casualty))) {}

Lane::~Lane() { rte_pktmbuf_free_bulk(spares_.data() + spent_, kBurst - spent_); }

void Lane::deliver(transport::QueuePair& qp, const rte_mbuf* frame, const wire::Packet& packet,
                   const steering::Delivery& delivery) {
  const wire::Headers& headers = delivery.decapsulate ? packet.inner : packet.outer;
  transport::Counters& counters = engine_->counters();
  if (qp.type() == IBV_QPT_RAW_PACKET) {
    const bool checksums_hold =
        (!delivery.decapsulate && port_vouches_for(frame)) || checksums_are_right(headers);
    transport::receive_frame(qp.setup().spread ? qp.setup().spread(packet) : qp,
                             {delivery.decapsulate ? packet.tunnel_payload : packet.frame,
                              delivery.tag, checksums_hold});
  } else if (packet.outer.defect != wire::Defect::kNone) {
    counters.add(counter_for(packet.outer.defect));
  } else if (!headers.is_roce()) {
    counters.add(Counter::kDropWrongService);
  } else if (!wire::icrc_is_valid(headers.roce.datagram, engine_->dma().next_landing())) {
    counters.add(Counter::kDropBadIcrc);
  } else {
    counters.add(Counter::kRxRocePackets);
    // Another QP may have dropped the same frame.
    const std::optional<Counter> earlier_drop = std::exchange(counters.last_drop, std::nullopt);
    qp.handle_packet(headers.roce, delivery.tag);
    if (counters.last_drop) return;
    counters.last_drop = earlier_drop;
    counters.add(Counter::kRxQpPackets);
  }
}

bool Lane::refill_buffers() {
  if (spent_ != 0 && rte_pktmbuf_alloc_bulk(pool_.get(), spares_.data(), spent_) != 0) return false;
  for (uint32_t i = 0; i < spent_; ++i) {
    spares_[i]->data_off = kFrameOffset;
    buffers_[i] = rte_pktmbuf_mtod(spares_[i], uint8_t*);
  }
  spent_ = 0;
  return true;
}

unsigned Lane::build(std::span<rte_mbuf*, kBurst> frames) {
  if (!refill_buffers()) return 0;
  transport::TxBatch batch(buffers_);
  engine_->poll_transmit(batch);
  unsigned count = 0;
  for (const transport::TxBatch::Frame& frame : batch.frames()) {
    rte_mbuf* buffer = spares_[spent_++];
    buffer->pkt_len = buffer->data_len = frame.length;
    set_sender(buffer, frame.sender != nullptr ? value_of(frame.sender->number()) : 0);
    if (frame.wants_checksums) ask_for_checksums(buffer);
    if (frame.length != 0) {
      frames[count++] = buffer;
    } else {
      rte_pktmbuf_free(buffer);
    }
  }
  return count;
}

bool Lane::poll(Time now) {
  engine_->set_time(std::max(now, engine_->now()));
  const bool received = receive_parcels();
  engine_->handle_timeouts();
  if (!can_send()) return received;
  std::array<rte_mbuf*, kBurst> frames;
  const unsigned count = build(frames);
  rte_ring_sp_enqueue_bulk(built_.get(), reinterpret_cast<void**>(frames.data()), count, nullptr);
  if (count != 0) first_.wake();
  return true;
}

bool Lane::can_send() const {
  return engine_->has_work() && rte_ring_free_count(built_.get()) >= kBurst;
}

Lane::Time Lane::next_deadline() const {
  const bool is_due = rte_ring_empty(parcels_.get()) == 0 || can_send();
  return is_due ? engine_->now() : engine_->next_deadline();
}

bool Lane::receive_parcels() {
  std::array<Parcel, kBurst> parcels;
  const std::span taken(
      parcels.data(), rte_ring_sc_dequeue_burst_elem(parcels_.get(), parcels.data(), sizeof(Parcel),
                                                     kBurst, nullptr));
  if (taken.empty()) return false;
  for (const Parcel& parcel : taken) {
    engine_->counters().last_drop.reset();
    // The queue pair may have gone, or moved, since the frame was steered.
    transport::QueuePair* qp = engine_->qps().find(value_of(parcel.delivery.qpn));
    if (qp == nullptr || &qp->engine() != engine_.get()) {
      engine_->counters().add(Counter::kDropUnknownQp);
    } else {
      deliver(*qp, parcel.frame, wire::parse(bytes_in(parcel.frame)), parcel.delivery);
    }
    if (parcel.reports_drop) report_drop(parcel.frame);
  }
  engine_->settle();
  for (const Parcel& parcel : taken) rte_pktmbuf_free(parcel.frame);
  return true;
}

void Lane::report_drop(rte_mbuf* frame) {
  transport::Counters& counters = engine_->counters();
  if (!counters.last_drop) return;
  if (rte_ring_full(casualties_.get()) != 0) return counters.add(Counter::kCaptureMissed);
  rte_mbuf_refcnt_update(frame, 1);
  Casualty casualty{frame, *counters.last_drop};
  rte_ring_sp_enqueue_elem(casualties_.get(), &casualty, sizeof(casualty));
  first_.wake();
}

bool Lane::has_casualties() const { return rte_ring_empty(casualties_.get()) == 0; }

std::optional<Lane::Casualty> Lane::take_casualty() {
  Casualty casualty{};
  if (rte_ring_sc_dequeue_elem(casualties_.get(), &casualty, sizeof(casualty)) != 0)
    return std::nullopt;
  return casualty;
}

bool Lane::has_room_for_burst() const { return rte_ring_free_count(parcels_.get()) >= 2 * kBurst; }

bool Lane::hand_over(rte_mbuf* frame, const steering::Delivery& delivery, bool reports_drop) {
  if (rte_ring_full(parcels_.get()) != 0) return false;
  rte_mbuf_refcnt_update(frame, 1);
  Parcel parcel{frame, delivery, reports_drop};
  rte_ring_sp_enqueue_elem(parcels_.get(), &parcel, sizeof(parcel));
  was_handed_ = true;
  return true;
}

void Lane::wake_if_handed() {
  if (std::exchange(was_handed_, false)) own_.wake();
}

bool Lane::has_built() const { return rte_ring_empty(built_.get()) == 0; }

unsigned Lane::take_built(std::span<rte_mbuf*, kBurst> frames) {
  const unsigned count = rte_ring_sc_dequeue_burst(
      built_.get(), reinterpret_cast<void**>(frames.data()), kBurst, nullptr);
  // It may have gone to sleep for want of room.
  if (count != 0) own_.wake();
  return count;
}

}  // namespace urnic::dataplane
