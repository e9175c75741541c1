#include "ctrl/verbs/handle_table.h"

#include <fmt/format.h>

namespace urnic::ctrl {

using transport::MemoryKey;
using transport::QueuePair;

bool ObjectEntry::is_window() const {
  const auto* key = find<MemoryKey>();
  return key != nullptr && (key->kind() == MemoryKey::Kind::kWindowType1 ||
                            key->kind() == MemoryKey::Kind::kWindowType2);
}

bool ObjectEntry::is_shared() const {
  if (find<MemoryKey>() != nullptr) return !is_window();
  return find<transport::ProtectionDomain>() != nullptr || find<DeviceMemory>() != nullptr;
}

long ObjectEntry::users() const {
  const long owners = std::visit([](const auto& pointer) { return pointer.use_count(); }, object);
  // The other openings of an XRC receive QP keep it alive, but do not stand in the way.
  auto* qp = find<QueuePair>();
  return owners - (qp != nullptr ? static_cast<long>(qp->listeners().size()) : 1);
}

std::string describe_user(const HandleTable& table, const ObjectEntry& used) {
  const void* wanted =
      std::visit([](const auto& object) -> void* { return object.get(); }, used.object);
  const auto is_among = [&](std::initializer_list<const void*> held) {
    return std::ranges::find(held, wanted) != held.end();
  };
  for (const auto& [handle, entry] : table) {
    if (const auto* qp = entry.find<QueuePair>()) {
      const QueuePair::Setup& setup = qp->setup();
      if (is_among({setup.pd.get(), setup.send_cq.get(), setup.receive_cq.get(),
                    setup.receives.get(), entry.also_holds.get()})) {
        return fmt::format("QP {:#x}", value_of(qp->number()));
      }
    } else if (const auto* key = entry.find<MemoryKey>()) {
      if (is_among({key->grant().pd.get(), key->bound_region(), entry.also_holds.get()})) {
        return fmt::format("the {} with key {:#x}", entry.is_window() ? "window" : "region",
                           key->key());
      }
    } else if (const auto* srq = entry.find<transport::ReceiveQueue>()) {
      const transport::ReceiveQueue::Setup& setup = srq->setup();
      if (is_among({setup.pd.get(), setup.cq.get(), setup.xrcd.get()})) return "an SRQ";
    } else if (const auto* cq = entry.find<transport::CompletionQueue>()) {
      if (is_among({cq->setup().channel.sink.get()})) return "a CQ";
    } else if (is_among({entry.also_holds.get()})) {
      return entry.find<Flow>() != nullptr ? "a flow" : "an address handle";
    }
  }
  return {};
}

}  // namespace urnic::ctrl
