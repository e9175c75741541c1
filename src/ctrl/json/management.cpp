// The commands for neighbours, paths and multicast groups.

#include <fmt/format.h>

#include <future>

#include "ctrl/json/commands.h"
#include "transport/queue_pair.h"

namespace urnic::ctrl {
namespace {

using wire::IpAddress;

IpAddress address_in(const Request& request, const char* key) {
  const auto address = IpAddress::parse(request.text(key));
  if (!address)
    throw abi::Error(EINVAL, fmt::format("'{:.60}' is not an IP address", request.text(key)));
  return *address;
}

Adapter::JoinKey join_key(const Request& request) {
  return {address_in(request, "group").bytes,
          request.has("qp") ? std::optional(wire::Qpn{request.number("qp")}) : std::nullopt};
}

/// By name or by GUID.
Adapter& port_named(const Request& request) {
  const std::string& name = request.text("port");
  std::string digits;
  for (const unsigned char letter : name.substr(name.starts_with("0x") ? 2 : 0)) {
    if (letter != ':') digits += static_cast<char>(std::tolower(letter));
  }
  for (const auto& adapter : request.adapters) {
    if (digits == fmt::format("{:016x}", be64toh(adapter->guid()))) return *adapter;
  }
  return find_adapter(request.adapters, name);
}

/// The address that has the MAC, an IPv4 one if there are several.
IpAddress address_of(Adapter& adapter, const wire::MacAddress& mac) {
  std::vector<IpAddress> found;
  if (mac == wire::MacAddress{} || mac == adapter.device().settings().mac)
    found = adapter.device().port().addresses();
  for (const dataplane::Neighbour& neighbour : adapter.device().host().neighbours()) {
    if (neighbour.mac == mac) found.push_back(neighbour.address);
  }
  if (found.empty()) {
    throw abi::Error(
        ENOENT, fmt::format("{} has no neighbour with MAC {}; ask by IP address, which resolves it",
                            adapter.name(), mac.to_string()));
  }
  const auto ipv4 = std::ranges::find_if(found, &IpAddress::is_ipv4);
  return ipv4 != found.end() ? *ipv4 : found.front();
}

Json describe_path(const mad::PathRecord& path, const wire::MacAddress& mac) {
  return {{"source", path.source.to_string()},
          {"destination", path.destination.to_string()},
          {"mac", mac.to_string()},
          {"service_level", path.service_level()},
          {"flow_label", path.flow_label()},
          {"hop_limit", path.hop_limit()},
          {"traffic_class", path.traffic_class},
          {"mtu", transport::bytes_of(static_cast<ibv_mtu>(path.mtu.value()))},
          {"rate_gbps", mad::gigabits_of(path.rate.value())},
          {"packet_lifetime", path.packet_lifetime.value()},
          {"pkey", path.pkey.get()},
          {"paths", path.reversible_and_count & 0x7f}};
}

bool is_datagram_qp(Adapter& adapter, wire::Qpn number) {
  const transport::QueuePair* qp = adapter.device().find_qp(number);
  return qp != nullptr && qp->type() == IBV_QPT_UD;
}

Json list_neighbours(const Request& request) {
  Json rows = Json::array();
  for (Adapter* adapter : request.chosen_adapters()) {
    for (const dataplane::Neighbour& neighbour :
         request.control.call([&] { return adapter->device().host().neighbours(); })) {
      const auto& left = neighbour.time_left;
      rows.push_back(
          {{"device", adapter->name()},
           {"address", neighbour.address.to_string()},
           {"mac", neighbour.mac.to_string()},
           {"expires_in_ms", left ? Json(*left / std::chrono::milliseconds(1)) : Json()}});
    }
  }
  return rows;
}

Json get_path(const Request& request) {
  Adapter& adapter = port_named(request);
  if (request.has("mac") == request.has("address"))
    throw abi::Error(EINVAL, R"(the request needs "mac" or "address", and not both)");
  IpAddress destination{};
  if (request.has("address")) {
    destination = address_in(request, "address");
  } else if (const auto mac = wire::MacAddress::parse(request.text("mac"))) {
    destination = request.control.call([&] { return address_of(adapter, *mac); });
  } else {
    throw abi::Error(
        EINVAL, fmt::format("'{:.60}' is not a MAC address of six bytes", request.text("mac")));
  }

  dataplane::Qp1& management = adapter.qp1();
  std::promise<std::optional<wire::MacAddress>> answer;
  mad::Hold resolution;
  const mad::PathRecord path = request.control.call([&] {
    const auto source = management.source_for(destination);
    if (!source || destination.is_unspecified()) {
      throw abi::Error(EINVAL, fmt::format("{} has no address from which to reach {}",
                                           adapter.name(), destination.to_string()));
    }
    resolution =
        management.resolve(*source, destination, dataplane::NeighbourTable::kResolveTimeout,
                           [&](auto mac) { answer.set_value(mac); });
    return management.path(*source, destination);
  });
  const std::optional<wire::MacAddress> mac = answer.get_future().get();
  request.control.call([&] { resolution.reset(); });
  if (!mac)
    throw abi::Error(
        ETIMEDOUT, destination.to_string() + " did not answer; it must be up and on the same link");
  return describe_path(path, *mac);
}

Json list_groups(const Request& request) {
  Adapter& adapter = request.adapter();
  return request.control.call([&] {
    Json result{{"groups", Json::array()}, {"joins", Json::array()}, {"administrator", nullptr}};
    for (const auto& [group, members] : adapter.device().groups().table()) {
      Json qps = Json::array();
      for (const auto& [qp, times] : members.qps) qps.push_back(value_of(qp));
      result["groups"].push_back({{"group", IpAddress{group}.to_string()},
                                  {"qps", qps},
                                  {"subscribers", members.subscribers}});
    }
    for (const auto& [key, join] : adapter.operator_joins()) {
      if (!join.record) continue;
      result["joins"].push_back({{"group", IpAddress{key.first}.to_string()},
                                 {"qp", key.second ? Json(value_of(*key.second)) : Json()},
                                 {"send_only", join.send_only},
                                 {"qkey", join.record->qkey.get()}});
    }
    if (const mad::Administrator* administrator = adapter.qp1().administrator()) {
      Json& rows = result["administrator"] = Json::array();
      for (const mad::McMemberRecord& member : administrator->members()) {
        rows.push_back({{"group", member.group.to_string()},
                        {"port", member.port.to_string()},
                        {"join_state", member.join_state()},
                        {"qkey", member.qkey.get()},
                        {"mlid", member.mlid.get()}});
      }
    }
    return result;
  });
}

Json join_group(const Request& request) {
  Adapter& adapter = request.adapter();
  const Adapter::JoinKey key = join_key(request);
  const bool send_only = request.flag("send_only");
  auto outcome = request.control.call([&] {
    auto& joins = adapter.operator_joins();
    if (joins.contains(key))
      throw abi::Error(EEXIST,
                       fmt::format("the operator has already made that join of {}; leave it first",
                                   IpAddress{key.first}.to_string()));
    if (key.second && !is_datagram_qp(adapter, *key.second)) {
      throw abi::Error(EINVAL,
                       fmt::format("{} has no UD QP {:#x}; give the qp_num of one that is open",
                                   adapter.name(), value_of(*key.second)));
    }
    // Only the join holds the promise, so leaving early breaks it.
    const auto answer = std::make_shared<std::promise<mad::McMemberRecord>>();
    const auto joined = [&adapter, key, answer](const mad::McMemberRecord& record) {
      if (key.second && is_datagram_qp(adapter, *key.second)) {
        adapter.device().call_with_qp(
            *key.second, [&](transport::QueuePair& qp) { qp.set_qkey(record.qkey.get()); });
      }
      adapter.operator_joins().at(key).record = record;
      answer->set_value(record);
    };
    const auto failed = [&adapter, key, answer](std::optional<uint16_t> status) {
      adapter.operator_joins().erase(key);
      answer->set_exception(std::make_exception_ptr(
          status
              ? abi::Error(EINVAL,
                           "the administrator refused the join: " + mad::describe_status(*status))
              : abi::Error(ETIMEDOUT,
                           fmt::format("the administrator at {} did not answer; start it, or "
                                       "remove `administrator` from the configuration",
                                       adapter.device().settings().administrator->to_string()))));
    };
    mad::Hold membership =
        adapter.qp1().join({{key.first}, send_only, {}, joined, failed}, key.second);
    joins[key] = {std::move(membership), send_only};
    return answer->get_future();
  });
  try {
    const mad::McMemberRecord record = outcome.get();
    return {{"group", record.group.to_string()},
            {"qkey", record.qkey.get()},
            {"mlid", record.mlid.get()},
            {"mtu", 128U << std::min<uint8_t>(record.mtu.value(), IBV_MTU_4096)},
            {"service_level", record.service_level()},
            {"hop_limit", record.hop_limit()}};
  } catch (const std::future_error&) {
    throw abi::Error(ECANCELED, "the group was left before the join finished");
  }
}

Json leave_group(const Request& request) {
  Adapter& adapter = request.adapter();
  const Adapter::JoinKey key = join_key(request);
  if (request.control.call([&] { return adapter.operator_joins().erase(key); }) == 0) {
    throw abi::Error(
        ENOENT,
        fmt::format("the operator has made no such join of {}; `urnic mcast list` shows them",
                    IpAddress{key.first}.to_string()));
  }
  return Json::object();
}

}  // namespace

std::span<const JsonCommand> management_commands() {
  static constexpr JsonCommand kRows[] = {
      {"neighbour.list", list_neighbours, Caller::kOperator},
      {"path.get", get_path, Caller::kOperator},
      {"mcast.list", list_groups, Caller::kOperator},
      {"mcast.join", join_group, Caller::kOperator},
      {"mcast.leave", leave_group, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
