#include "ctrl/netlink/resources.h"

#include <rdma/rdma_netlink.h>

#include <unordered_set>

#include "abi/capacity.h"
#include "ctrl/verbs/object_walk.h"
#include "transport/queue_pair.h"

namespace urnic::ctrl::netlink {
namespace {

using transport::CompletionQueue;
using transport::MemoryKey;
using transport::ProtectionDomain;
using transport::QueuePair;
using transport::ReceiveQueue;

/// So that an SRQ's entry fits a message.
constexpr size_t kMaxQpRanges = 128;
/// A scan waits for no lcore, so its slices can be longer than a walk's.
constexpr size_t kScanSliceObjects = 1024;

// clang-format off
/// In the order of Linux's summary.
constexpr ResourceKind kResourceKinds[] = {
    {"pd", RDMA_NLDEV_CMD_RES_PD_GET, RDMA_NLDEV_ATTR_RES_PD, RDMA_NLDEV_ATTR_RES_PD_ENTRY, RDMA_NLDEV_ATTR_RES_PDN, &Resources::pds, &Resources::count_objects<ProtectionDomain>},
    {"cq", RDMA_NLDEV_CMD_RES_CQ_GET, RDMA_NLDEV_ATTR_RES_CQ, RDMA_NLDEV_ATTR_RES_CQ_ENTRY, RDMA_NLDEV_ATTR_RES_CQN, &Resources::cqs, &Resources::count_objects<CompletionQueue>},
    {"qp", RDMA_NLDEV_CMD_RES_QP_GET, RDMA_NLDEV_ATTR_RES_QP, RDMA_NLDEV_ATTR_RES_QP_ENTRY, RDMA_NLDEV_ATTR_RES_LQPN, &Resources::qps, &Resources::count_objects<QueuePair>},
    {"cm_id", RDMA_NLDEV_CMD_RES_CM_ID_GET, RDMA_NLDEV_ATTR_RES_CM_ID, RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY, RDMA_NLDEV_ATTR_RES_CM_IDN, &Resources::cm_ids, &Resources::count_cm_ids},
    {"mr", RDMA_NLDEV_CMD_RES_MR_GET, RDMA_NLDEV_ATTR_RES_MR, RDMA_NLDEV_ATTR_RES_MR_ENTRY, RDMA_NLDEV_ATTR_RES_MRN, &Resources::regions, &Resources::count_objects<MemoryKey>},
    {"ctx", RDMA_NLDEV_CMD_RES_CTX_GET, RDMA_NLDEV_ATTR_RES_CTX, RDMA_NLDEV_ATTR_RES_CTX_ENTRY, RDMA_NLDEV_ATTR_RES_CTXN, &Resources::contexts, &Resources::count_contexts},
    {"srq", RDMA_NLDEV_CMD_RES_SRQ_GET, RDMA_NLDEV_ATTR_RES_SRQ, RDMA_NLDEV_ATTR_RES_SRQ_ENTRY, RDMA_NLDEV_ATTR_RES_SRQN, &Resources::srqs, &Resources::count_objects<ReceiveQueue>},
};
// clang-format on

// The id by which netlink knows an object. It shows no windows.
std::optional<uint32_t> netlink_id(const auto& /*object*/, abi::Handle handle) { return handle; }
std::optional<uint32_t> netlink_id(const QueuePair& qp, abi::Handle /*handle*/) {
  return value_of(qp.number());
}
std::optional<uint32_t> netlink_id(const MemoryKey& key, abi::Handle handle) {
  return key.kind() < MemoryKey::Kind::kWindowType1 ? std::optional(handle) : std::nullopt;
}

/// Runs of consecutive numbers become one entry.
Attributes describe_qp_numbers(const std::set<uint32_t>& numbers) {
  Attributes table;
  auto next = numbers.begin();
  for (size_t ranges = 0; next != numbers.end() && ranges < kMaxQpRanges; ++ranges) {
    const uint32_t first = *next;
    uint32_t last = first;
    while (++next != numbers.end() && *next == last + 1) ++last;
    Attributes entry;
    if (first == last) {
      entry.u32(RDMA_NLDEV_ATTR_RES_LQPN, first);
    } else {
      entry.u32(RDMA_NLDEV_ATTR_MIN_RANGE, first).u32(RDMA_NLDEV_ATTR_MAX_RANGE, last);
    }
    table.nest(RDMA_NLDEV_ATTR_RES_QP_ENTRY, entry);
  }
  return table;
}

/// In the order of mad::Transport. No QP is of the third kind, reliable datagram.
constexpr std::array kQpTypes{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_RC, IBV_QPT_XRC_SEND, IBV_QPT_UD};

void add_address(Attributes& entry, uint16_t type, const SocketAddress& address) {
  sockaddr_storage storage{};
  address.to_sockaddr(&storage);
  if (address.family != AF_UNSPEC) entry.bytes(type, abi::bytes_of(storage));
}

}  // namespace

const ResourceKind* resource_kind_of(unsigned operation) {
  const ResourceKind* found =
      std::ranges::find(kResourceKinds, operation, &ResourceKind::operation);
  return found != std::end(kResourceKinds) ? found : nullptr;
}

Resources::Resources(Adapter& adapter, dataplane::ControlThread& control, const Viewer& viewer,
                     std::optional<uint32_t> wanted)
    : adapter_(adapter), control_(control), viewer_(viewer), wanted_(wanted) {
  control_.call([&] {
    for (const auto& [number, context] : adapter_.contexts()) {
      const ucred& process = context->client().process;
      if (viewer_.client.is_operator || process.uid == viewer_.client.process.uid)
        contexts_.emplace(number, process.pid);
    }
  });
}

void Resources::in_slices(const auto& take_slice) {
  WalkPlace place;
  while (!control_.call([&] { return take_slice(place); })) {
  }
}

template <typename Object>
void Resources::scan(const auto& visit) {
  in_slices([&](WalkPlace& place) {
    size_t budget = kScanSliceObjects;
    const auto& contexts = adapter_.contexts();
    for (auto next = contexts.lower_bound(place.owner); next != contexts.end(); ++next) {
      if (next->first != place.owner) place = {next->first};
      if (!contexts_.contains(next->first)) continue;
      const HandleTable& table = next->second->objects().entries;
      for (auto item = table.upper_bound(place.object); item != table.end(); ++item) {
        if (budget-- == 0) return false;
        place.object = item->first;
        if (const Object* object = item->second.find<Object>()) visit(*object, place);
      }
    }
    return true;
  });
}

template <typename Object>
void Resources::walk(const auto& visit) {
  const auto is_visible = [&](uint64_t context) { return contexts_.contains(context); };
  in_slices([&](WalkPlace& place) {
    return walk_objects<Object>(
        adapter_, place, is_visible, [&](const Object& object, const Context& context) {
          visit(object, Owner{place.owner, context.client().process.pid, place.object});
        });
  });
}

template <typename Object>
void Resources::walk_listed(const auto& visit) {
  if (!wanted_) {
    return walk<Object>([&](const Object& object, const Owner& owner) {
      if (netlink_id(object, owner.handle)) visit(object, owner);
    });
  }
  scan<Object>([&](const Object& object, const WalkPlace& place) {
    if (netlink_id(object, place.object) != wanted_) return;
    Context& context = *adapter_.contexts().at(place.owner);
    context.inspect(context.entry(place.object), [&] {
      visit(object, Owner{place.owner, context.client().process.pid, place.object});
    });
  });
}

void Resources::walk_listed_cm_ids(const auto& visit) {
  // An id does not record its user, so it is the viewer's if its process has a context that is.
  std::set<pid_t> processes;
  for (const auto& [number, pid] : contexts_) processes.insert(pid);
  in_slices([&](WalkPlace& place) {
    // A slice starts after its place, so one slice is enough for a wanted id.
    if (wanted_) place.owner = *wanted_ - 1;
    const bool has_ended = walk_cm_ids(adapter_, place, [&](const CmId::Summary& id) {
      const bool is_visible = viewer_.client.is_operator || processes.contains(id.pid);
      if (is_visible && (!wanted_ || place.owner == *wanted_)) visit(id, place.owner);
    });
    return has_ended || wanted_.has_value();
  });
}

template <typename Object>
size_t Resources::count_objects() {
  // Each opening of an XRC receive QP has a handle, and all have the same id.
  std::unordered_set<uint32_t> ids;
  scan<Object>([&](const Object& object, const WalkPlace& place) {
    if (const std::optional<uint32_t> id = netlink_id(object, place.object)) ids.insert(*id);
  });
  return ids.size();
}

size_t Resources::count_cm_ids() {
  size_t count = 0;
  walk_listed_cm_ids([&](const CmId::Summary& /*id*/, uint32_t /*number*/) { ++count; });
  return count;
}

template <typename Object>
Resources::Handles Resources::handles() {
  Handles found;
  scan<Object>(
      [&](const Object& object, const WalkPlace& place) { found[&object] = place.object; });
  return found;
}

/// As in Linux, a process that the viewer could not name is left out.
Attributes Resources::owned_by(pid_t pid) const {
  if (!viewer_.shares_pid_namespace || pid == 0) return {};
  return Attributes().u32(RDMA_NLDEV_ATTR_RES_PID, pid);
}

Attributes Resources::summary() {
  Attributes table;
  for (const ResourceKind& kind : kResourceKinds) {
    table.nest(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY,
               Attributes()
                   .text(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, kind.name)
                   .u64(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR, (this->*kind.count)()));
  }
  return table;
}

Resources::Entries Resources::contexts() {
  Entries entries;
  for (const auto& [number, pid] : contexts_) {
    if (!wanted_ || number == *wanted_)
      entries[number] = owned_by(pid).u32(RDMA_NLDEV_ATTR_RES_CTXN, number);
  }
  return entries;
}

Resources::Entries Resources::pds() {
  std::map<const void*, uint64_t> users;
  walk<MemoryKey>([&](const MemoryKey& key, const Owner&) { ++users[key.grant().pd.get()]; });
  scan<ReceiveQueue>(
      [&](const ReceiveQueue& srq, const WalkPlace&) { ++users[srq.setup().pd.get()]; });
  scan<QueuePair>([&](const QueuePair& qp, const WalkPlace&) { ++users[qp.pd()]; });
  Entries entries;
  walk_listed<ProtectionDomain>([&](const ProtectionDomain& pd, const Owner& owner) {
    entries[owner.handle] = owned_by(owner.pid)
                                .u32(RDMA_NLDEV_ATTR_RES_PDN, owner.handle)
                                .u32(RDMA_NLDEV_ATTR_RES_CTXN, owner.context)
                                .u64(RDMA_NLDEV_ATTR_RES_USECNT, users[&pd]);
  });
  return entries;
}

Resources::Entries Resources::regions() {
  Handles pd_handles = handles<ProtectionDomain>();
  Entries entries;
  walk_listed<MemoryKey>([&](const MemoryKey& key, const Owner& owner) {
    Attributes& entry = entries[owner.handle] = owned_by(owner.pid);
    entry.u32(RDMA_NLDEV_ATTR_RES_MRN, owner.handle)
        .u64(RDMA_NLDEV_ATTR_RES_MRLEN, key.grant().length)
        .u32(RDMA_NLDEV_ATTR_RES_PDN, pd_handles[key.grant().pd.get()]);
    if (viewer_.client.is_operator)
      entry.u32(RDMA_NLDEV_ATTR_RES_RKEY, key.key()).u32(RDMA_NLDEV_ATTR_RES_LKEY, key.key());
  });
  return entries;
}

Resources::Entries Resources::cqs() {
  std::map<const void*, uint64_t> users;
  scan<ReceiveQueue>(
      [&](const ReceiveQueue& srq, const WalkPlace&) { ++users[srq.setup().cq.get()]; });
  scan<QueuePair>([&](const QueuePair& qp, const WalkPlace&) {
    ++users[qp.setup().send_cq.get()];
    ++users[qp.setup().receive_cq.get()];
  });
  Entries entries;
  walk_listed<CompletionQueue>([&](const CompletionQueue& cq, const Owner& owner) {
    entries[owner.handle] = owned_by(owner.pid)
                                .u32(RDMA_NLDEV_ATTR_RES_CQN, owner.handle)
                                .u32(RDMA_NLDEV_ATTR_RES_CTXN, owner.context)
                                .u32(RDMA_NLDEV_ATTR_RES_CQE, cq.occupancy().depth)
                                .u64(RDMA_NLDEV_ATTR_RES_USECNT, users[&cq])
                                .u8(RDMA_NLDEV_ATTR_DEV_DIM, 0);
  });
  return entries;
}

Resources::Entries Resources::srqs() {
  Handles pd_handles = handles<ProtectionDomain>();
  std::map<const void*, std::set<uint32_t>> users;
  scan<QueuePair>([&](const QueuePair& qp, const WalkPlace&) {
    const auto& receives = qp.setup().receives;
    if (receives && receives->setup().shared) users[receives.get()].insert(value_of(qp.number()));
  });
  Entries entries;
  walk_listed<ReceiveQueue>([&](const ReceiveQueue& srq, const Owner& owner) {
    const ReceiveQueue::Setup& setup = srq.setup();
    Attributes& entry = entries[owner.handle] = owned_by(owner.pid);
    entry.u32(RDMA_NLDEV_ATTR_RES_SRQN, owner.handle)
        .u8(RDMA_NLDEV_ATTR_RES_TYPE, setup.xrcd ? IBV_SRQT_XRC : IBV_SRQT_BASIC)
        .u32(RDMA_NLDEV_ATTR_RES_PDN, pd_handles[setup.pd.get()])
        .nest(RDMA_NLDEV_ATTR_RES_QP, describe_qp_numbers(users[&srq]));
    if (setup.cq) entry.u32(RDMA_NLDEV_ATTR_RES_CQN, setup.cq->setup().events.handle);
  });
  return entries;
}

Resources::Entries Resources::qps() {
  Handles pd_handles = handles<ProtectionDomain>();
  Entries entries;
  walk_listed<QueuePair>([&](const QueuePair& qp, const Owner& owner) {
    const ibv_qp_attr attributes = qp.query();
    Attributes& entry = entries[value_of(qp.number())] = owned_by(owner.pid);
    entry.u32(RDMA_NLDEV_ATTR_PORT_INDEX, abi::kPortNumber)
        .u32(RDMA_NLDEV_ATTR_RES_LQPN, value_of(qp.number()))
        .u32(RDMA_NLDEV_ATTR_RES_SQ_PSN, attributes.sq_psn)
        .u8(RDMA_NLDEV_ATTR_RES_TYPE, qp.type())
        .u8(RDMA_NLDEV_ATTR_RES_STATE, attributes.qp_state);
    if (qp.pd() != nullptr) entry.u32(RDMA_NLDEV_ATTR_RES_PDN, pd_handles[qp.pd()]);
    if (qp.type() != IBV_QPT_RC && qp.type() != IBV_QPT_UC) return;
    entry.u32(RDMA_NLDEV_ATTR_RES_RQPN, attributes.dest_qp_num)
        .u32(RDMA_NLDEV_ATTR_RES_RQ_PSN, attributes.rq_psn)
        .u8(RDMA_NLDEV_ATTR_RES_PATH_MIG_STATE, attributes.path_mig_state);
  });
  return entries;
}

Resources::Entries Resources::cm_ids() {
  Entries entries;
  walk_listed_cm_ids([&](const CmId::Summary& id, uint32_t number) {
    Attributes& entry = entries[number] = owned_by(id.pid);
    entry.u32(RDMA_NLDEV_ATTR_RES_CM_IDN, number)
        .u32(RDMA_NLDEV_ATTR_PORT_INDEX, abi::kPortNumber)
        .u32(RDMA_NLDEV_ATTR_RES_PS, id.port_space)
        .u8(RDMA_NLDEV_ATTR_RES_STATE, static_cast<uint8_t>(id.id_state));
    if (id.qp != wire::Qpn{}) {
      entry.u32(RDMA_NLDEV_ATTR_RES_LQPN, value_of(id.qp))
          .u8(RDMA_NLDEV_ATTR_RES_TYPE, kQpTypes.at(static_cast<size_t>(id.transport)));
    }
    add_address(entry, RDMA_NLDEV_ATTR_RES_SRC_ADDR, id.source);
    add_address(entry, RDMA_NLDEV_ATTR_RES_DST_ADDR, id.destination);
  });
  return entries;
}

}  // namespace urnic::ctrl::netlink
