// The outstanding receives of a QP, an SRQ or a work queue.
#pragma once

#include <map>

#include "provider/check/queues/cq_ledger.h"
#include "provider/check/queues/services.h"
#include "provider/datapath/work_queues.h"

namespace urnic::provider::check {

class ReceiveLedger final : public Queue {
 public:
  struct Setup {
    ReceiveQueue& queue;
    const char* owner;  ///< such as "the SRQ was created"
    const Stack* stack;
    uint32_t number = 0;  ///< of the QP or the work queue
    ibv_qp_type type{};
    uint32_t doorbell = 0;
    uint32_t max_wr;
    uint32_t max_sge;
    /// The CQ of a work queue or an XRC SRQ, whose QPs the shim does not know.
    CqLedger* cq = nullptr;
  };

  ReceiveLedger(const Services& services, Device& device, const Setup& setup);
  ~ReceiveLedger() { clear(); }

  /// Adds or removes a QP that takes these receives, and has their completions on `cq`.
  void attach(abi::Handle qp, CqLedger& cq);
  void detach(abi::Handle qp);
  [[nodiscard]] size_t qp_count() const { return qps_.size(); }

  // As in ReceiveQueue::Inspector.
  void check_room(const ibv_recv_wr& request, uint32_t waiting, const Stack* stack);
  abi::ShadowPosition admit(const ibv_recv_wr& request, uint32_t index, const Stack* stack);

  /// Ends the receive that has this completion, and is false if there is none. Without `poll`, the
  /// completion is being discarded.
  bool complete(const abi::Completion& completion, const Stack* poll);
  /// As in BufferTable, for each request.
  void verify_outstanding(Place end, Range dead_frames) const;
  /// The queue has failed, and will only flush its receives.
  void fail();
  /// The queue has been reset.
  void clear();

  [[nodiscard]] bool is_working() const override;

  Setup setup;

 private:
  void choose_cq();

  const Services& services_;
  std::pmr::map<abi::Handle, CqLedger*> qps_;
  std::pmr::map<CqLedger*, size_t> qps_on_cq_;
  /// Where all the completions go. Null if they are spread in a way that only the program knows.
  CqLedger* cq_;
  /// By the index that a completion gives. An SRQ's receives complete in any order.
  std::pmr::multimap<uint16_t, Request> receives_;
  bool has_failed_ = false;
};

}  // namespace urnic::provider::check
