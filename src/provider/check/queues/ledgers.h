// The ledgers of all the process's queues, and the way from a completion to its request.
#pragma once

#include <unordered_map>

#include "provider/check/queues/receive_ledger.h"
#include "provider/check/queues/send_ledger.h"

namespace urnic::provider::check {

/// A receive queue is known by the address of its ibv_qp, ibv_srq or ibv_wq. An object that was
/// made before a fork has no ledger, and calls about it do nothing.
class Ledgers {
 public:
  explicit Ledgers(const Services& services);

  void add_cq(Cq& cq, bool ignores_overrun, const Stack* stack);
  void add_qp(Device& device, Qp& qp, const Stack* stack);
  /// For an SRQ or a work queue. `cq` is the one that all its completions go to, or null.
  void add_receives(const void* owner, Device& device, ReceiveLedger::Setup setup, ibv_cq* cq);

  SendLedger* find_sends(const Qp& qp);
  ReceiveLedger* find_receives(const void* owner);

  /// For a completion that the program is about to be given.
  void complete(const Cq& cq, const abi::Completion& completion, const Stack* poll);
  /// Compares the buffers of requests that are about to end without a poll: those of a QP, and of
  /// its SRQ if that has no other.
  void verify_outstanding(const Qp& qp, Place end);
  /// The same for the queues of a context, or for all if it is null.
  void verify_outstanding(const ibv_context* context, Place end, Range dead_frames);
  void fail(const Qp& qp);
  /// For a QP that has been reset or destroyed. It needs the lock of the QP's receive CQ.
  void clear(const Qp& qp);

  void remove_cq(const Cq& cq) { cqs_.erase(&cq); }
  void remove_qp(const Qp& qp);
  void remove_receives(const void* owner);
  void remove_all_of(const Device& device);

 private:
  /// What a completion's cookie or QP number leads to.
  struct Route {
    const Qp* qp = nullptr;
    SendLedger* sends = nullptr;
    ReceiveLedger* receives = nullptr;
  };
  using QpOnCq = std::pair<const Cq*, uint32_t>;

  CqLedger& ledger_of(ibv_cq* cq) { return cqs_.at(&Cq::of(cq)); }
  void complete_shared(const Cq& cq, const abi::Completion& completion, const Stack* poll);

  const Services& services_;
  std::pmr::unordered_map<const Cq*, CqLedger> cqs_;
  std::pmr::unordered_map<const Qp*, SendLedger> sends_;
  std::pmr::unordered_map<const void*, ReceiveLedger> receives_;
  std::pmr::unordered_map<uint64_t, Route> by_cookie_;
  /// The completions of an SRQ have no cookie. Those of an XRC SRQ are filed under the number 0.
  std::pmr::multimap<QpOnCq, Route> shared_;
};

}  // namespace urnic::provider::check
