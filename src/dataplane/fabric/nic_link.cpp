#include "dataplane/fabric/nic_link.h"

#include <rte_mbuf.h>

#include "dataplane/links/unfinished_frame.h"

namespace urnic::dataplane {

NicLink::NicLink(fabric::Network& network, fabric::NodeId nic, const FabricClock& clock,
                 const Mempool& pool)
    : network_(network), nic_(nic), clock_(clock), pool_(pool) {
  // A NIC chooses its next frames at the last moment, so that QPs take turns finely and an ACK
  // waits behind little.
  constexpr uint16_t kFramesAhead = 4;
  traits_ = {.driver = "fabric",
             .queues = {{.lcore = 0, .frames = &arrivals_}},
             .is_lossless = true,
             .is_in_memory = true,
             .takes_unfinished_frames = true,
             .burst_frames = kFramesAhead,
             .modelled_trust = network.layout().switch_settings(nic).trust};
}

void NicLink::collect_arrivals() {
  while (const fabric::PacketPointer packet = network_.receive(nic_)) {
    rte_mbuf* frame = pool_.make_frame({packet->bytes()});
    if (frame == nullptr) {
      ++missed_;
      continue;
    }
    source_of(frame).lacks_icrc = packet->lacks_icrc;
    arrivals_.push(frame);
  }
}

unsigned NicLink::send(unsigned /*lcore*/, std::span<rte_mbuf*> frames) {
  unsigned sent = 0;
  for (; sent != frames.size() && network_.can_send(nic_); ++sent) {
    rte_mbuf* frame = frames[sent];
    fabric::PacketPointer packet = network_.make_packet(frame->data_len);
    copy_with_lent_payload(frame, packet->bytes().data());
    packet->lacks_icrc = source_of(frame).lacks_icrc;
    network_.send(nic_, std::move(packet));
  }
  free_frames(frames.first(sent));
  return sent;
}

}  // namespace urnic::dataplane
