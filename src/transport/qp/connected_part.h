// The part of a queue pair that only RC, UC and XRC have. It gives each packet of the peer to the
// requester or the responder, and divides each turn between them.
#pragma once

#include "transport/congestion/congestion.h"
#include "transport/qp/path.h"
#include "transport/requester/requester.h"
#include "transport/responder/responder.h"

namespace urnic::transport {

class ConnectedPart {
 public:
  ConnectedPart(QueuePair& qp, wire::Service service) : qp_(qp), path_{service} {}
  ConnectedPart(const ConnectedPart&) = delete;
  ConnectedPart& operator=(const ConnectedPart&) = delete;

  /// Follows a change of the QP's attributes. `peer_mac` is needed with IBV_QP_AV.
  void update_path(uint32_t mask, const wire::MacAddress& peer_mac);
  /// For a QP that is about to move to that engine.
  void move_to(Engine& engine);
  /// For the error state. Replies that are already owed still go out, so that the peer learns what
  /// did succeed.
  void stop();
  /// For a QP that is about to be reset or destroyed. The engine takes over the replies it owes.
  void disconnect();
  /// Follows the reset of the QP's attributes and queues.
  void reset();

  void handle_cnp(const wire::RocePacket& packet);
  /// `is_marked` says that a switch has marked the packet as having met congestion.
  void handle_packet(const wire::RocePacket& packet, uint32_t flow_tag, bool is_marked);
  void handle_timeout();
  /// Sends at most `budget` packets. True if there are more to send.
  bool transmit(TxBatch& batch, uint32_t budget);
  /// True if congestion control holds the next turn back. It then schedules that turn itself.
  bool postpone_turn() { return congestion_.postpone(); }
  void transmit_acknowledgement(TxBatch& batch);

  [[nodiscard]] const Path& path() const { return path_; }
  Requester& requester() { return requester_; }
  [[nodiscard]] const Requester& requester() const { return requester_; }
  Responder& responder() { return responder_; }
  [[nodiscard]] const Responder& responder() const { return responder_; }
  ReplyQueue& replies() { return replies_; }

 private:
  QueuePair& qp_;
  Path path_;
  bool has_heard_from_peer_ = false;
  bool requests_get_odd_packet_ = false;
  Requester requester_{qp_, path_};
  Responder responder_{qp_, path_, replies_};
  ReplyQueue replies_{qp_, path_, responder_};
  CongestionControl congestion_{qp_, path_};
};

}  // namespace urnic::transport
