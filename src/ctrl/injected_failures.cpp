#include "ctrl/injected_failures.h"

#include <fmt/format.h>

#include "abi/error.h"
#include "ctrl/stalled.h"
#include "transport/qp_transitions.h"
#include "transport/queue_pair.h"

namespace urnic::ctrl {

void InjectedFailures::refuse_unknown(wire::Qpn number) const {
  throw abi::Error(ENOENT, fmt::format("{} has no QP {:#x}; `urnic qp` lists them",
                                       device_.settings().name, value_of(number)));
}

void InjectedFailures::force_error(wire::Qpn number) {
  const bool exists = device_.call_with_qp(number, [&](transport::QueuePair& qp) {
    if (qp.memory_hold().is_stalled()) throw Stalled{};
    if (qp.state() == IBV_QPS_RESET || qp.state() == IBV_QPS_ERR) {
      throw abi::Error(EINVAL, fmt::format("QP {:#x} is in {}, and cannot fail from there",
                                           value_of(number), transport::name_of(qp.state())));
    }
    qp.fail(transport::Fault::kForcedError);
    qp.engine().settle();
  });
  if (!exists) refuse_unknown(number);
}

void InjectedFailures::force_status(ibv_wc_status status, std::optional<wire::Qpn> number) {
  if (number && !device_.tables().qps.owner_of(value_of(*number))) refuse_unknown(*number);
  device_.tables().forced_status = {status, number.value_or(wire::Qpn{})};
}

void InjectedFailures::begin_fatal_error() {
  ++fatal_errors_;
  device_.raise(IBV_EVENT_DEVICE_FATAL);
  for (unsigned lcore = 0; lcore < device_.lcores().size(); ++lcore) {
    device_.tables().qps.for_each(
        lcore, [&](const transport::QueuePair& qp) { qps_to_stop_.push_back(qp.number()); });
  }
}

void InjectedFailures::finish_fatal_error() {
  device_.lcores().call_each([&](unsigned lcore) {
    transport::Engine& engine = device_.lane(lcore).engine();
    std::erase_if(qps_to_stop_, [&](wire::Qpn number) {
      transport::QueuePair* qp = engine.find_qp(number);
      if (qp == nullptr) return !device_.tables().qps.owner_of(value_of(number));
      if (qp->memory_hold().is_stalled()) return false;
      if (qp->state() != IBV_QPS_RESET) qp->fail(transport::Fault::kDeviceFatal);
      engine.settle();
      return true;
    });
  });
  if (!qps_to_stop_.empty()) throw Stalled{};
  if (fatal_observer_) fatal_observer_();
}

void InjectedFailures::clear() {
  orders_ = {};
  device_.tables().forced_status = transport::DeviceTables::ForcedStatus{};
}

void InjectedFailures::count_call(Verb verb) {
  Order& order = orders_[static_cast<size_t>(verb)];
  if (order.calls_left == 0 || --order.calls_left != 0) return;
  throw abi::Error(
      ENOMEM, fmt::format("it failed on command, as call {} since `urnic fault verb`", order.nth));
}

void InjectedFailures::check_alive(uint64_t then) const {
  if (fatal_errors_ == then) return;
  throw abi::Error(EIO, fmt::format("{} has had a fatal error, on command; destroy the context's "
                                    "objects, close it and open the device again",
                                    device_.settings().name));
}

}  // namespace urnic::ctrl
