#include "transport/qp/failures.h"

#include <utility>

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

constexpr Time kDropReportInterval = std::chrono::seconds(1);

}  // namespace

/// Counts and records a fault that stops the QP.
void Failures::report(Fault fault, const Evidence& evidence) {
  if (const auto counter = info_of(fault).counter) qp_.count(*counter);
  qp_.activity().last_fault = fault;
  qp_.sender().flag_next_error();
  qp_.receiver().flag_next_error();
  // The device's one incident stands for those of all its QPs.
  if (fault == Fault::kDeviceFatal) return;
  qp_.engine().incidents().record({fault, false, qp_.sketch(), evidence});
}

void Failures::fail(Fault fault, const Evidence& evidence) {
  if (qp_.state() == IBV_QPS_ERR) return;
  report(fault, evidence);
  if (const auto event = info_of(fault).event) qp_.engine().completions().add_event(qp_, *event);
  qp_.enter_error();
}

void Failures::fail_send(Fault fault) {
  report(fault, qp_.sender().evidence(fault, failed_copy_));
  qp_.sender().abort(fault);
  qp_.enter_send_error();
}

void Failures::fail_request(Fault fault, wire::Psn psn, const Evidence& evidence) {
  if (ConnectedPart* part = qp_.connected()) part->responder().forget_late_write();
  if (qp_.is_reliable()) qp_.connected()->replies().owe_fatal_nak(info_of(fault).nak.value(), psn);
  qp_.sender().flag_next_error();
  qp_.receiver().flag_next_error();
  qp_.receiver().abort(fault);
  fail(fault, evidence);
}

void Failures::handle_failed_copy(const FailedCopy& copy, bool is_blamed) {
  failed_copy_ = {.address = copy.address,
                  .actual = copy.length,
                  .program_has_ended = copy.program_has_ended,
                  .extent_kind = copy.kind};
  switch (copy.role) {
    case Origin::Role::kRequestData:
      if (qp_.is_reliable()) return qp_.connected()->requester().fail_unreadable_entry(copy.marker);
      [[fallthrough]];
    case Origin::Role::kResponseData:
      if (!is_blamed) return fail_send(Fault::kLocalMemory);
      report(Fault::kLocalMemory, failed_copy_);
      return qp_.enter_send_error();
    case Origin::Role::kReceiveData:
      if (is_blamed) qp_.receiver().abort(Fault::kNone);
      return fail_request(Fault::kReceiveMemory, wire::Psn(copy.marker), failed_copy_);
    case Origin::Role::kTargetData:
      return fail_request(Fault::kTargetMemory, wire::Psn(copy.marker), failed_copy_);
  }
}

void Failures::note_drop(Fault fault, const Evidence& evidence) {
  if (qp_.engine().now() >= drops_noted_until_) {
    drops_noted_until_ = qp_.engine().now() + kDropReportInterval;
    drops_noted_ = 0;
  }
  const uint64_t kind = uint64_t{1} << static_cast<unsigned>(fault);
  if ((std::exchange(drops_noted_, drops_noted_ | kind) & kind) != 0) return;
  qp_.engine().incidents().record({fault, true, qp_.sketch(), evidence});
}

/// A reliable sender finds out for itself, and a QP that has stopped is meant to lose messages.
void Failures::drop_stray(const wire::RocePacket& packet, Counter counter) {
  qp_.count(counter);
  if (qp_.is_reliable() || qp_.state() == IBV_QPS_ERR || qp_.state() == IBV_QPS_RESET) return;
  note_drop(qp_.can_receive() ? Fault::kWrongPeer : Fault::kNotReady,
            {.operation = packet.info->operation, .source = packet.source()});
}

}  // namespace urnic::transport
