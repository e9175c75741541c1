// The commands for queue pairs.

#include <fmt/format.h>

#include "ctrl/verbs/commands/commands.h"
#include "ctrl/verbs/pairing.h"
#include "ctrl/verbs/writes_in_order.h"
#include "transport/qp_transitions.h"

namespace urnic::ctrl {
namespace {

using transport::CompletionQueue;
using transport::QueuePair;
using transport::ReceiveQueue;
using transport::XrcDomain;

void add_send_half(Context& context, const abi::CreateQp& command, QueuePair::Setup& setup) {
  setup.pd = context.get<transport::ProtectionDomain>(command.pd);
  setup.send_cq = context.get<CompletionQueue>(command.send_cq);
  setup.send_memory = context.place(abi::SendRing(command.cap), command.send_memory);
  setup.send_cookie = command.send_cookie;
}

void add_receive_half(Context& context, const abi::CreateQp& command, QueuePair::Setup& setup) {
  setup.receive_cq = context.get<CompletionQueue>(command.receive_cq);
  if (command.srq != 0) {
    setup.receives = context.get<ReceiveQueue>(command.srq);
    if (setup.receives->setup().xrcd)
      throw abi::Error(EINVAL, "an XRC SRQ cannot be given to a QP");
    return;
  }
  const ibv_qp_cap& cap = command.cap;
  setup.receives = std::make_shared<ReceiveQueue>(
      context.device().lane(0).engine(),
      ReceiveQueue::Setup{.memory = place_receives(context, cap.max_recv_wr, cap.max_recv_sge,
                                                   command.receive_memory),
                          .cookie = command.receive_cookie,
                          .pd = setup.pd});
}

QueuePair::Setup setup_for(Context& context, const abi::CreateQp& command) {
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
      add_send_half(context, command, setup);
      add_receive_half(context, command, setup);
      break;
    case IBV_QPT_XRC_SEND: add_send_half(context, command, setup); break;
    case IBV_QPT_XRC_RECV: setup.xrcd = context.get<XrcDomain>(command.xrcd); break;
    default: throw abi::Error(EOPNOTSUPP, fmt::format("QP type {} is not supported", command.type));
  }
  setup.type = static_cast<ibv_qp_type>(command.type);
  return setup;
}

abi::Created create_qp(Session& session, const abi::CreateQp& command) {
  if (command.type == IBV_QPT_RAW_PACKET) session.client.require_operator("a raw packet QP");
  abi::check_qp_cap(command.cap);
  Context& context = session.context();
  bool is_counted = false;
  return session.locked([&] {
    context.check_alive();
    if (!std::exchange(is_counted, true)) {
      context.adapter().failures().count_call(InjectedFailures::Verb::kCreateQp);
    }
    QueuePair::Setup setup = setup_for(context, command);
    // An XRC receive QP can outlive this context, so it holds the domain and not this opening of
    // it.
    const std::shared_ptr<XrcDomain> opening = setup.xrcd;
    if (opening) setup.xrcd = std::make_shared<XrcDomain>(*opening);
    return context.add_served(
        {.lease = context.adapter().reserve(Resource::kQp), .also_holds = opening},
        {setup.send_cq ? command.send_cq : 0, setup.receive_cq ? command.receive_cq : 0,
         setup.receive_cq ? command.srq : 0},
        [&](transport::Engine& engine) {
          return std::make_shared<QueuePair>(engine, std::move(setup));
        });
  });
}

abi::Created open_qp(Context& context, const abi::OpenQp& command) {
  const std::shared_ptr<XrcDomain>& opening = context.get<XrcDomain>(command.xrcd);
  return context.add_served(
      {.lease = context.adapter().reserve(Resource::kQp), .also_holds = opening}, {},
      [&](const transport::Engine& engine) {
        QueuePair* found = engine.find_qp(wire::Qpn{command.qp_number});
        if (found == nullptr || !found->setup().xrcd ||
            found->setup().xrcd->identity != opening->identity) {
          throw abi::Error(
              EINVAL, fmt::format("the XRC domain has no receive QP {:#x}", command.qp_number));
        }
        return found->shared_from_this();
      });
}

abi::Done modify_qp(Session& session, const abi::ModifyQp& command) {
  Context& context = session.context();
  const auto on_qp = [&](const auto& action) {
    const auto act_or_name_the_transition = [&](QueuePair& qp) {
      try {
        context.check_alive();
        action(qp);
      } catch (const abi::Error& error) {
        throw abi::Error(
            error.code(),
            fmt::format("modify_qp {:#x} {}: {}", value_of(qp.number()),
                        transport::transition_name(qp.state(), command.attributes, command.mask),
                        error.what()));
      }
    };
    session.locked([&] {
      const WritesInOrder in_order(*context.group(), context.check());
      context.change<QueuePair>(command.qp, act_or_name_the_transition);
    });
  };
  // With such a key, a UD QP could talk to QP1.
  if ((command.mask & IBV_QP_QKEY) != 0 && command.attributes.qkey >> 31 != 0) {
    session.client.require_operator("a Q_Key with its top bit set");
  }
  wire::MacAddress mac{};
  if ((command.mask & IBV_QP_AV) != 0) {
    on_qp([&](const QueuePair& qp) { qp.check_modify(command.attributes, command.mask); });
    mac = {resolve_address(session, command.attributes.ah_attr).mac};
  }
  on_qp([&](QueuePair& qp) { qp.modify(command.attributes, command.mask, mac); });
  if ((command.mask & IBV_QP_DEST_QPN) != 0 && session.services.lcores.size() > 1) {
    session.locked([&] {
      pair_with_peer(session.services.adapters, context, command.qp,
                     wire::IpAddress::from_gid(command.attributes.ah_attr.grh.dgid.raw),
                     wire::Qpn{command.attributes.dest_qp_num});
    });
  }
  return {};
}

ibv_qp_attr query_qp(Context& context, const abi::QueryQp& command) {
  const ObjectEntry& entry = context.entry(command.qp);
  const QueuePair& qp = *entry.as<QueuePair>();
  ibv_qp_attr attributes{};
  context.inspect(entry, [&] { attributes = qp.query(); });
  return attributes;
}

}  // namespace

std::span<const VerbCommand> queue_pair_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<create_qp>("create_qp"),
      command_row<open_qp>("open_qp"),
      command_row<modify_qp>("modify_qp"),
      command_row<query_qp>("query_qp"),
  };
  return kRows;
}

}  // namespace urnic::ctrl
