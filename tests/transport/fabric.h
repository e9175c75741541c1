// Several hosts round one switch, in virtual time. Links have a rate and a delay, and each port of
// the switch has a finite queue that marks packets as it fills.
#pragma once

#include <deque>

#include "harness.h"

namespace urnic::test {

struct FabricOptions {
  uint8_t hosts = 2;
  transport::CongestionSettings congestion{};
  double link_gbps = 10;
  /// The rate of the switch's port to host 0, if that is slower than the links.
  std::optional<double> bottleneck_gbps;
  Time delay = 10us;  ///< of each link, so a round trip has four
  uint32_t queue_frames = 1024;
  /// The chance of a mark rises from nothing to `mark_chance` between these depths, and then is 1.
  uint32_t mark_from = 20;
  uint32_t mark_all_from = 400;
  double mark_chance = 0.05;
  double loss = 0;
};

class Fabric {
 public:
  /// A connection whose requester always has work posted.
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
    double mean_depth = 0;  ///< in frames, as arriving frames found it
    size_t max_depth = 0;
    uint64_t overflows = 0;
  };

  explicit Fabric(const FabricOptions& options);

  Flow& add_flow(size_t from, size_t to, ibv_wr_opcode opcode, uint32_t length,
                 const Options& options = {});
  Report run_for(Time duration);
  /// Over all hosts.
  uint64_t count(Counter counter);

 private:
  struct Station {
    Station(uint8_t id, const transport::CongestionSettings& congestion);

    Host host;
    Time uplink_free{};
    std::deque<Time> departures;  ///< of the frames queued for this host
  };

  struct Flight {
    Frame frame;
    bool switched;
  };

  void transmit(Station& station);
  void forward(Frame frame);
  [[nodiscard]] Time next_event() const;
  bool happens(double chance) { return random_() < chance * std::mt19937::max(); }

  FabricOptions options_;
  std::mt19937 random_{1};
  Time now_{};
  std::deque<Station> stations_;
  std::deque<Flow> flows_;
  std::multimap<Time, Flight> flights_;
  Report report_;
  uint64_t arrivals_ = 0;
};

}  // namespace urnic::test
