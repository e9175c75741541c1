#include "cli/launch/run/traffic_check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"

namespace urnic::cli {
namespace {

constexpr std::string_view kFallbackHint =
    "Middleware may have chosen TCP or shared memory: for Open MPI try `--mca pml ucx` with "
    "UCX_TLS=rc,ud,self, and for libfabric FI_PROVIDER=verbs";

/// Each counter's sum by its name, in the daemon's order.
Json sum_over_devices(const Json& stats) {
  Json sums = Json::object();
  for (const Json& device : stats) {
    for (const auto& counter : device.at("counters").items()) {
      sums[counter.key()] =
          sums.value(counter.key(), uint64_t{0}) + counter.value().get<uint64_t>();
    }
  }
  return sums;
}

/// Three counters of dropped packets have mlx5's names, and so lack the prefix.
bool counts_drops(std::string_view name) {
  return name.starts_with("drop_") || name == "duplicate_request" || name == "out_of_sequence" ||
         name == "out_of_buffer";
}

/// Such as "drop_unknown_qp 8, out_of_buffer 1".
std::string list_drops(const Json& counters) {
  std::vector<std::string> drops;
  for (const auto& counter : counters.items()) {
    const auto count = counter.value().get<uint64_t>();
    if (count != 0 && counts_drops(counter.key()))
      drops.push_back(fmt::format("{} {}", counter.key(), count));
  }
  return drops.empty() ? "no counter shows a drop" : fmt::to_string(fmt::join(drops, ", "));
}

/// For a run in which no QP has sent anything.
std::string explain_idle_devices(const Json& history, bool sent_mads, bool has_netns) {
  const auto happened = [&](const char* key) { return history.at(key).get<uint64_t>() != 0; };
  const std::string netns_hint =
      has_netns ? ""
                : "A program that finds its address through a network interface, as Valkey's "
                  "tests do, needs --netns. ";
  if (sent_mads) {
    return "only management datagrams were sent, such as those that make a connection, and no QP "
           "sent data. Check that the connection was accepted, and that the test then posts work";
  }
  if (happened("qps")) {
    return fmt::format("QPs were created, but none sent a packet. {}", kFallbackHint);
  }
  if (happened("contexts")) {
    return fmt::format("a device was opened, but no QP was created. {}{}", netns_hint,
                       kFallbackHint);
  }
  if (happened("listings")) {
    return fmt::format(
        "the devices were listed, but none was opened. {}Check that the program accepts a device "
        "named urnic0, and that it did not skip its RDMA tests",
        netns_hint);
  }
  return fmt::format(
      "no process listed the devices with libibverbs, or none that did had loaded urnic's shim. "
      "{}Check that the program was built with RDMA, that it links libibverbs dynamically, and "
      "that LD_PRELOAD and URNIC_SOCKET reach it: sudo, ssh, tox and `env -i` drop them",
      netns_hint);
}

}  // namespace

std::optional<std::string> explain_missing_traffic(const std::string& socket, bool has_netns) {
  const Json all = sum_over_devices(ask_daemon(socket, {{"command", "stats"}}));
  const auto total = [&](const char* name) { return all.at(name).get<uint64_t>(); };
  if (total("rx_qp_packets") != 0) return std::nullopt;
  if (total("tx_qp_packets") != 0) {
    return fmt::format(
        "QPs sent packets, but all were dropped (tx_qp_packets {}, {}). Check the addresses, QP "
        "numbers and receives at both ends, and any --loss or --flows; --capture records each drop",
        total("tx_qp_packets"), list_drops(all));
  }
  if (total("tx_raw_packets") != 0) {
    return "only raw packet QPs sent frames, and no QP took one as RoCE. For a test of raw "
           "Ethernet, leave this option out and check tx_raw_packets in the file of --stats";
  }
  return explain_idle_devices(ask_daemon(socket, {{"command", "history"}}), total("tx_mads") != 0,
                              has_netns);
}

}  // namespace urnic::cli
