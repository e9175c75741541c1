// Hosts on the model of a fabric, in virtual time.
#pragma once

#include <deque>

#include "fabric/network.h"
#include "harness.h"

namespace urnic::test {

/// Hosts that take their links for real ones, round one lossy switch that marks packets.
struct SwitchOptions {
  uint8_t hosts = 2;
  transport::CongestionSettings congestion{};
  double link_gbps = 10;
  /// The rate of host 0's link, if that is slower than the others.
  std::optional<double> bottleneck_gbps;
  Time delay = 10us;  ///< of each link, so a round trip has four
  uint32_t queue_frames = 1024;
  double loss = 0;  ///< on host 0's link
};

/// host0, host1 and so on, from `first`.
std::vector<std::string> host_names(unsigned first, unsigned count);

class Fabric {
 public:
  /// A connection whose requester always has `depth` requests posted.
  struct Flow {
    Flow(Host& from, Host& to, ibv_wr_opcode opcode, uint32_t length, const Options& options);
    void top_up();

    Endpoint requester;
    Endpoint responder;
    Work work;
    uint32_t depth = 16;
    uint32_t open = 0;
    uint64_t bytes = 0;
  };

  /// What happened in one call of run_for(). Queue figures are for the port to host 0.
  struct Report {
    std::vector<double> flow_gbps;
    double gbps = 0;
    double fairness = 0;    ///< Jain's index
    double mean_depth = 0;  ///< in full frames, sampled every 10 µs
    double max_depth = 0;
    uint64_t overflows = 0;  ///< at any port
  };

  /// Its hosts know that their links are modelled, and take their line rates from them.
  explicit Fabric(const fabric::Topology& topology);
  explicit Fabric(const SwitchOptions& options);

  Host& host(size_t index) { return hosts_[index]; }
  fabric::Network& network() { return network_; }
  Flow& add_flow(size_t from, size_t to, ibv_wr_opcode opcode, uint32_t length,
                 const Options& options = {});
  Report run_for(Time duration);

  /// Over all hosts.
  uint64_t count(Counter counter);
  /// Over all ports.
  [[nodiscard]] uint64_t count(fabric::PortCounter counter) const;
  [[nodiscard]] fabric::PortCounters counters_of(std::string_view port) const;

  /// Stands for the hosts' programs. It runs whenever that host may have new completions.
  std::function<void(size_t host)> program = [](size_t) {};

 private:
  void serve(fabric::NodeId nic);
  void add_rates(Report& report, Time duration) const;

  fabric::Network network_;
  std::deque<Host> hosts_;
  std::deque<Flow> flows_;
};

}  // namespace urnic::test
