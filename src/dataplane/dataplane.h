// The whole data plane, running from construction to destruction.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "dataplane/dpdk/telemetry.h"
#include "dataplane/lcore/loop.h"

namespace urnic::dataplane {

class Dataplane {
 public:
  /// Throws abi::Error.
  explicit Dataplane(const config::Settings& settings);

  /// The list never changes. The devices are to be used through the loop.
  [[nodiscard]] const std::vector<std::unique_ptr<Device>>& devices() const {
    return devices_.list;
  }
  Loop& loop() { return *loop_; }

 private:
  /// An overlay refers to an earlier device, so they are taken down last first.
  struct Devices {
    std::vector<std::unique_ptr<Device>> list;
    ~Devices() {
      while (!list.empty()) list.pop_back();
    }
  };

  std::unique_ptr<Link> open_link(config::DeviceSettings& settings, const Mempool& pool,
                                  unsigned packet_rings_left);

  Eal eal_;
  std::list<Mempool> pools_;
  Switch switch_;
  Lcores lcores_;
  Devices devices_;
  std::optional<Loop> loop_;
  std::optional<Telemetry> telemetry_;
};

}  // namespace urnic::dataplane
