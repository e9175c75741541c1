// A device's link when it lives in a VXLAN segment. Its frames travel through another device, the
// underlay, which is the tunnel's endpoint. It learns which endpoint each MAC is behind.
#pragma once

#include <array>

#include "abi/fd.h"
#include "dataplane/links/link.h"
#include "wire/packet.h"

namespace urnic::dataplane {

class Device;

class OverlayLink final : public Link {
 public:
  /// Past this many MACs, frames for new ones go to all the remotes.
  static constexpr size_t kMaxLearned = 1024;

  /// The underlay must outlive it.
  OverlayLink(config::Overlay settings, Device& underlay, const Mempool& pool);
  ~OverlayLink() override;

  /// Takes a VXLAN packet of this segment from the underlay. False if there is no room for it.
  bool accept(const wire::Packet& packet);
  [[nodiscard]] bool has_room_for_burst() const { return arrived_.size() <= kBurst; }

  unsigned receive(std::span<rte_mbuf*> frames) override;
  unsigned send(std::span<rte_mbuf*> frames) override;
  bool is_up() override;
  void maintain(transport::Time now) override;

 private:
  struct Station {
    wire::MacAddress mac;
    wire::IpAddress endpoint;
    transport::Time last_seen;
  };

  [[nodiscard]] std::vector<Station>::iterator place_of(const wire::MacAddress& mac);
  void learn(const wire::MacAddress& mac, const wire::IpAddress& endpoint);
  /// False if the endpoint's next hop has not been resolved.
  bool send_to(const wire::IpAddress& endpoint, wire::Bytes frame);

  config::Overlay settings_;
  Device& underlay_;
  const Mempool& pool_;
  std::vector<rte_mbuf*> arrived_;
  std::vector<Station> stations_;  ///< in order of MAC
  std::array<abi::Fd, 2> silencers_;
};

}  // namespace urnic::dataplane
