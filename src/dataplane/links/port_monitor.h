// Asks a DPDK driver for its link state and its count of missed frames, on a thread of its own.
// Either answer can take milliseconds: ice asks its firmware for the link state, and iavf asks the
// host's driver for the counts. A thread that waited for them under the control lock would stall
// every program's commands.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace urnic::dataplane {

class PortMonitor {
 public:
  /// The port has been started, and must not be stopped while the monitor lives.
  explicit PortMonitor(uint16_t port);

  [[nodiscard]] bool is_up() const { return is_up_.load(std::memory_order_relaxed); }
  /// The frames that the port had no room for, since the last call.
  uint64_t take_missed() { return new_missed_.exchange(0, std::memory_order_relaxed); }

 private:
  void run(const std::stop_token& stop);
  void read_link_state();
  void read_missed_frames();

  uint16_t port_;
  uint64_t total_missed_ = 0;
  std::atomic<bool> is_up_ = false;
  std::atomic<uint64_t> new_missed_ = 0;
  std::jthread thread_;
};

}  // namespace urnic::dataplane
