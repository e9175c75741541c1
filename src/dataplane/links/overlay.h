// A device's link when it lives in a VXLAN segment. Its frames travel through another device, the
// underlay, which is the tunnel's endpoint.
//
// Each lcore has its own copy of which endpoint each MAC is behind, and of the next hop to that
// endpoint, so a frame costs one search. An lcore reports what it learns and what it lacks. The
// control thread keeps the master copy (netstack/overlay_routes.h), and gives it to every lcore.
#pragma once

#include <array>
#include <functional>

#include "abi/fd.h"
#include "dataplane/lcore/task.h"
#include "dataplane/links/frame_queue.h"
#include "dataplane/links/link.h"
#include "transport/port.h"
#include "wire/packet.h"

namespace urnic::dataplane {

/// What one lcore knows of a segment.
struct OverlayTable {
  /// Past this many MACs, frames for new ones go to all the remotes.
  static constexpr size_t kMaxStations = 1024;

  struct NextHop {
    wire::IpAddress source;
    wire::MacAddress mac;

    bool operator==(const NextHop&) const = default;
  };

  struct Endpoint {
    wire::IpAddress address;
    std::optional<NextHop> next_hop;  ///< nothing until it has been resolved

    bool operator==(const Endpoint&) const = default;
  };

  struct Station {
    wire::MacAddress mac;
    Endpoint endpoint;

    bool operator==(const Station&) const = default;
  };

  std::vector<Endpoint> remotes;
  std::vector<Station> stations;  ///< in order of MAC

  bool operator==(const OverlayTable&) const = default;
};

/// An lcore's word to the control thread that a station is in use.
struct StationReport {
  /// An lcore repeats a report this often while it holds.
  static constexpr Time kInterval = std::chrono::seconds(10);

  wire::MacAddress mac;
  wire::IpAddress endpoint;
  bool is_sending_to;  ///< otherwise a frame has come from it
};

/// One lcore's share of the underlay.
class Underlay {
 public:
  virtual ~Underlay() = default;
  [[nodiscard]] virtual const transport::Port& port() const = 0;
  [[nodiscard]] virtual Time now() const = 0;
  [[nodiscard]] virtual bool has_room_to_send() const = 0;
  /// The checksums that a frame wants are worked out by the port, if it can.
  virtual void send_frame(std::initializer_list<wire::Bytes> parts, bool wants_checksums) = 0;
  /// False if the control thread has no room for it.
  virtual bool report(uint32_t vni, const StationReport& report) = 0;
};

/// One lcore's share of an overlay's link.
class alignas(abi::kBlockBytes) OverlayQueue {
 public:
  OverlayQueue(uint32_t vni, Underlay& underlay, const Mempool& pool);

  void set_table(const OverlayTable& table);

  /// Takes a VXLAN packet of this segment from the underlay. False if there is no buffer for it.
  bool accept(const wire::Packet& packet);
  [[nodiscard]] bool has_room_for_burst() const { return arrived_.size() <= size_t{4} * kBurst; }

  unsigned receive(std::span<rte_mbuf*> frames) { return arrived_.pop(frames); }
  unsigned send(std::span<rte_mbuf*> frames);

 private:
  struct KnownStation : OverlayTable::Station {
    // When it is next to be reported, as a frame comes from it or goes to it.
    Time report_arrival_at{};
    Time report_sending_at{};
  };

  [[nodiscard]] std::vector<KnownStation>::iterator place_of(const wire::MacAddress& mac);
  void learn(const wire::MacAddress& mac, const wire::IpAddress& address);
  void report_sending(KnownStation& station);
  /// False if the endpoint's next hop has not been resolved.
  bool send_to(const OverlayTable::Endpoint& endpoint, wire::Bytes frame);

  uint32_t vni_;
  Underlay& underlay_;
  const Mempool& pool_;
  FrameQueue arrived_;
  std::vector<OverlayTable::Endpoint> remotes_;
  std::vector<KnownStation> stations_;  ///< in order of MAC
};

class OverlayLink final : public Link {
 public:
  /// `queues` has one for each lcore, and they and `underlay` must outlive it. `underlay_interface`
  /// is the kernel interface that the underlay is on, or empty.
  OverlayLink(std::vector<OverlayQueue*> queues, const Link& underlay,
              const std::string& underlay_interface, std::function<bool()> underlay_is_up);

  unsigned receive(unsigned lcore, std::span<rte_mbuf*> frames) override {
    return queues_[lcore]->receive(frames);
  }
  unsigned send(unsigned lcore, std::span<rte_mbuf*> frames) override {
    return queues_[lcore]->send(frames);
  }
  [[nodiscard]] Time read_clock() const override { return underlay_.read_clock(); }
  bool is_up() override { return underlay_is_up_(); }

 private:
  std::vector<OverlayQueue*> queues_;
  const Link& underlay_;
  std::function<bool()> underlay_is_up_;
  std::array<abi::Fd, 2> held_ports_;
};

}  // namespace urnic::dataplane
