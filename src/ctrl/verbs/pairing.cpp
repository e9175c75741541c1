#include "ctrl/verbs/pairing.h"

namespace urnic::ctrl {
namespace {

/// The queues that one context has on one lcore, which can only move together.
struct ConnectionEnd {
  Context* context = nullptr;
  unsigned lcore = 0;

  [[nodiscard]] std::vector<QueueSet*> sets() const { return context->objects().sets_on(lcore); }
  [[nodiscard]] bool is_free() const {
    return !context->group()->only_lcore() && std::ranges::none_of(sets(), &QueueSet::has_peer);
  }
  void note_peer() const {
    for (QueueSet* set : sets()) set->has_peer = true;
  }
};

std::optional<ConnectionEnd> find_local_end(const Adapters& adapters, const Adapter& own,
                                            const wire::IpAddress& address, wire::Qpn number) {
  for (const auto& adapter : adapters) {
    dataplane::Device& device = adapter->device();
    const bool is_in_memory = adapter.get() == &own || (device.settings().is_on_switch() &&
                                                        own.device().settings().is_on_switch());
    if (!is_in_memory || !device.port().has_address(address)) continue;
    const transport::QueuePair* qp = device.find_qp(number);
    if (qp == nullptr) continue;
    for (const auto& [serial, context] : adapter->contexts()) {
      for (const auto& set : context->objects().sets) {
        if (set->hold.get() == &qp->memory_hold()) return {{context, set->lcore.value()}};
      }
    }
  }
  return std::nullopt;
}

void move_to_one_lcore(const std::array<ConnectionEnd, 2>& ends) {
  std::vector<unsigned> loads = ends.front().context->device().lcores().loads();
  for (const ConnectionEnd& end : ends) {
    for (const QueueSet* set : end.sets()) loads[end.lcore] -= set->cqs;
  }
  unsigned target = loads[ends[0].lcore] <= loads[ends[1].lcore] ? ends[0].lcore : ends[1].lcore;
  if (const auto least = std::ranges::min_element(loads); *least < loads[target]) {
    target = least - loads.begin();
  }
  try {
    for (const ConnectionEnd& end : ends) {
      if (end.lcore != target)
        end.context->group()->move(end.context->objects(), end.lcore, target);
    }
  } catch (const Stalled&) {
    return;
  } catch (const abi::Error&) {
    return;
  }
}

}  // namespace

void pair_with_peer(const Adapters& adapters, Context& context, abi::Handle qp,
                    const wire::IpAddress& peer_address, wire::Qpn peer_number) {
  const ConnectionEnd own{&context, context.entry(qp).set->lcore.value()};
  const bool was_free = own.is_free();
  const std::optional<ConnectionEnd> peer =
      was_free ? find_local_end(adapters, context.adapter(), peer_address, peer_number)
               : std::nullopt;
  const bool is_paired = peer && peer->is_free();
  own.note_peer();
  if (!is_paired) return;
  peer->note_peer();
  if (peer->lcore != own.lcore) move_to_one_lcore({own, *peer});
}

}  // namespace urnic::ctrl
