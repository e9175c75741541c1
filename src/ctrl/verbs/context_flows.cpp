// A context's flow rules, their counters, and the work queues that RSS spreads frames over.

#include <unordered_set>

#include "config/operator_rules.h"
#include "ctrl/verbs/context.h"
#include "steering/rss.h"
#include "steering/verbs_rule.h"

namespace urnic::ctrl {

using transport::QueuePair;
using transport::ReceiveQueue;

struct Context::FlowCounters {
  std::unordered_set<steering::RuleId> rules;
  steering::Hits retired;  ///< of the rules that have gone
  bool ever_bound = false;
};

/// A rule that is in the table for as long as this lives.
class Context::Flow {
 public:
  Flow(steering::FlowTable& table, const steering::Rule& rule,
       std::shared_ptr<FlowCounters> counters)
      : table_(table), id_(table.add(rule)), counters_(std::move(counters)) {
    if (!counters_) return;
    counters_->rules.insert(id_);
    counters_->ever_bound = true;
  }
  Flow(const Flow&) = delete;
  Flow& operator=(const Flow&) = delete;
  ~Flow() {
    if (counters_) {
      const steering::Hits hits = table_.hits(id_);
      counters_->retired.packets += hits.packets;
      counters_->retired.bytes += hits.bytes;
      counters_->rules.erase(id_);
    }
    table_.remove(id_);
  }

 private:
  steering::FlowTable& table_;
  steering::RuleId id_;
  std::shared_ptr<FlowCounters> counters_;
};

abi::Created Context::handle(const abi::CreateFlow& command) {
  client_.require_operator("a flow rule");
  const std::shared_ptr<QueuePair>& target = get<QueuePair>(command.qp);
  if (target->type() != IBV_QPT_RAW_PACKET && target->type() != IBV_QPT_UD) {
    throw abi::Error(EINVAL, "flows attach only to raw packet and UD QPs");
  }
  const size_t size = std::min<size_t>(command.size, command.attr_and_specs.size());
  steering::Rule rule =
      steering::rule_from_verbs({command.attr_and_specs.data(), size}, target->number());
  // Zero is the operator. A program in another PID namespace has no pid here.
  rule.owner = client_.process.pid > 0 ? client_.process.pid : config::kUnknownOwner;
  return add({adapter_.reserve(Resource::kFlow),
              std::make_shared<Flow>(adapter_.device().flows(), rule,
                                     get_if_any<FlowCounters>(rule.counters)),
              target});
}

abi::Created Context::handle(const abi::CreateCounters& /*command*/) {
  return add({adapter_.reserve(Resource::kCounters), std::make_shared<FlowCounters>()});
}

abi::ReadCounters::Reply Context::handle(const abi::ReadCounters& command) {
  const FlowCounters& counters = *get<FlowCounters>(command.counters);
  abi::ReadCounters::Reply sums{counters.retired.packets, counters.retired.bytes,
                                static_cast<uint32_t>(counters.rules.size()),
                                counters.ever_bound ? 1U : 0U};
  for (const steering::RuleId id : counters.rules) {
    const steering::Hits hits = adapter_.device().flows().hits(id);
    sums.packets += hits.packets;
    sums.bytes += hits.bytes;
  }
  return sums;
}

const std::shared_ptr<QueuePair>& Context::work_queue(abi::Handle handle) {
  const std::shared_ptr<QueuePair>& queue = get<QueuePair>(handle);
  if (queue->setup().send_cq || !queue->setup().receives) {
    throw abi::Error(EINVAL, "a handle names a QP where a work queue is needed");
  }
  return queue;
}

abi::Created Context::handle(const abi::CreateWq& command) {
  client_.require_operator("a work queue");
  const auto& pd = get<transport::ProtectionDomain>(command.pd);
  ReceiveQueue::Setup receives{place_receives(command.max_wr, command.max_sge, command.memory),
                               command.cookie, pd};
  const auto queue = std::make_shared<QueuePair>(
      engine(),
      QueuePair::Setup{.type = IBV_QPT_RAW_PACKET,
                       .pd = pd,
                       .receive_cq = get<transport::CompletionQueue>(command.cq),
                       .receives = std::make_shared<ReceiveQueue>(engine(), std::move(receives))});
  queue->strip_vlan(command.strips_vlan != 0);
  return add({adapter_.reserve(Resource::kQp), queue}, value_of(queue->number()));
}

abi::Done Context::handle(const abi::ModifyWq& command) {
  QueuePair& queue = *work_queue(command.wq);
  const ibv_wq_attr& wanted = command.attributes;
  const auto has = [&](ibv_wq_attr_mask bit) { return (wanted.attr_mask & bit) != 0; };
  const ibv_wq_state from = queue.state() == IBV_QPS_RESET ? IBV_WQS_RESET
                            : queue.state() == IBV_QPS_ERR ? IBV_WQS_ERR
                                                           : IBV_WQS_RDY;
  if (has(IBV_WQ_ATTR_CURR_STATE) && wanted.curr_wq_state != from) {
    throw abi::Error(EINVAL, "the work queue is not in curr_wq_state");
  }
  const auto move_to = [&](ibv_qp_state state, uint32_t mask = 0) {
    queue.modify({.qp_state = state, .port_num = abi::kPortNumber}, IBV_QP_STATE | mask);
  };
  if (has(IBV_WQ_ATTR_STATE) && wanted.wq_state != from) {
    switch (wanted.wq_state) {
      case IBV_WQS_RESET: move_to(IBV_QPS_RESET); break;
      case IBV_WQS_ERR: move_to(IBV_QPS_ERR); break;
      case IBV_WQS_RDY:
        move_to(IBV_QPS_INIT, IBV_QP_PORT);
        move_to(IBV_QPS_RTR);
        break;
      default: throw abi::Error(EINVAL, "wq_state must be RESET, RDY or ERR");
    }
  }
  if (has(IBV_WQ_ATTR_FLAGS) && (wanted.flags_mask & IBV_WQ_FLAGS_CVLAN_STRIPPING) != 0) {
    queue.strip_vlan((wanted.flags & IBV_WQ_FLAGS_CVLAN_STRIPPING) != 0);
  }
  return {};
}

abi::Created Context::handle(const abi::CreateIndirectionTable& command) {
  abi::check_range("the table's size", command.size, 1, abi::kMaxIndirectionEntries);
  const auto table = std::make_shared<IndirectionTable>();
  for (const abi::Handle handle : std::span(command.wqs).first(command.size)) {
    table->push_back(work_queue(handle));
  }
  return add({adapter_.reserve(Resource::kIndirectionTable), table});
}

abi::Created Context::handle(const abi::CreateRssQp& command) {
  const auto spread =
      [hash = steering::RssHash(command.key, command.fields),
       table = get<IndirectionTable>(command.table)](const wire::Packet& packet) -> QueuePair& {
    return *(*table)[hash(packet) & (table->size() - 1)];
  };
  const auto created = std::make_shared<QueuePair>(
      engine(), QueuePair::Setup{.type = IBV_QPT_RAW_PACKET,
                                 .pd = get<transport::ProtectionDomain>(command.pd),
                                 .spread = spread});
  return add({adapter_.reserve(Resource::kQp), created}, value_of(created->number()));
}

}  // namespace urnic::ctrl
