#include "dataplane/dpdk/rcu.h"

#include <rte_pause.h>
#include <rte_rcu_qsbr.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "dataplane/dpdk/race_notes.h"

namespace urnic::dataplane {

Rcu::Rcu(unsigned readers) {
  const size_t bytes = RTE_ALIGN_CEIL(rte_rcu_qsbr_get_memsize(readers), RTE_CACHE_LINE_SIZE);
  state_.reset(static_cast<rte_rcu_qsbr*>(std::aligned_alloc(RTE_CACHE_LINE_SIZE, bytes)));
  if (!state_) throw std::bad_alloc();
  rte_rcu_qsbr_init(state_.get(), readers);
  for (unsigned reader = 0; reader < readers; ++reader) {
    rte_rcu_qsbr_thread_register(state_.get(), reader);
  }
  note_ordered_elsewhere(state_.get(), bytes);
}

void Rcu::go_online(unsigned reader) { rte_rcu_qsbr_thread_online(state_.get(), reader); }

void Rcu::go_offline(unsigned reader) {
  note_given(this);
  rte_rcu_qsbr_thread_offline(state_.get(), reader);
}

void Rcu::end_pass(unsigned reader) {
  note_given(this);
  rte_rcu_qsbr_quiescent(state_.get(), reader);
}

/// DPDK's own wait only spins, which keeps a reader from running if it needs this thread's core.
void Rcu::wait_for_readers() {
  using namespace std::chrono_literals;
  constexpr auto kShortPass = 5us;
  const uint64_t token = rte_rcu_qsbr_start(state_.get());
  // Pairs with the fence in go_online(): either the reader sees the change, or this sees it online.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const auto start = std::chrono::steady_clock::now();
  while (rte_rcu_qsbr_check(state_.get(), token, /*wait=*/false) == 0) {
    if (std::chrono::steady_clock::now() - start < kShortPass) {
      rte_pause();
    } else {
      std::this_thread::sleep_for(10us);
    }
  }
  note_taken(this);
}

}  // namespace urnic::dataplane
