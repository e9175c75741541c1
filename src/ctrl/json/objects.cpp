// The commands that list what programs have made through verbs: qp.list, cq.list and mr.list.

#include "ctrl/json/commands.h"
#include "ctrl/json/listing.h"
#include "ctrl/json/memory.h"
#include "ctrl/verbs/context.h"
#include "transport/qp_transitions.h"
#include "transport/queue_pair.h"

namespace urnic::ctrl {
namespace {

using transport::CompletionQueue;
using transport::MemoryKey;
using transport::Occupancy;
using transport::QueuePair;

abi::Handle handle_of(const std::shared_ptr<CompletionQueue>& cq) {
  return cq ? cq->setup().events.handle : 0;
}

struct QpRecord {
  using Object = QueuePair;

  static bool concerns(const QueuePair& qp, const QueuePair& wanted) { return &qp == &wanted; }

  QpRecord(pid_t owner, const QueuePair& qp)
      : pid(owner),
        number(value_of(qp.number())),
        lcore(qp.engine().index()),
        type(qp.type()),
        attributes(qp.query()),
        unacknowledged(qp.unacknowledged_psn()),
        sends(qp.send_queue().occupancy()),
        receives(qp.setup().receives ? qp.setup().receives->occupancy() : Occupancy{}),
        has_srq(qp.setup().receives && qp.setup().receives->setup().shared),
        send_cq(handle_of(qp.setup().send_cq)),
        receive_cq(handle_of(qp.setup().receive_cq)),
        activity(qp.activity()) {}

  void describe(Json& row) const {
    const bool has_peer = attributes.ah_attr.is_global != 0;
    const bool requests = has_peer && type != IBV_QPT_XRC_RECV;
    const bool has_failed = activity.last_fault != transport::Fault::kNone;
    row["qp"] = number;
    row["type"] = transport::name_of(type);
    row["state"] = transport::name_of(attributes.qp_state);
    row["peer"] =
        or_null(has_peer, wire::IpAddress::from_gid(attributes.ah_attr.grh.dgid.raw).to_string());
    row["peer_qp"] = or_null(has_peer, attributes.dest_qp_num);
    row["mtu"] = or_null(has_peer, transport::bytes_of(attributes.path_mtu));
    row["send_psn"] = or_null(requests || type == IBV_QPT_UD, attributes.sq_psn);
    row["unacknowledged_psn"] = or_null(requests, unacknowledged.value());
    row["receive_psn"] = or_null(has_peer && type != IBV_QPT_XRC_SEND, attributes.rq_psn);
    row["sends"] = sends.used;
    row["send_depth"] = sends.depth;
    row["receives"] = receives.used;
    row["receive_depth"] = receives.depth;
    row["srq"] = has_srq;
    row["send_cq"] = or_null(send_cq != 0, send_cq);
    row["receive_cq"] = or_null(receive_cq != 0, receive_cq);
    row["tx_packets"] = activity.sent.packets;
    row["tx_bytes"] = activity.sent.bytes;
    row["rx_packets"] = activity.received.packets;
    row["rx_bytes"] = activity.received.bytes;
    row["retransmissions"] = activity.resent_packets;
    row["lcore"] = lcore;
    row["vendor_err"] = or_null(has_failed, static_cast<unsigned>(activity.last_fault));
    row["last_error"] = or_null(has_failed, info_of(activity.last_fault).explanation);
  }

  pid_t pid;
  uint32_t number;
  unsigned lcore;
  ibv_qp_type type;
  ibv_qp_attr attributes;
  wire::Psn unacknowledged;
  Occupancy sends;
  Occupancy receives;
  bool has_srq;
  abi::Handle send_cq;
  abi::Handle receive_cq;
  transport::Activity activity;
};

struct CqRecord {
  using Object = CompletionQueue;

  static bool concerns(const CompletionQueue& cq, const QueuePair& qp) {
    return &cq == qp.setup().send_cq.get() || &cq == qp.receive_cq();
  }

  CqRecord(pid_t owner, const CompletionQueue& cq)
      : pid(owner),
        handle(cq.setup().events.handle),
        completions(cq.occupancy()),
        has_channel(cq.setup().channel.sink != nullptr),
        arming(cq.setup().memory.ring.record().arming.load()),
        has_overrun(cq.has_overrun()) {}

