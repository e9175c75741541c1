// The unconnected queue pairs, UD and raw packet, where each message is one frame.
#pragma once

#include "transport/tx_batch.h"
#include "wire/packet.h"

namespace urnic::transport {

/// The bytes at the start of every UD receive that are kept for the IP header.
inline constexpr uint32_t kGrhBytes = 40;

/// Sends at most `budget` frames. True if it stopped only for that reason.
bool transmit_datagrams(QueuePair& qp, TxBatch& batch, uint32_t budget);

void receive_datagram(QueuePair& qp, const wire::RocePacket& packet, uint32_t flow_tag);

/// A frame that steering has given to a raw packet QP.
struct RawFrame {
  wire::Bytes bytes;
  uint32_t flow_tag = 0;
  bool checksums_are_right = false;
};

/// The frame's bytes must stay in place until the engine settles.
void receive_frame(QueuePair& qp, const RawFrame& frame);

}  // namespace urnic::transport
