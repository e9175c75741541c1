#include "dataplane/links/switch.h"

#include <rte_mbuf.h>
#include <rte_ring.h>

#include <algorithm>

namespace urnic::dataplane {
namespace {

const wire::MacAddress& destination_of(const rte_mbuf* frame) {
  return *rte_pktmbuf_mtod(frame, const wire::MacAddress*);
}

class SwitchPort final : public Link {
 public:
  SwitchPort(rte_ring* sent, rte_ring* received) : sent_(sent), received_(received) {
    traits_ = {.driver = "switch", .is_lossless = true};
  }

  unsigned receive(std::span<rte_mbuf*> frames) override {
    return rte_ring_sc_dequeue_burst(received_, reinterpret_cast<void**>(frames.data()),
                                     frames.size(), nullptr);
  }
  unsigned send(std::span<rte_mbuf*> frames) override {
    return rte_ring_sp_enqueue_burst(sent_, reinterpret_cast<void**>(frames.data()), frames.size(),
                                     nullptr);
  }
  bool is_up() override { return true; }

 private:
  rte_ring* sent_;
  rte_ring* received_;
};

}  // namespace

std::unique_ptr<Link> Switch::add_port(const wire::MacAddress& mac) {
  constexpr unsigned kOneThread = RING_F_SP_ENQ | RING_F_SC_DEQ;
  const Cable& cable = cables_.emplace_back(
      Cable{mac, make_ring(2 * kBurst, kOneThread), make_ring(4 * kBurst, kOneThread)});
  return std::make_unique<SwitchPort>(cable.from_device.get(), cable.to_device.get());
}

bool Switch::is_congested() const {
  return std::ranges::any_of(cables_, [](const Cable& cable) {
    return rte_ring_free_count(cable.to_device.get()) < kBurst;
  });
}

bool Switch::forward() {
  bool busy = false;
  for (size_t left = cables_.size(), index = first_; left != 0; --left, ++index) {
    if (index == cables_.size()) index = 0;
    const Cable& sender = cables_[index];
    if (rte_ring_empty(sender.from_device.get()) != 0) continue;
    busy = true;
    if (is_congested()) {
      first_ = index;
      break;
    }
    std::array<rte_mbuf*, kBurst> frames;
    const unsigned count = rte_ring_sc_dequeue_burst(
        sender.from_device.get(), reinterpret_cast<void**>(frames.data()), kBurst, nullptr);
    for (std::span rest(frames.data(), count); !rest.empty();) {
      const auto end = std::ranges::find_if(rest, [&](const rte_mbuf* frame) {
        return destination_of(frame) != destination_of(rest.front());
      });
      deliver(sender, {rest.begin(), end});
      rest = {end, rest.end()};
    }
  }
  return busy;
}

/// The frames all have one destination, and every port has room for them.
void Switch::deliver(const Cable& sender, std::span<rte_mbuf*> frames) {
  const auto enqueue = [&](const Cable& cable) {
    rte_ring_sp_enqueue_bulk(cable.to_device.get(), reinterpret_cast<void**>(frames.data()),
                             frames.size(), nullptr);
  };
  const auto owner = std::ranges::find(cables_, destination_of(frames.front()), &Cable::mac);
  if (owner != cables_.end()) return enqueue(*owner);

  // Receivers never write to a frame, so they can share it.
  for (const Cable& cable : cables_) {
    if (&cable == &sender) continue;
    for (rte_mbuf* frame : frames) rte_mbuf_refcnt_update(frame, 1);
    enqueue(cable);
  }
  rte_pktmbuf_free_bulk(frames.data(), frames.size());
}

}  // namespace urnic::dataplane
