#include "dataplane/links/port_monitor.h"

#include <rte_ethdev.h>

#include <condition_variable>
#include <mutex>
#include <utility>

namespace urnic::dataplane {

PortMonitor::PortMonitor(uint16_t port) : port_(port) {
  read_link_state();
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void PortMonitor::run(const std::stop_token& stop) {
  constexpr auto kLinkInterval = std::chrono::milliseconds(100);
  constexpr unsigned kLinkReadsPerCount = 5;
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any timer;
  const auto is_stopped = [&] { return stop.stop_requested(); };
  for (unsigned reads = 1; !timer.wait_for(lock, stop, kLinkInterval, is_stopped); ++reads) {
    read_link_state();
    if (reads % kLinkReadsPerCount == 0) read_missed_frames();
  }
}

/// A driver that cannot tell is taken to be up.
void PortMonitor::read_link_state() {
  rte_eth_link link{};
  is_up_ = rte_eth_link_get_nowait(port_, &link) != 0 || link.link_status == RTE_ETH_LINK_UP;
}

void PortMonitor::read_missed_frames() {
  rte_eth_stats stats{};
  if (rte_eth_stats_get(port_, &stats) != 0) return;
  const uint64_t before = std::exchange(total_missed_, stats.imissed);
  // A NIC that has been reset counts from zero again.
  new_missed_ += stats.imissed >= before ? stats.imissed - before : stats.imissed;
}

}  // namespace urnic::dataplane
