// What a fault does to a queue pair: which work request gets the error, what the peer and the
// program are told, and which state the QP is left in.
#pragma once

#include "transport/diagnostics/incident.h"
#include "transport/memory/dma.h"
#include "wire/packet.h"

namespace urnic::transport {

class Failures {
 public:
  explicit Failures(QueuePair& qp) : qp_(qp) {}

  /// Stops the QP for a fault that no work request is to blame for.
  [[gnu::cold, gnu::noinline]] void fail(Fault fault, const Evidence& evidence);
  /// Ends the head of the send queue with the fault, and flushes the rest.
  [[gnu::cold, gnu::noinline]] void fail_send(Fault fault);
  /// Refuses the peer's packet with that PSN, and stops the QP.
  [[gnu::cold, gnu::noinline]] void fail_request(Fault fault, wire::Psn psn,
                                                 const Evidence& evidence);
  /// `is_blamed` says that the work request at fault already has its error completion.
  [[gnu::cold, gnu::noinline]] void handle_failed_copy(const FailedCopy& copy, bool is_blamed);

  /// Records why an unreliable message was dropped, at most once a second for each reason.
  [[gnu::cold, gnu::noinline]] void note_drop(Fault fault, const Evidence& evidence);
  /// Counts a packet that came too early or from the wrong address.
  [[gnu::cold, gnu::noinline]] void drop_stray(const wire::RocePacket& packet, Counter counter);

 private:
  void report(Fault fault, const Evidence& evidence);

  QueuePair& qp_;
  Evidence failed_copy_;  ///< kept until the send entry at fault is the oldest
  Time drops_noted_until_{};
  uint64_t drops_noted_ = 0;  ///< a bit for each fault
  static_assert(kFaultCount <= 64);
};

}  // namespace urnic::transport
