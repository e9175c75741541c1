// The built-in Ethernet switch. Its ports are not ethdevs, of which DPDK has too few. It knows each
// port's MAC, floods all else, and pauses senders instead of dropping.
//
// Each port has a queue on each lcore. The sender's lcore does the switching. Like a NIC that
// steers on the QP number, it gives a RoCE packet to the lcore that has that QP. Any other
// frame stays on the sender's lcore. There, the receiver reads it as soon as the sender has sent a
// burst, so that a payload can go straight from one program's memory to the other's.
#pragma once

#include <memory>
#include <vector>

#include "dataplane/lcore/mesh.h"
#include "dataplane/links/frame_queue.h"
#include "dataplane/links/link.h"
#include "wire/address.h"

namespace urnic::dataplane {

class Switch {
 public:
  explicit Switch(Lcores& lcores);

  /// What the switch takes of DPDK's memory.
  static size_t bytes_for(unsigned lcores) { return Mesh<Crossing>::bytes_for(lcores, kRingSize); }

  /// Before the lcores start. The switch must outlive the port.
  std::unique_ptr<Link> add_port(const wire::MacAddress& mac);

  // An lcore's two tasks, which come before and after those of the devices.
  Task& receiving_task(unsigned lcore) { return *shares_[lcore]; }
  Task& sending_task(unsigned lcore) { return mesh_.end(lcore); }

 private:
  static constexpr unsigned kRingSize = 4 * kBurst;

  class Port;

  /// A frame on its way to another lcore.
  struct Crossing {
    rte_mbuf* frame;
    uint32_t port;
  };

  /// One lcore's share of one port.
  struct PortShare {
    FrameQueue queue;
    LinkReader* reader = nullptr;
    bool is_to_be_read = false;
  };

  /// One lcore's share of the switch.
  class alignas(abi::kBlockBytes) Share final : public Task {
   public:
    Share(Switch& whole, unsigned lcore);

    /// Returns the port's queue.
    const FrameQueue& add_port();
    void set_reader(size_t port, LinkReader& reader) { ports_[port]->reader = &reader; }
    unsigned receive(size_t port, std::span<rte_mbuf*> frames) {
      return ports_[port]->queue.pop(frames);
    }
    unsigned send(size_t port, std::span<rte_mbuf*> frames);
    void deliver(Time now);
    void copy_lent_payloads();

    bool poll(Time now) override;
    [[nodiscard]] Time next_deadline(Time now) const override;

   private:
    [[nodiscard]] size_t longest_queue() const;
    [[nodiscard]] bool has_full_queue() const;
    [[nodiscard]] unsigned lcore_for(size_t port, const rte_mbuf* frame) const;
    /// Takes the leading frames that are for the port, while there is room, and returns how many.
    unsigned forward(size_t port, std::span<rte_mbuf*> frames);
    /// False if there is no room for the frame.
    bool flood(size_t sender, rte_mbuf* frame);

    const std::vector<wire::MacAddress>& macs_;
    const std::vector<const transport::DeviceTables*>& tables_;
    unsigned lcore_;
    unsigned lcores_;
    Mesh<Crossing>::End& others_;
    std::vector<std::unique_ptr<PortShare>> ports_;
    /// The ports to which frames were forwarded since deliver(). Only these can have lent payloads.
    std::vector<PortShare*> ports_to_read_;
  };

  unsigned lcores_;
  // Both by port.
  std::vector<wire::MacAddress> macs_;
  std::vector<const transport::DeviceTables*> tables_;
  Mesh<Crossing> mesh_;
  std::vector<std::unique_ptr<Share>> shares_;  ///< by lcore
};

}  // namespace urnic::dataplane
