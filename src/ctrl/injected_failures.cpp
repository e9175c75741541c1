#include "ctrl/injected_failures.h"

#include <fmt/format.h>

#include "abi/error.h"
#include "transport/qp_transitions.h"

namespace urnic::ctrl {

transport::QueuePair& DeviceFaults::find(wire::Qpn number) const {
  if (transport::QueuePair* qp = device_.engine().qps().find(value_of(number))) return *qp;
  throw abi::Error(ENOENT, fmt::format("{} has no QP {:#x}; `urnic qp` lists them",
                                       device_.settings().name, value_of(number)));
}

void DeviceFaults::force_error(wire::Qpn number) {
  transport::QueuePair& qp = find(number);
  if (qp.state() == IBV_QPS_RESET || qp.state() == IBV_QPS_ERR) {
    throw abi::Error(EINVAL, fmt::format("QP {:#x} is in {}, and cannot fail from there",
                                         value_of(number), transport::name_of(qp.state())));
  }
  qp.fail(transport::Fault::kForcedError);
  qp.engine().settle();
}

void DeviceFaults::force_status(ibv_wc_status status, std::optional<wire::Qpn> number) {
  device_.engine().force_status({status, number ? find(*number).number() : wire::Qpn{}});
}

void DeviceFaults::fail_fatally() {
  ++fatal_errors_;
  device_.raise(IBV_EVENT_DEVICE_FATAL);
  device_.engine().qps().for_each([](transport::QueuePair& qp) {
    if (qp.state() == IBV_QPS_RESET) return;
    qp.fail(transport::Fault::kDeviceFatal);
    qp.engine().settle();
  });
  if (fatal_observer_) fatal_observer_();
}

void DeviceFaults::clear() {
  orders_ = {};
  device_.engine().force_status({});
}

void DeviceFaults::count_call(Verb verb) {
  Order& order = orders_[static_cast<size_t>(verb)];
  if (order.calls_left == 0 || --order.calls_left != 0) return;
  throw abi::Error(
      ENOMEM, fmt::format("it failed on command, as call {} since `urnic fault verb`", order.nth));
}

void DeviceFaults::check_alive(uint64_t then) const {
  if (fatal_errors_ == then) return;
  throw abi::Error(EIO, fmt::format("{} has had a fatal error, on command; destroy the context's "
                                    "objects, close it and open the device again",
                                    device_.settings().name));
}

}  // namespace urnic::ctrl
