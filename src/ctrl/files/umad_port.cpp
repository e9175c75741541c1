#include "ctrl/files/umad_port.h"

#include <fmt/format.h>
#include <sys/socket.h>

namespace urnic::ctrl {
namespace {

constexpr uint32_t kMaxAgents = 32;
constexpr size_t kMaxTransactions = 1024;
/// The range of the pause between attempts to write to a full socket.
constexpr mad::Time kShortestFlushPause = std::chrono::milliseconds(1);
constexpr mad::Time kLongestFlushPause = std::chrono::milliseconds(32);

bool carries_oui(uint8_t management_class) {
  return management_class >= 0x30 && management_class <= 0x4f;
}

std::vector<uint8_t> umad_datagram(ib_user_mad_hdr header, wire::Bytes message) {
  header.length = sizeof(header) + message.size();
  std::vector<uint8_t> datagram(header.length);
  std::ranges::copy(message, std::ranges::copy(abi::bytes_of(header), datagram.begin()).out);
  return datagram;
}

}  // namespace

MadPort::MadPort(Adapter& adapter, abi::Fd socket)
    : adapter_(adapter), socket_(std::move(socket)), flush_timer_(adapter.qp1().clock()) {
  const int room = 4 * mad::Rmpp::kMaxMessageBytes;
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &room, sizeof(room));
}

MadPort::Agent& MadPort::agent(uint32_t id) {
  const auto found = agents_.find(id);
  if (found == agents_.end())
    throw abi::Error(EINVAL, fmt::format("MAD agent {} is not registered", id));
  return found->second;
}

uint32_t MadPort::register_agent(const abi::RegisterAgent& command) {
  abi::check_range("the agent's QP number", command.qp_number, 0, 1);
  abi::check_range("the agent's OUI", command.oui, 0, wire::kMask24);
  const bool needs_oui = carries_oui(command.management_class);
  if (needs_oui && command.oui == 0) {
    throw abi::Error(EINVAL,
                     fmt::format("an agent of class {:#x} needs an OUI; use umad_register_oui",
                                 command.management_class));
  }
  uint32_t id = 0;
  while (agents_.contains(id)) ++id;
  if (id >= kMaxAgents) throw abi::Error(ENOMEM, "an open port has at most 32 MAD agents");

  const mad::Agent::Methods methods =
      mad::Agent::Methods(command.methods[1]) << 64 | mad::Agent::Methods(command.methods[0]);
  Agent added{command.qp_number};
  // Tools register for QP0 too, though RoCE has none. Nothing ever arrives there.
  if (methods.any() && command.qp_number == value_of(mad::kQp1)) {
    const auto service = adapter_.qp1().agent().serve(
        {command.management_class, command.class_version, methods,
         [this, id](const mad::Received& request) { deliver_request(datagram_for(id, request)); },
         needs_oui ? command.oui : 0});
    if (!service) {
      throw abi::Error(EINVAL,
                       fmt::format("another agent already serves those methods of class {:#x}",
                                   command.management_class));
    }
    added.service = *service;
  }
  agents_.emplace(id, std::move(added));
  return id;
}

void MadPort::unregister_agent(uint32_t id) {
  agent(id);
  agents_.erase(id);
}

/// RoCE has no LIDs, so a MAD without a GRH is for the administrator if it is of that class, and
/// otherwise for the port itself.
mad::Peer MadPort::peer_of(const ib_user_mad_hdr& header, const mad::Message& message) const {
  const transport::Port& port = adapter_.device().port();
  if (header.grh_present != 0) {
    ibv_ah_attr address{
        .grh = {.sgid_index = header.gid_index}, .is_global = 1, .port_num = abi::kPortNumber};
    std::ranges::copy(header.gid, address.grh.dgid.raw);
    const wire::IpAddress remote{port.vector_for(address).gid};
    return {port.gids[header.gid_index], remote, wire::Qpn{be32toh(header.qpn) & wire::kMask24}};
  }
  if (message.header().management_class != mad::kClassSa)
    return {port.gids.front(), port.gids.front()};
  const std::optional<mad::Peer> administrator = adapter_.qp1().administrator_peer();
  if (!administrator)
    throw abi::Error(EHOSTUNREACH, "the device has no `administrator` in its configuration");
  return *administrator;
}

