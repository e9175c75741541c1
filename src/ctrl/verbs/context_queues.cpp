// A context's completion queues, shared receive queues and queue pairs.

#include <fmt/format.h>

#include "ctrl/verbs/context.h"

namespace urnic::ctrl {

using transport::CompletionQueue;
using transport::Mapped;
using transport::ProtectionDomain;
using transport::QueuePair;
using transport::ReceiveQueue;
using transport::XrcDomain;

template <typename Ring>
Mapped<Ring> Context::place(Ring ring, const abi::Placement& placement) {
  const std::shared_ptr<abi::Mapping>& segment = get<abi::Mapping>(placement.segment);
  const std::span<uint8_t> bytes = segment->bytes();
  if (placement.offset % abi::kBlockBytes != 0 || placement.offset > bytes.size() ||
      ring.bytes() > bytes.size() - placement.offset) {
    throw abi::Error(EINVAL, "a queue does not lie within its segment");
  }
  ring.place_at(bytes.data() + placement.offset);
  return {ring, segment};
}

Mapped<abi::CompletionRing> Context::place_cq(uint32_t entries, const abi::Placement& placement) {
  abi::check_cq_size(entries);
  return place(abi::CompletionRing(entries), placement);
}

Mapped<abi::ReceiveRing> Context::place_receives(uint32_t max_wr, uint32_t max_sge,
                                                 const abi::Placement& placement) {
  abi::check_qp_cap({.max_recv_wr = max_wr, .max_recv_sge = max_sge});
  return place(abi::ReceiveRing(max_wr, max_sge), placement);
}

abi::Created Context::handle(const abi::CreateChannel& /*command*/, Descriptors& fds) {
  const auto pipe = std::make_shared<dataplane::EventPipe>();
  fds.to_send.push_back(pipe->take_read_end());
  return add({adapter_.reserve(Resource::kChannel), pipe});
}

abi::Created Context::handle(const abi::CreateCq& command) {
  CompletionQueue::Setup setup{
      .memory = place_cq(command.entries, command.memory),
      .channel = {get_if_any<dataplane::EventPipe>(command.channel), next_handle()},
      .events = next_notifier(),
      .ignore_overrun = command.ignore_overrun != 0};
  return add(
      {adapter_.reserve(Resource::kCq), std::make_shared<CompletionQueue>(std::move(setup))});
}

abi::Done Context::handle(const abi::ResizeCq& command) {
  get<CompletionQueue>(command.cq)->resize(place_cq(command.entries, command.memory));
  return {};
}

abi::Created Context::handle(const abi::CreateSrq& command) {
  ReceiveQueue::Setup setup{
      .memory = place_receives(command.max_wr, command.max_sge, command.memory),
      .pd = get<ProtectionDomain>(command.pd),
      .shared = true,
      .events = next_notifier(),
      .xrcd = get_if_any<XrcDomain>(command.xrcd)};
  if (setup.xrcd) setup.cq = get<CompletionQueue>(command.cq);
  const auto srq = std::make_shared<ReceiveQueue>(engine(), std::move(setup));
  return add({adapter_.reserve(Resource::kSrq), srq}, srq->number());
}

ibv_srq_attr Context::handle(const abi::ModifySrq& command) {
  if ((command.mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) != 0) {
    throw abi::Error(EINVAL, fmt::format("unknown bits in SRQ attribute mask {:#x}", command.mask));
  }
  ReceiveQueue& srq = *get<ReceiveQueue>(command.srq);
  std::optional<Mapped<abi::ReceiveRing>> memory;
  if ((command.mask & IBV_SRQ_MAX_WR) != 0) {
    memory = place_receives(command.max_wr, srq.attributes().max_sge, command.memory);
  }
  srq.modify(std::move(memory),
             (command.mask & IBV_SRQ_LIMIT) != 0 ? command.limit : srq.attributes().srq_limit);
  return srq.attributes();
}

void Context::add_send_half(const abi::CreateQp& command, QueuePair::Setup& setup) {
  setup.pd = get<ProtectionDomain>(command.pd);
  setup.send_cq = get<CompletionQueue>(command.send_cq);
  setup.send_memory = place(abi::SendRing(command.cap), command.send_memory);
  setup.send_cookie = command.send_cookie;
}

void Context::add_receive_half(const abi::CreateQp& command, QueuePair::Setup& setup) {
  setup.receive_cq = get<CompletionQueue>(command.receive_cq);
  if (command.srq != 0) {
    setup.receives = get<ReceiveQueue>(command.srq);
    if (setup.receives->setup().xrcd)
      throw abi::Error(EINVAL, "an XRC SRQ cannot be given to a QP");
    return;
  }
  const ibv_qp_cap& cap = command.cap;
  setup.receives = std::make_shared<ReceiveQueue>(
      engine(), ReceiveQueue::Setup{.memory = place_receives(cap.max_recv_wr, cap.max_recv_sge,
                                                             command.receive_memory),
                                    .cookie = command.receive_cookie,
                                    .pd = setup.pd});
}

abi::Created Context::handle(const abi::CreateQp& command) {
  if (command.type == IBV_QPT_RAW_PACKET) client_.require_operator("a raw packet QP");
  abi::check_qp_cap(command.cap);
  adapter_.faults().count_call(DeviceFaults::Verb::kCreateQp);
  const uint32_t known_flags =
      IBV_QP_CREATE_BLOCK_SELF_MCAST_LB |
      (command.type == IBV_QPT_RAW_PACKET ? IBV_QP_CREATE_CVLAN_STRIPPING : 0);
  if ((command.flags & ~known_flags) != 0) {
    throw abi::Error(EOPNOTSUPP,
                     fmt::format("create flags {:#x} are not supported on this type of QP",
                                 command.flags & ~known_flags));
  }
  QueuePair::Setup setup{
      .cap = command.cap, .flags = command.flags, .signal_all = command.signal_all != 0};
  switch (command.type) {
    case IBV_QPT_RC:
    case IBV_QPT_UC:
    case IBV_QPT_UD:
    case IBV_QPT_RAW_PACKET:
      add_send_half(command, setup);
      add_receive_half(command, setup);
      break;
    case IBV_QPT_XRC_SEND: add_send_half(command, setup); break;
    case IBV_QPT_XRC_RECV: setup.xrcd = get<XrcDomain>(command.xrcd); break;
    default: throw abi::Error(EOPNOTSUPP, fmt::format("QP type {} is not supported", command.type));
  }
  setup.type = static_cast<ibv_qp_type>(command.type);
  // An XRC receive QP can outlive this context, so it holds the domain and not this opening of it.
  std::shared_ptr<XrcDomain> opening = setup.xrcd;
  if (opening) setup.xrcd = std::make_shared<XrcDomain>(*opening);
  const auto created = std::make_shared<QueuePair>(engine(), std::move(setup));
  return add({adapter_.reserve(Resource::kQp), created, opening}, value_of(created->number()));
}

abi::Done Context::handle(const abi::AttachGroup& command) {
  const std::shared_ptr<QueuePair>& member = get<QueuePair>(command.qp);
  const auto group = wire::IpAddress::from_gid(command.group.raw);
  const std::pair key{command.qp, group.bytes};
  if (member->type() != IBV_QPT_UD)
    throw abi::Error(EINVAL, "only a UD QP can be in a multicast group");
  if (command.attach == 0) {
    if (attachments_.erase(key) == 0)
      throw abi::Error(EINVAL, "the QP is not attached to " + group.to_string());
  } else if (!attachments_.contains(key)) {
    attachments_.try_emplace(key, member,
                             adapter_.management().groups().subscribe(group, member->number()));
  }
  return {};
}

abi::Created Context::handle(const abi::OpenQp& command) {
  const std::shared_ptr<XrcDomain>& opening = get<XrcDomain>(command.xrcd);
  QueuePair* found = engine().qps().find(command.qp_number);
  if (found == nullptr || !found->setup().xrcd ||
      found->setup().xrcd->identity != opening->identity) {
    throw abi::Error(EINVAL,
                     fmt::format("the XRC domain has no receive QP {:#x}", command.qp_number));
  }
  return add({adapter_.reserve(Resource::kQp), found->shared_from_this(), opening},
             command.qp_number);
}

}  // namespace urnic::ctrl
