// Congestion control for one connected queue pair, in both of its roles: it answers packets that a
// switch has marked with CNPs, and paces what the QP sends after CNPs from its peer. Until the
// first CNP, all that it does is to add up the bytes of each turn.
#pragma once

#include "abi/work_queue.h"
#include "transport/congestion/dcqcn.h"
#include "transport/qp/path.h"
#include "transport/tx_batch.h"

namespace urnic::transport {

class CongestionControl {
 public:
  CongestionControl(QueuePair& qp, const Path& path) : qp_(qp), path_(path) {}

  /// Learns the way to the peer, and makes the QP's packets ECN-capable.
  void connect(abi::AddressVector& vector);
  void reset() { state_ = {}; }

  void handle_mark();
  /// Sends the CNP that is owed, if any. Requires room.
  void transmit_cnp(TxBatch& batch);

  void handle_cnp();
  /// How many of `budget` packets may leave now.
  uint32_t allowance(uint32_t budget) { return state_.dcqcn.is_limiting() ? pace(budget) : budget; }
  void note_sent(uint32_t bytes);
  /// True if the QP may not send yet. It is then given a turn when it may.
  bool postpone() { return state_.dcqcn.is_limiting() && await_release(); }
  void handle_timeout();

 private:
  /// The bytes sent since a moment.
  struct Tally {
    Time since{};
    uint64_t bytes = 0;
  };

  struct State {
    Tally recent;
    Tally earlier;  ///< ends where `recent` begins
    Dcqcn dcqcn;
    Time release{};  ///< when the next packet is due
    Time next_cnp{};
    bool postponed = false;
    bool owes_cnp = false;
  };

  [[nodiscard]] bool is_on() const;
  [[nodiscard]] double measured_rate() const;
  uint32_t pace(uint32_t budget);
  bool await_release();

  QueuePair& qp_;
  const Path& path_;
  State state_;
  wire::RoceRoute cnp_route_;
};

}  // namespace urnic::transport