void MadPort::send(wire::Bytes bytes) {
  ib_user_mad_hdr header{};
  if (bytes.size() < sizeof(header) + sizeof(mad::Header))
    throw abi::Error(EINVAL, "the MAD is shorter than its header");
  std::memcpy(&header, bytes.data(), sizeof(header));
  Agent& sender = agent(header.id);
  const mad::Message message(bytes.subspan(sizeof(header)));
  if (sender.qp_number == 0)
    throw abi::Error(EINVAL, "RoCE has no QP0, so subnet management MADs cannot be sent");
  if (message.bytes.size() > mad::kMadBytes && !mad::Rmpp::is_active(message)) {
    throw abi::Error(EINVAL, "a MAD of more than 256 bytes needs an active RMPP header");
  }
  const mad::Peer peer = peer_of(header, message);
  mad::Agent& qp1 = adapter_.qp1().agent();
  if (!qp1.can_send(message)) {
    throw abi::Error(
        ENOMEM,
        fmt::format(
            "the device is sending its limit of {} RMPP transfers; send again once one has ended",
            mad::Rmpp::kMaxTransfers));
  }
  if (header.timeout_ms == 0 || message.header().is_response()) return qp1.send(peer, message);

  flush_outcomes(kShortestFlushPause);
  if (open_transactions() >= kMaxTransactions) {
    throw abi::Error(ENOMEM, fmt::format("the umad file has its limit of {} open transactions; "
                                         "read their responses or timeouts first",
                                         kMaxTransactions));
  }
  const auto position = sender.transactions.emplace(sender.transactions.end());
  *position =
      qp1.request(peer, message, {std::chrono::milliseconds(header.timeout_ms), header.retries},
                  [this, &sender, position, header,
                   sent = message.header()](const mad::Received* response) mutable {
                    sender.transactions.erase(position);
                    if (response != nullptr)
                      return deliver_outcome(datagram_for(header.id, *response));
                    header.status = ETIMEDOUT;
                    deliver_outcome(umad_datagram(header, wire::bytes_of(sent)));
                  });
}

size_t MadPort::open_transactions() const {
  size_t count = outcomes_.size();
  for (const auto& [id, agent] : agents_) count += agent.transactions.size();
  return count;
}

MadPort::Datagram MadPort::datagram_for(uint32_t id, const mad::Received& received) const {
  const std::vector<wire::IpAddress>& gids = adapter_.device().port().gids;
  const auto* area = received.header_area.data();
  const auto& ipv6 = *reinterpret_cast<const wire::Ipv6Header*>(area);
  const auto& ipv4 =
      *reinterpret_cast<const wire::Ipv4Header*>(area + sizeof(ipv6) - sizeof(wire::Ipv4Header));
  ib_user_mad_hdr header{.id = id,
                         .qpn = htobe32(value_of(received.peer.qp)),
                         .qkey = htobe32(mad::kQp1Qkey),
                         .grh_present = 1,
                         .gid_index = static_cast<uint8_t>(
                             std::ranges::find(gids, received.peer.local) - gids.begin()),
                         .hop_limit = received.is_ipv6 ? ipv6.hop_limit : ipv4.ttl,
                         .traffic_class = received.is_ipv6 ? ipv6.traffic_class() : ipv4.tos,
                         .flow_label = htobe32(ipv6.flow_label())};
  std::ranges::copy(received.peer.remote.bytes, header.gid);
  return umad_datagram(header, received.message.bytes);
}

void MadPort::deliver_request(const Datagram& request) {
  // A flood of requests must not take the room that outcomes are waiting for.
  if (!outcomes_.empty()) flush_outcomes(kShortestFlushPause);
  if (!outcomes_.empty() || !try_write(request))
    adapter_.device().count(transport::Counter::kOutOfBuffer);
}

void MadPort::deliver_outcome(Datagram outcome) {
  outcomes_.push_back(std::move(outcome));
  flush_outcomes(kShortestFlushPause);
}

void MadPort::flush_outcomes(mad::Time pause) {
  while (!outcomes_.empty() && try_write(outcomes_.front())) {
    outcomes_.pop_front();
    pause = kShortestFlushPause;
  }
  if (outcomes_.empty()) return flush_timer_.stop();
  flush_timer_.start(pause,
                     [this, pause] { flush_outcomes(std::min(2 * pause, kLongestFlushPause)); });
}

bool MadPort::try_write(const Datagram& datagram) {
  if (::send(socket_.get(), datagram.data(), datagram.size(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0)
    return true;
  if (errno == EAGAIN || errno == ENOBUFS || errno == ENOMEM) return false;
  adapter_.device().count(transport::Counter::kOutOfBuffer);
  return true;
}

}  // namespace urnic::ctrl