  void describe(Json& row) const {
    row["cq"] = handle;
    row["completions"] = completions.used;
    row["depth"] = completions.depth;
    row["channel"] = has_channel;
    row["armed"] = or_null(arming != abi::Arming::kOff,
                           arming == abi::Arming::kSolicited ? "solicited" : "any");
    row["overrun"] = has_overrun;
  }

  pid_t pid;
  abi::Handle handle;
  Occupancy completions;
  bool has_channel;
  abi::Arming arming;
  bool has_overrun;
};

Json access_labels(uint32_t access) {
  constexpr std::pair<uint32_t, const char*> kFlags[] = {
      {IBV_ACCESS_LOCAL_WRITE, "local_write"}, {IBV_ACCESS_REMOTE_WRITE, "remote_write"},
      {IBV_ACCESS_REMOTE_READ, "remote_read"}, {IBV_ACCESS_REMOTE_ATOMIC, "remote_atomic"},
      {IBV_ACCESS_MW_BIND, "mw_bind"},         {IBV_ACCESS_ZERO_BASED, "zero_based"},
      {IBV_ACCESS_ON_DEMAND, "on_demand"},     {transport::kAccessFlushGlobal, "flush_global"}};
  Json labels = Json::array();
  for (const auto& [flag, label] : kFlags) {
    if ((access & flag) != 0) labels.push_back(label);
  }
  return labels;
}

struct KeyRecord {
  using Object = MemoryKey;

  static bool concerns(const MemoryKey& key, const QueuePair& qp) {
    return key.grant().pd.get() == qp.pd();
  }

  KeyRecord(pid_t owner, const MemoryKey& entry)
      : pid(owner),
        key(entry.key()),
        kind(entry.kind()),
        address(entry.grant().address),
        length(entry.grant().length),
        iova(entry.grant().iova),
        access(entry.grant().access),
        region(entry.bound_region() != nullptr ? entry.bound_region()->key() : 0),
        bytes(entry.bytes()) {}

  void describe(Json& row) const {
    constexpr std::array kKinds{"region", "null_region", "window_1", "window_2"};
    row["key"] = key;
    row["kind"] = kKinds.at(static_cast<size_t>(kind));
    row["address"] = address;
    row["length"] = length;
    row["iova"] = iova;
    row["access"] = access_labels(access);
    row["region"] = or_null(region != 0, region);
    row["memory"] = describe_memory(bytes);
  }

  pid_t pid;
  uint32_t key;
  MemoryKey::Kind kind;
  uint64_t address;
  uint64_t length;
  uint64_t iova;
  uint32_t access;
  uint32_t region;
  transport::RegionBytes bytes;
};

template <typename Record, typename Keep>
Json list_objects(const Request& request, Keep keep) {
  using Object = typename Record::Object;
  Listing listing(request);
  const std::optional<uint32_t> number = listing.qp();
  const auto copy = [&](Adapter& adapter, WalkPlace& place, std::vector<Record>& records) {
    const QueuePair* qp = number ? adapter.device().find_qp(wire::Qpn{*number}) : nullptr;
    if (number && qp == nullptr) return true;
    const auto every_context = [](uint64_t /*number*/) { return true; };
    return walk_objects<Object>(
        adapter, place, every_context, [&](const Object& object, const Context& context) {
          if (keep(object) && (qp == nullptr || Record::concerns(object, *qp))) {
            records.emplace_back(context.client().process.pid, object);
          }
        });
  };
  return listing.page<Record>(copy, std::mem_fn(&Record::describe));
}

Json list_qps(const Request& request) {
  return list_objects<QpRecord>(request, [active = request.flag("active")](const QueuePair& qp) {
    return !active || qp.activity().sent.packets != 0 || qp.activity().received.packets != 0;
  });
}

Json list_cqs(const Request& request) {
  return list_objects<CqRecord>(request, [](const CompletionQueue&) { return true; });
}

Json list_regions(const Request& request) {
  return list_objects<KeyRecord>(request, [](const MemoryKey&) { return true; });
}

}  // namespace

std::span<const JsonCommand> object_commands() {
  static constexpr JsonCommand kRows[] = {
      {"qp.list", list_qps, Caller::kOperator},
      {"cq.list", list_cqs, Caller::kOperator},
      {"mr.list", list_regions, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
