// The commands for flow rules, their counters, and the work queues that RSS spreads frames over.

#include "config/operator_rules.h"
#include "ctrl/verbs/commands/commands.h"
#include "steering/rss.h"
#include "steering/verbs_rule.h"

namespace urnic::ctrl {
namespace {

using transport::QueuePair;
using transport::ReceiveQueue;

abi::Created create_flow(Context& context, const abi::CreateFlow& command) {
  context.client().require_operator("a flow rule");
  const std::shared_ptr<QueuePair>& target = context.get<QueuePair>(command.qp);
  if (target->type() != IBV_QPT_RAW_PACKET && target->type() != IBV_QPT_UD) {
    throw abi::Error(EINVAL, "flows attach only to raw packet and UD QPs");
  }
  const size_t size = std::min<size_t>(command.size, command.attr_and_specs.size());
  steering::Rule rule =
      steering::rule_from_verbs({command.attr_and_specs.data(), size}, target->number());
  // Zero is the operator. A program in another PID namespace has no pid here.
  rule.owner =
      context.client().process.pid > 0 ? context.client().process.pid : config::kUnknownOwner;
  const auto flow =
      std::make_shared<Flow>(Flow{.counters = context.get_if_any<FlowCounters>(rule.counters)});
  ObjectEntry entry{context.adapter().reserve(Resource::kFlow), flow, target};
  flow->rule =
      context.adapter().with_flows([&](steering::FlowTable& table) { return table.add(rule); });
  if (flow->counters) {
    flow->counters->rules.insert(flow->rule);
    flow->counters->ever_bound = true;
  }
  return context.add(std::move(entry));
}

abi::Created create_counters(Context& context, const abi::CreateCounters& /*command*/) {
  return context.add(
      {context.adapter().reserve(Resource::kCounters), std::make_shared<FlowCounters>()});
}

abi::ReadCounters::Reply read_counters(Context& context, const abi::ReadCounters& command) {
  const FlowCounters& counters = *context.get<FlowCounters>(command.counters);
  steering::Hits sum = counters.of_removed_rules;
  context.adapter().with_flows([&](const steering::FlowTable& table) {
    for (const steering::RuleId id : counters.rules) sum = sum + table.hits(id);
  });
  return {sum.packets, sum.bytes, static_cast<uint32_t>(counters.rules.size()),
          counters.ever_bound ? 1U : 0U};
}

const std::shared_ptr<QueuePair>& work_queue(Context& context, abi::Handle handle) {
  const std::shared_ptr<QueuePair>& queue = context.get<QueuePair>(handle);
  if (queue->setup().send_cq || !queue->setup().receives) {
    throw abi::Error(EINVAL, "a handle names a QP where a work queue is needed");
  }
  return queue;
}

abi::Created create_wq(Context& context, const abi::CreateWq& command) {
  context.client().require_operator("a work queue");
  const auto& pd = context.get<transport::ProtectionDomain>(command.pd);
  ReceiveQueue::Setup receives{
      place_receives(context, command.max_wr, command.max_sge, command.memory), command.cookie, pd};
  QueuePair::Setup setup{
      .type = IBV_QPT_RAW_PACKET,
      .flags = command.strips_vlan != 0 ? uint32_t{IBV_QP_CREATE_CVLAN_STRIPPING} : 0,
      .pd = pd,
      .receive_cq = context.get<transport::CompletionQueue>(command.cq)};
  return context.add_served(
      {context.adapter().reserve(Resource::kQp)}, {command.cq}, [&](transport::Engine& engine) {
        setup.receives = std::make_shared<ReceiveQueue>(engine, std::move(receives));
        return std::make_shared<QueuePair>(engine, std::move(setup));
      });
}

void change_work_queue(QueuePair& queue, const ibv_wq_attr& wanted) {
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
}

abi::Done modify_wq(Context& context, const abi::ModifyWq& command) {
  work_queue(context, command.wq);
  context.change<QueuePair>(
      command.wq, [&](QueuePair& queue) { change_work_queue(queue, command.attributes); });
  return {};
}

abi::Created create_indirection_table(Context& context,
                                      const abi::CreateIndirectionTable& command) {
  abi::check_range("the table's size", command.size, 1, abi::kMaxIndirectionEntries);
  const auto table = std::make_shared<IndirectionTable>();
  for (const abi::Handle handle : std::span(command.wqs).first(command.size)) {
    table->push_back(work_queue(context, handle));
  }
  return context.add({context.adapter().reserve(Resource::kIndirectionTable), table});
}

abi::Created create_rss_qp(Context& context, const abi::CreateRssQp& command) {
  const auto spread = [hash = steering::RssHash(command.key, command.fields),
                       table = context.get<IndirectionTable>(command.table)](
                          const wire::Packet& packet) -> QueuePair& {
    return *(*table)[hash(packet) & (table->size() - 1)];
  };
  QueuePair::Setup setup{.type = IBV_QPT_RAW_PACKET,
                         .pd = context.get<transport::ProtectionDomain>(command.pd),
                         .spread = spread};
  return context.add_served({context.adapter().reserve(Resource::kQp)}, {},
                            [&](transport::Engine& engine) {
                              return std::make_shared<QueuePair>(engine, std::move(setup));
                            });
}

}  // namespace

std::span<const VerbCommand> flow_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<create_flow>("create_flow"),
      command_row<create_counters>("create_counters"),
      command_row<read_counters>("read_counters"),
      command_row<create_wq>("create_wq"),
      command_row<modify_wq>("modify_wq"),
      command_row<create_indirection_table>("create_rwq_ind_table"),
      command_row<create_rss_qp>("create_qp"),
  };
  return kRows;
}

}  // namespace urnic::ctrl
