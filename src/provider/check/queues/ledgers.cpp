#include "provider/check/queues/ledgers.h"

namespace urnic::provider::check {
namespace {

template <typename Map, typename Key>
auto* value_or_null(Map& map, const Key& key) {
  const auto found = map.find(key);
  return found != map.end() ? &found->second : nullptr;
}

}  // namespace

Ledgers::Ledgers(const Services& services)
    : services_(services),
      cqs_(services.heap),
      sends_(services.heap),
      receives_(services.heap),
      by_cookie_(services.heap),
      shared_(services.heap) {}

void Ledgers::add_cq(Cq& cq, bool ignores_overrun, const Stack* stack) {
  cqs_.emplace(&cq, CqLedger{cq, stack, ignores_overrun});
}

void Ledgers::add_qp(Device& device, Qp& qp, const Stack* stack) {
  const ibv_qp& base = qp.qp_base;
  if (qp.sends) {
    SendLedger& sends =
        sends_.try_emplace(&qp, services_, device, qp, ledger_of(base.send_cq), stack)
            .first->second;
    by_cookie_[qp.sends->credits.cookie()] = {.qp = &qp, .sends = &sends};
  }
  if (qp.receives) {
    add_receives(&base, device,
                 {.queue = *qp.receives,
                  .owner = "the QP was created",
                  .stack = stack,
                  .number = base.qp_num,
                  .type = base.qp_type,
                  .doorbell = qp.doorbell,
                  .max_wr = qp.stated_cap.max_recv_wr,
                  .max_sge = qp.stated_cap.max_recv_sge},
                 nullptr);
    by_cookie_[qp.receives->credits.cookie()].qp = &qp;
    find_receives(&base)->attach(base.handle, ledger_of(base.recv_cq));
  } else if (ReceiveLedger* srq = find_receives(base.srq)) {
    srq->attach(base.handle, ledger_of(base.recv_cq));
    shared_.emplace(QpOnCq(&Cq::of(base.recv_cq), base.qp_num), Route{.qp = &qp, .receives = srq});
  }
}

void Ledgers::add_receives(const void* owner, Device& device, ReceiveLedger::Setup setup,
                           ibv_cq* cq) {
  if (cq != nullptr) setup.cq = &ledger_of(cq);
  ReceiveLedger& ledger = receives_.try_emplace(owner, services_, device, setup).first->second;
  if (!setup.queue.is_shared()) {
    by_cookie_[setup.queue.credits.cookie()] = {.receives = &ledger};
  } else if (cq != nullptr) {
    shared_.emplace(QpOnCq(&Cq::of(cq), 0), Route{.receives = &ledger});
  }
}

SendLedger* Ledgers::find_sends(const Qp& qp) { return value_or_null(sends_, &qp); }

ReceiveLedger* Ledgers::find_receives(const void* owner) { return value_or_null(receives_, owner); }

void Ledgers::complete(const Cq& cq, const abi::Completion& completion, const Stack* poll) {
  const Route* route = value_or_null(by_cookie_, completion.cookie);
  if (route == nullptr) return complete_shared(cq, completion, poll);
  if (route->sends != nullptr) {
    route->sends->complete(completion, poll);
  } else {
    route->receives->complete(completion, poll);
  }
  if (completion.status == IBV_WC_SUCCESS) return;
  if (route->qp == nullptr) return route->receives->fail();
  // After a failed send, the other types of QP go on receiving, and can be made to send again.
  const ibv_qp_type type = route->qp->qp_base.qp_type;
  if (route->sends == nullptr || type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND) fail(*route->qp);
}

void Ledgers::complete_shared(const Cq& cq, const abi::Completion& completion, const Stack* poll) {
  for (const uint32_t number : {completion.qp_number, 0U}) {
    const auto [first, last] = shared_.equal_range({&cq, number});
    for (auto next = first; next != last; ++next) {
      if (next->second.receives->complete(completion, poll)) return;
    }
  }
}

void Ledgers::verify_outstanding(const Qp& qp, Place end) {
  const ibv_qp& base = qp.qp_base;
  if (const SendLedger* sends = find_sends(qp)) sends->verify_outstanding(end, {});
  const ReceiveLedger* receives = qp.receives ? find_receives(&base) : find_receives(base.srq);
  if (receives != nullptr && receives->qp_count() == 1) receives->verify_outstanding(end, {});
}

void Ledgers::verify_outstanding(const ibv_context* context, Place end, Range dead_frames) {
  const auto verify = [&](const auto& ledgers) {
    for (const auto& [owner, ledger] : ledgers) {
      if (context == nullptr || &ledger.device.context == context)
        ledger.verify_outstanding(end, dead_frames);
    }
  };
  verify(sends_);
  verify(receives_);
}

void Ledgers::fail(const Qp& qp) {
  if (SendLedger* sends = find_sends(qp)) sends->fail();
  if (ReceiveLedger* receives = find_receives(&qp.qp_base)) receives->fail();
}

void Ledgers::clear(const Qp& qp) {
  const ibv_qp& base = qp.qp_base;
  if (SendLedger* sends = find_sends(qp)) sends->clear();
  if (ReceiveLedger* receives = find_receives(&base)) receives->clear();
  ReceiveLedger* srq = find_receives(base.srq);
  if (srq == nullptr) return;
  const Cq& cq = Cq::of(base.recv_cq);
  const uint32_t ready = cq.count_ready(cq.polled);
  for (uint32_t i = 0; i < ready; ++i) {
    const abi::Completion& purged = cq.ring.entry(cq.polled + i);
    if (purged.qp_number == base.qp_num && purged.cookie == 0) srq->complete(purged, nullptr);
  }
}

void Ledgers::remove_qp(const Qp& qp) {
  const ibv_qp& base = qp.qp_base;
  if (sends_.erase(&qp) != 0) by_cookie_.erase(qp.sends->credits.cookie());
  remove_receives(&base);
  if (ReceiveLedger* srq = find_receives(base.srq)) {
    srq->detach(base.handle);
    shared_.erase({&Cq::of(base.recv_cq), base.qp_num});
  }
}

void Ledgers::remove_receives(const void* owner) {
  ReceiveLedger* ledger = find_receives(owner);
  if (ledger == nullptr) return;
  const ReceiveLedger::Setup& setup = ledger->setup;
  by_cookie_.erase(setup.queue.credits.cookie());
  if (setup.queue.is_shared() && setup.cq != nullptr) {
    const auto [first, last] = shared_.equal_range({&setup.cq->cq, 0});
    shared_.erase(std::find_if(first, last,
                               [&](const auto& entry) { return entry.second.receives == ledger; }));
  }
  receives_.erase(owner);
}

void Ledgers::remove_all_of(const Device& device) {
  const auto is_routed_there = [&](const auto& entry) {
    const Route& route = entry.second;
    return &(route.sends != nullptr ? route.sends->device : route.receives->device) == &device;
  };
  const auto is_there = [&](const auto& entry) { return &entry.second.device == &device; };
  std::erase_if(by_cookie_, is_routed_there);
  std::erase_if(shared_, is_routed_there);
  std::erase_if(sends_, is_there);
  std::erase_if(receives_, is_there);
  std::erase_if(cqs_, [&](const auto& entry) { return entry.first->context == &device.context; });
}

}  // namespace urnic::provider::check
