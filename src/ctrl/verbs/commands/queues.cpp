// The commands for queue memory, completion channels, completion queues and shared receive queues.

#include <fmt/format.h>

#include "ctrl/verbs/commands/commands.h"

namespace urnic::ctrl {
namespace {

using transport::CompletionQueue;
using transport::ReceiveQueue;

abi::Created add_segment(Session& session, const abi::AddSegment& /*command*/) {
  Context& context = session.context();
  const std::shared_ptr<abi::Mapping> segment = map_queue_memory(session.fds.take(0));
  return session.locked([&] {
    context.check_alive();
    return context.add({context.adapter().reserve(Resource::kSegment), segment});
  });
}

abi::Created create_channel(Session& session, const abi::CreateChannel& /*command*/) {
  Context& context = session.context();
  const auto pipe = std::make_shared<dataplane::EventPipe>();
  session.fds.to_send.push_back(pipe->take_read_end());
  return session.locked([&] {
    context.check_alive();
    return context.add({context.adapter().reserve(Resource::kChannel), pipe});
  });
}

transport::Mapped<abi::CompletionRing> place_cq(Context& context, uint32_t entries,
                                                const abi::Placement& placement) {
  abi::check_cq_size(entries);
  return context.place(abi::CompletionRing(entries), placement);
}

abi::Created create_cq(Context& context, const abi::CreateCq& command) {
  const transport::Notifier events = context.next_notifier();
  CompletionQueue::Setup setup{
      .memory = place_cq(context, command.entries, command.memory),
      .channel = {context.get_if_any<dataplane::EventPipe>(command.channel), events.handle},
      .events = events,
      .ignore_overrun = command.ignore_overrun != 0};
  return context.add({context.adapter().reserve(Resource::kCq),
                      std::make_shared<CompletionQueue>(std::move(setup))});
}

abi::Done resize_cq(Context& context, const abi::ResizeCq& command) {
  context.change<CompletionQueue>(command.cq, [&](CompletionQueue& cq) {
    const uint32_t doorbell = cq.setup().memory.ring.record().doorbell;
    cq.resize(place_cq(context, command.entries, command.memory));
    cq.setup().memory.ring.record().doorbell = doorbell;
  });
  return {};
}

abi::Created create_srq(Context& context, const abi::CreateSrq& command) {
  ReceiveQueue::Setup setup{
      .memory = place_receives(context, command.max_wr, command.max_sge, command.memory),
      .pd = context.get<transport::ProtectionDomain>(command.pd),
      .shared = true,
      .events = context.next_notifier(),
      .xrcd = context.get_if_any<transport::XrcDomain>(command.xrcd)};
  if (setup.xrcd) setup.cq = context.get<CompletionQueue>(command.cq);
  ObjectEntry entry{context.adapter().reserve(Resource::kSrq)};
  const auto make = [&](transport::Engine& engine) {
    return std::make_shared<ReceiveQueue>(engine, std::move(setup));
  };
  // Peers can name an XRC SRQ at once. Any other is served only once a QP uses it.
  if (setup.xrcd) return context.add_served(std::move(entry), {command.cq}, make);
  entry.object = make(context.device().lane(0).engine());
  return context.add(std::move(entry));
}

ibv_srq_attr modify_srq(Context& context, const abi::ModifySrq& command) {
  if ((command.mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) != 0) {
    throw abi::Error(EINVAL, fmt::format("unknown bits in SRQ attribute mask {:#x}", command.mask));
  }
  ibv_srq_attr attributes{};
  context.change<ReceiveQueue>(command.srq, [&](ReceiveQueue& srq) {
    std::optional<transport::Mapped<abi::ReceiveRing>> memory;
    if ((command.mask & IBV_SRQ_MAX_WR) != 0) {
      memory = place_receives(context, command.max_wr, srq.attributes().max_sge, command.memory);
    }
    srq.modify(std::move(memory),
               (command.mask & IBV_SRQ_LIMIT) != 0 ? command.limit : srq.attributes().srq_limit);
    attributes = srq.attributes();
  });
  return attributes;
}

}  // namespace

transport::Mapped<abi::ReceiveRing> place_receives(Context& context, uint32_t max_wr,
                                                   uint32_t max_sge,
                                                   const abi::Placement& placement) {
  abi::check_qp_cap({.max_recv_wr = max_wr, .max_recv_sge = max_sge});
  return context.place(abi::ReceiveRing(max_wr, max_sge), placement);
}

std::span<const VerbCommand> queue_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<add_segment>("a call"),    command_row<create_channel>("create_comp_channel"),
      command_row<create_cq>("create_cq"),   command_row<resize_cq>("resize_cq"),
      command_row<create_srq>("create_srq"), command_row<modify_srq>("modify_srq"),
  };
  return kRows;
}

}  // namespace urnic::ctrl
