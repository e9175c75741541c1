// The commands that resolve addresses, and that attach queue pairs to multicast groups.

#include <fmt/format.h>
#include <poll.h>

#include <random>

#include "ctrl/verbs/commands/commands.h"

namespace urnic::ctrl {
namespace {

/// Requires less than a second.
bool hangs_up_within(const abi::Fd& socket, std::chrono::nanoseconds pause) {
  pollfd watched{.fd = socket.get(), .events = POLLRDHUP};
  const timespec timeout{0, pause.count()};
  return ::ppoll(&watched, 1, &timeout, nullptr) > 0;
}

abi::CreateAh::Reply create_ah(Session& session, const abi::CreateAh& command) {
  Context& context = session.context();
  abi::CreateAh::Reply reply{.vlan = context.device().settings().vlan.value_or(UINT16_MAX),
                             .vector = resolve_address(session, command.attributes)};
  // Like mlx5, spread handles without a flow label over the paths of the network.
  thread_local std::minstd_rand random(std::random_device{}());
  if (reply.vector.flow_label == 0) reply.vector.udp_source_port = wire::udp_port_for(random());
  if (command.pd == 0) return reply;
  reply.handle = session.locked([&] {
    return context
        .add({context.adapter().reserve(Resource::kAh), std::make_shared<AddressHandle>(),
              context.get<transport::ProtectionDomain>(command.pd)})
        .handle;
  });
  return reply;
}

abi::Done attach_group(Session& session, const abi::AttachGroup& command) {
  session.locked([&] {
    Context& context = session.context();
    // Detaching is part of cleaning up, which still works after a fatal error.
    if (command.attach != 0) context.check_alive();
    const auto& member = context.get<transport::QueuePair>(command.qp);
    const auto group = wire::IpAddress::from_gid(command.group.raw);
    const std::pair key{command.qp, group.bytes};
    if (member->type() != IBV_QPT_UD)
      throw abi::Error(EINVAL, "only a UD QP can be in a multicast group");
    if (command.attach == 0) {
      if (context.attachments.erase(key) != 0) return;
      throw abi::Error(EINVAL, "the QP is not attached to " + group.to_string());
    }
    if (context.attachments.contains(key)) return;
    context.attachments.try_emplace(key, member,
                                    context.device().groups().subscribe(group, member->number()));
  });
  return {};
}

}  // namespace

abi::AddressVector resolve_address(Session& session, const ibv_ah_attr& address) {
  dataplane::Device& device = session.context().adapter().device();
  abi::AddressVector vector{};
  wire::IpAddress hop{};
  bool is_down = false;
  const auto look_up = [&] {
    session.context().check_alive();
    const transport::Port& port = device.port();
    vector = port.vector_for(address);
    is_down = !device.is_up();
    hop = device.host().next_hop({vector.gid});
    return device.host().resolve(port.gids[vector.source_gid_index], {vector.gid});
  };
  const auto deadline =
      std::chrono::steady_clock::now() + dataplane::NeighbourTable::kResolveTimeout;
  for (std::chrono::nanoseconds pause = std::chrono::microseconds(50);;
       pause = std::min<decltype(pause)>(2 * pause, std::chrono::milliseconds(10))) {
    if (const std::optional<wire::MacAddress> mac = session.locked(look_up)) {
      vector.mac = mac->bytes;
      return vector;
    }
    if (std::chrono::steady_clock::now() >= deadline || hangs_up_within(session.socket, pause))
      break;
  }
  const wire::IpAddress destination{vector.gid};
  if (is_down) {
    throw abi::Error(ETIMEDOUT, fmt::format("{} cannot be reached, because the port of {} is down",
                                            destination.to_string(), device.settings().name));
  }
  throw abi::Error(
      ETIMEDOUT,
      fmt::format("{} did not answer {} within {} s; it must be up, and on the same link or behind "
                  "a gateway",
                  hop == destination ? hop.to_string()
                                     : fmt::format("{}, the gateway to {},", hop.to_string(),
                                                   destination.to_string()),
                  hop.is_ipv4() ? "ARP" : "NDP",
                  dataplane::NeighbourTable::kResolveTimeout / std::chrono::seconds(1)));
}

std::span<const VerbCommand> address_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<create_ah>("create_ah"),
      command_row<attach_group>("multicast"),
  };
  return kRows;
}

}  // namespace urnic::ctrl
