// The command that lists rdma_cm's listeners and connections: connection.list.

#include "ctrl/json/commands.h"
#include "ctrl/json/listing.h"
#include "ctrl/rdmacm/cm_id.h"

namespace urnic::ctrl {
namespace {

void describe_cm_id(const CmId::Summary& id, Json& row) {
  constexpr std::array kTransports{"RC", "UC", "RD", "XRC", "UD"};
  const bool has_peer = id.destination.family != AF_UNSPEC;
  row["type"] = kTransports.at(static_cast<size_t>(id.transport));
  row["state"] = id.state;
  row["address"] = id.source.ip.to_string();
  row["port"] = id.source.port;
  row["peer"] = or_null(has_peer, id.destination.ip.to_string());
  row["peer_port"] = or_null(has_peer, id.destination.port);
  row["qp"] = or_null(id.qp != wire::Qpn{}, value_of(id.qp));
  row["peer_qp"] = or_null(id.peer_qp != wire::Qpn{}, value_of(id.peer_qp));
}

Json list_connections(const Request& request) {
  Listing listing(request);
  const std::optional<uint32_t> qp = listing.qp();
  const auto copy = [&](Adapter& adapter, WalkPlace& place, std::vector<CmId::Summary>& records) {
    return walk_cm_ids(adapter, place, [&](const CmId::Summary& summary) {
      if (!qp || (*qp != 0 && value_of(summary.qp) == *qp)) records.push_back(summary);
    });
  };
  return listing.page<CmId::Summary>(copy, describe_cm_id);
}

}  // namespace

std::span<const JsonCommand> connection_commands() {
  static constexpr JsonCommand kRows[] = {
      {"connection.list", list_connections, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
