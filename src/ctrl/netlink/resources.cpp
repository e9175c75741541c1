#include "ctrl/netlink/resources.h"

#include <rdma/rdma_netlink.h>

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

// clang-format off
/// In the order of Linux's summary.
constexpr ResourceKind kResourceKinds[] = {
    {"pd", RDMA_NLDEV_CMD_RES_PD_GET, RDMA_NLDEV_ATTR_RES_PD, RDMA_NLDEV_ATTR_RES_PD_ENTRY, RDMA_NLDEV_ATTR_RES_PDN, &Resources::pds},
    {"cq", RDMA_NLDEV_CMD_RES_CQ_GET, RDMA_NLDEV_ATTR_RES_CQ, RDMA_NLDEV_ATTR_RES_CQ_ENTRY, RDMA_NLDEV_ATTR_RES_CQN, &Resources::cqs},
    {"qp", RDMA_NLDEV_CMD_RES_QP_GET, RDMA_NLDEV_ATTR_RES_QP, RDMA_NLDEV_ATTR_RES_QP_ENTRY, RDMA_NLDEV_ATTR_RES_LQPN, &Resources::qps},
    {"cm_id", RDMA_NLDEV_CMD_RES_CM_ID_GET, RDMA_NLDEV_ATTR_RES_CM_ID, RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY, RDMA_NLDEV_ATTR_RES_CM_IDN, &Resources::cm_ids},
    {"mr", RDMA_NLDEV_CMD_RES_MR_GET, RDMA_NLDEV_ATTR_RES_MR, RDMA_NLDEV_ATTR_RES_MR_ENTRY, RDMA_NLDEV_ATTR_RES_MRN, &Resources::regions},
    {"ctx", RDMA_NLDEV_CMD_RES_CTX_GET, RDMA_NLDEV_ATTR_RES_CTX, RDMA_NLDEV_ATTR_RES_CTX_ENTRY, RDMA_NLDEV_ATTR_RES_CTXN, &Resources::contexts},
    {"srq", RDMA_NLDEV_CMD_RES_SRQ_GET, RDMA_NLDEV_ATTR_RES_SRQ, RDMA_NLDEV_ATTR_RES_SRQ_ENTRY, RDMA_NLDEV_ATTR_RES_SRQN, &Resources::srqs},
};
// clang-format on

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

Resources::Resources(Adapter& adapter, dataplane::ControlThread& control, const Viewer& viewer)
    : adapter_(adapter), control_(control), viewer_(viewer) {
  control_.call([&] {
    for (const auto& [number, context] : adapter_.contexts()) {
      const ucred& process = context->client().process;
      if (viewer_.client.is_operator || process.uid == viewer_.client.process.uid)
        contexts_.emplace(number, process.pid);
    }
  });
}

template <typename Object, typename Visit>
void Resources::walk(Visit visit) {
  WalkPlace place;
  const auto is_visible = [&](uint64_t context) { return contexts_.contains(context); };
  const auto show = [&](const Object& object, const Context& context) {
    visit(object, Owner{place.owner, context.client().process.pid, place.object});
  };
  while (!control_.call([&] { return walk_objects<Object>(adapter_, place, is_visible, show); })) {
  }
}

template <typename Object>
Resources::Handles Resources::handles() {
  Handles found;
  walk<Object>([&](const Object& object, const Owner& owner) { found[&object] = owner.handle; });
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
                   .u64(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR, (this->*kind.describe)().size()));
  }
  return table;
}

Resources::Entries Resources::contexts() {
  Entries entries;
  for (const auto& [number, pid] : contexts_)
    entries[number] = owned_by(pid).u32(RDMA_NLDEV_ATTR_RES_CTXN, number);
  return entries;
}

Resources::Entries Resources::pds() {
  std::map<const void*, uint64_t> users;
  walk<MemoryKey>([&](const MemoryKey& key, const Owner&) { ++users[key.grant().pd.get()]; });
  walk<ReceiveQueue>([&](const ReceiveQueue& srq, const Owner&) { ++users[srq.setup().pd.get()]; });
  walk<QueuePair>([&](const QueuePair& qp, const Owner&) { ++users[qp.pd()]; });
  Entries entries;
  walk<ProtectionDomain>([&](const ProtectionDomain& pd, const Owner& owner) {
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
  walk<MemoryKey>([&](const MemoryKey& key, const Owner& owner) {
    if (key.kind() >= MemoryKey::Kind::kWindowType1) return;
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
  walk<ReceiveQueue>([&](const ReceiveQueue& srq, const Owner&) { ++users[srq.setup().cq.get()]; });
  walk<QueuePair>([&](const QueuePair& qp, const Owner&) {
    ++users[qp.setup().send_cq.get()];
    ++users[qp.setup().receive_cq.get()];
  });
  Entries entries;
  walk<CompletionQueue>([&](const CompletionQueue& cq, const Owner& owner) {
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
  walk<QueuePair>([&](const QueuePair& qp, const Owner&) {
    const auto& receives = qp.setup().receives;
    if (receives && receives->setup().shared) users[receives.get()].insert(value_of(qp.number()));
  });
  Entries entries;
  walk<ReceiveQueue>([&](const ReceiveQueue& srq, const Owner& owner) {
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
  walk<QueuePair>([&](const QueuePair& qp, const Owner& owner) {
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
  // An id does not record its user, so it is the viewer's if its process has a context that is.
  std::set<pid_t> processes;
  for (const auto& [number, pid] : contexts_) processes.insert(pid);
  Entries entries;
  WalkPlace place;
  const auto describe = [&](const CmId::Summary& id) {
    if (!viewer_.client.is_operator && !processes.contains(id.pid)) return;
    Attributes& entry = entries[place.owner] = owned_by(id.pid);
    entry.u32(RDMA_NLDEV_ATTR_RES_CM_IDN, place.owner)
        .u32(RDMA_NLDEV_ATTR_PORT_INDEX, abi::kPortNumber)
        .u32(RDMA_NLDEV_ATTR_RES_PS, id.port_space)
        .u8(RDMA_NLDEV_ATTR_RES_STATE, static_cast<uint8_t>(id.id_state));
    if (id.qp != wire::Qpn{}) {
      entry.u32(RDMA_NLDEV_ATTR_RES_LQPN, value_of(id.qp))
          .u8(RDMA_NLDEV_ATTR_RES_TYPE, kQpTypes.at(static_cast<size_t>(id.transport)));
    }
    add_address(entry, RDMA_NLDEV_ATTR_RES_SRC_ADDR, id.source);
    add_address(entry, RDMA_NLDEV_ATTR_RES_DST_ADDR, id.destination);
  };
  while (!control_.call([&] { return walk_cm_ids(adapter_, place, describe); })) {
  }
  return entries;
}

}  // namespace urnic::ctrl::netlink
