#include "provider/check/queues/receive_ledger.h"

#include <ranges>

namespace urnic::provider::check {

ReceiveLedger::ReceiveLedger(const Services& services, Device& device, const Setup& setup)
    : Queue(device, setup.number, setup.type, false),
      setup(setup),
      services_(services),
      qps_(services.heap),
      qps_on_cq_(services.heap),
      cq_(setup.cq),
      receives_(services.heap) {}

void ReceiveLedger::attach(abi::Handle qp, CqLedger& cq) {
  qps_.emplace(qp, &cq);
  ++qps_on_cq_[&cq];
  choose_cq();
}

void ReceiveLedger::detach(abi::Handle qp) {
  CqLedger* const cq = qps_.extract(qp).mapped();
  if (--qps_on_cq_[cq] == 0) qps_on_cq_.erase(cq);
  choose_cq();
}

void ReceiveLedger::choose_cq() {
  CqLedger* const chosen = qps_on_cq_.size() == 1 ? qps_on_cq_.begin()->first : setup.cq;
  if (chosen == cq_) return;
  if (cq_ != nullptr) cq_->expected -= receives_.size();
  cq_ = chosen;
  if (cq_ != nullptr) cq_->expected += receives_.size();
}

bool ReceiveLedger::is_working() const {
  return setup.cq != nullptr || std::ranges::any_of(std::views::keys(qps_), [&](abi::Handle qp) {
           return device.is_qp_working(qp);
         });
}

void ReceiveLedger::check_room(const ibv_recv_wr& request, uint32_t waiting, const Stack* stack) {
  const bool has_room = waiting < setup.max_wr;
  if (has_room && std::cmp_less_equal(request.num_sge, setup.max_sge)) return;
  const Description finding{
      Kind::kCapacityExceeded,
      subject(request.wr_id),
      {Place{"the request was posted", stack}, Place{setup.owner, setup.stack}}};
  if (has_room) {
    return services_.findings.report(finding,
                                     "a receive has %d scatter entries, and its queue allows %u",
                                     request.num_sge, setup.max_sge);
  }
  services_.findings.report(finding, "a receive was posted to a full queue, which holds %u",
                            setup.max_wr);
}

abi::ShadowPosition ReceiveLedger::admit(const ibv_recv_wr& request, uint32_t index,
                                         const Stack* stack) {
  Request& receive =
      receives_
          .emplace(std::piecewise_construct, std::tuple(static_cast<uint16_t>(index)),
                   std::forward_as_tuple(*this, stack, request.wr_id, services_.heap))
          ->second;
  if (cq_ != nullptr) cq_->expect(services_.findings, receive);
  if (!has_failed_)
    services_.buffers.add(receive, std::span(request.sg_list, request.num_sge), services_.diverts);
  return receive.shadow.position;
}

bool ReceiveLedger::complete(const abi::Completion& completion, const Stack* poll) {
  auto found = receives_.lower_bound(completion.entry_index);
  const auto has_index = [&] {
    return found != receives_.end() && found->first == completion.entry_index;
  };
  while (has_index() && found->second.wr_id != completion.wr_id) ++found;
  if (!has_index()) return false;
  if (poll != nullptr && completion.status == IBV_WC_SUCCESS)
    services_.buffers.complete(found->second, poll, &completion);
  BufferTable::remove(found->second);
  receives_.erase(found);
  if (cq_ != nullptr) --cq_->expected;
  return true;
}

void ReceiveLedger::verify_outstanding(Place end, Range dead_frames) const {
  // Only the question about a QP is answered between the daemon's passes.
  if (qps_.empty()) return;
  for (const Request& request : std::views::values(receives_))
    services_.buffers.verify_outstanding(request, end, dead_frames);
}

void ReceiveLedger::fail() {
  if (std::exchange(has_failed_, true)) return;
  for (Request& receive : std::views::values(receives_)) BufferTable::abandon(receive);
}

void ReceiveLedger::clear() {
  for (Request& receive : std::views::values(receives_)) BufferTable::remove(receive);
  if (cq_ != nullptr) cq_->expected -= receives_.size();
  receives_.clear();
  has_failed_ = false;
}

}  // namespace urnic::provider::check
