// A real device with an overlay on it, driven by hand in virtual time. Its link leads nowhere.
#pragma once

#include "dataplane/device.h"
#include "fuzzer.h"
#include "transport/queue_pair.h"

namespace urnic::fuzz {

/// Both devices are 192.0.2.1 and 2001:db8::1. The first has a UD and a raw QP, and some rules.
class BenchDevice {
 public:
  static constexpr wire::MacAddress kMac{{2, 0, 0, 0, 0, 1}};
  static constexpr uint8_t kVni = 42;
  static constexpr std::array<const char*, 2> kGroups{"239.1.1.1", "ff0e::1"};

  explicit BenchDevice(Input& input);
  BenchDevice(const BenchDevice&) = delete;
  BenchDevice& operator=(const BenchDevice&) = delete;
  /// Checks that every buffer is back in the pool.
  ~BenchDevice();

  [[nodiscard]] wire::Qpn datagram_qp() const { return datagram_qp_->number(); }
  steering::FlowTable& flows() { return device_->flows(); }
  /// The frame waits in the link until the devices run.
  void deliver(wire::Bytes frame);
  void run_for(transport::Time duration);

 private:
  std::shared_ptr<transport::QueuePair> add_qp(ibv_qp_type type, uint32_t flags);
  void add_rules(uint16_t chosen);

  transport::Time now_{};
  std::vector<rte_mbuf*> waiting_;
  std::vector<rte_mbuf*> delivered_;
  std::optional<dataplane::Threads> threads_;  ///< which are never started
  std::vector<std::unique_ptr<dataplane::Device>> devices_;
  dataplane::Device* device_ = nullptr;  ///< the underlay
  std::shared_ptr<transport::ProtectionDomain> pd_;
  std::shared_ptr<transport::MemoryKey> region_;
  std::shared_ptr<transport::QueuePair> datagram_qp_;
  std::shared_ptr<transport::QueuePair> raw_qp_;
  std::vector<mad::Hold> subscriptions_;
};

}  // namespace urnic::fuzz
