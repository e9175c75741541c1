// The unconnected queue pairs, UD and raw packet, where each message is one frame.
#pragma once

#include <optional>

#include "abi/work_queue.h"
#include "transport/diagnostics/fault.h"
#include "transport/tx_batch.h"
#include "wire/packet.h"

namespace urnic::transport {

struct SendRequest;

/// The bytes at the start of every UD receive that are kept for the IP header.
inline constexpr uint32_t kGrhBytes = 40;

/// The part of a queue pair that only UD and raw packet QPs have.
class DatagramPart {
 public:
  explicit DatagramPart(QueuePair& qp) : qp_(qp) {}

  void start(wire::Psn first) { next_psn_ = first; }
  [[nodiscard]] wire::Psn next_psn() const { return next_psn_; }

  /// Sends at most `budget` frames. True if it stopped only for that reason.
  bool transmit(TxBatch& batch, uint32_t budget);
  void handle_packet(const wire::RocePacket& packet, uint32_t flow_tag);

 private:
  /// The route of a turn's last packet, which the next is likely to take too.
  struct LastRoute {
    abi::AddressVector vector;
    std::optional<wire::RoceRoute> route;
  };

  Fault send_head(TxBatch& batch, LastRoute& last);
  uint8_t* open_packet(const SendRequest& request, const wire::RoceRoute& route, TxBatch& batch);

  QueuePair& qp_;
  wire::Psn next_psn_;
};

/// A frame that steering has given to a raw packet QP.
struct RawFrame {
  wire::Bytes bytes;
  uint32_t flow_tag = 0;
  bool checksums_are_right = false;
};

/// The frame's bytes must stay in place until the engine settles.
void receive_frame(QueuePair& qp, const RawFrame& frame);

}  // namespace urnic::transport
