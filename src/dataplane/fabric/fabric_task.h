// Runs the modelled fabric and the lanes of its devices as one simulation, on one lcore. Each lane
// is polled at the fabric time at which a frame reaches it, its link has room, or its timer runs
// out. So the NICs and the switches keep exact time with each other, however slowly the lcore runs.
#pragma once

#include "dataplane/device.h"
#include "dataplane/fabric/fabric_control.h"
#include "dataplane/fabric/nic_link.h"
#include "dataplane/fabric/port_captures.h"

namespace urnic::dataplane {

class FabricTask final : public Task, public FabricControl {
 public:
  /// Requires that the settings have a fabric.
  FabricTask(const config::Settings& settings, Lcore& lcore);

  // Before the lcore starts, each device on the fabric gets its link, and is then connected, as is
  // each device in a VXLAN segment over it. The lcore polls this task in place of their lanes.
  std::unique_ptr<Link> open_link(const std::string& device, const Mempool& pool);
  void connect(Device& device);

  bool poll(Time wall) override;
  [[nodiscard]] Time next_deadline(Time wall) const override;

  [[nodiscard]] const fabric::Layout& layout() const override { return network_.layout(); }
  [[nodiscard]] Time nic_clock() const override { return clock_.read_nic_clock(); }
  fabric::Status status() override;
  fabric::History history() override;
  FabricPace pace() override;
  void set_link_fault(size_t link, const fabric::Fault& fault) override;
  void set_switch_fault(fabric::NodeId node, const fabric::Fault& fault) override;
  void attach_capture(fabric::PortId port, Recorder& recorder, uint8_t interface) override;
  uint64_t detach_capture(fabric::PortId port, Recorder& recorder) override;
  [[nodiscard]] size_t capture_count(fabric::PortId port) const override {
    return captures_.count(port);
  }

 private:
  struct Nic {
    NicLink* link = nullptr;
    Device* device = nullptr;
    std::vector<Lane*> lanes;  ///< those of its overlays, and last its own
  };

  [[nodiscard]] Time nic_time() const { return clock_.to_nic_time(network_.now()); }
  bool waits_for_memory(Time wall);
  bool run_events(Time wall);
  bool serve(fabric::NodeId id);
  bool poll_lanes(fabric::NodeId id);
  void note_backlog(fabric::NodeId id);
  void announce_link_states();

  Lcore& lcore_;
  FabricClock clock_;
  PortCaptures captures_{[this] { return nic_time(); }};
  fabric::Network network_;
  std::vector<Nic> nics_;
  std::vector<Lane*> lanes_;             ///< of all the NICs
  Time held_since_ = transport::kNever;  ///< in wall time
};

}  // namespace urnic::dataplane
