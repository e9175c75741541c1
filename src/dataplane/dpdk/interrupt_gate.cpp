#include "dataplane/dpdk/interrupt_gate.h"

#include <rte_interrupts.h>

#include <utility>

namespace urnic::dataplane {
namespace {

thread_local bool holds_gate = false;

}  // namespace

void InterruptGate::lock() {
  ++waiting_;
  mutex_.lock();
  --waiting_;
}

void release_gate_before_wait() {
  if (std::exchange(holds_gate, false)) interrupt_gate.unlock();
}

void take_gate_after_wait() {
  holds_gate = rte_thread_is_intr() != 0;
  if (holds_gate) interrupt_gate.lock();
}

}  // namespace urnic::dataplane
