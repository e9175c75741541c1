// Flow rules and their counters. The daemon reads the specs; the shim only gathers them.

#include <cstring>

#include "provider/verbs/context.h"

namespace urnic::provider {
namespace {

struct Flow : ibv_flow {
  LiveObject live{"flow"};
};

struct Counters : ibv_counters {
  abi::Handle handle = 0;
  std::mutex mutex;
  std::vector<ibv_counter_attach_attr> points;
  LiveObject live{"counter set"};

  abi::ReadCounters::Reply read() {
    return Context::of(context).connection().call(abi::ReadCounters{handle});
  }
};

/// The daemon knows a counters object by its handle, which takes the pointer's place.
void name_counters(const Context& context, uint8_t* spec) {
  uint8_t* field = spec + offsetof(ibv_flow_spec_counter_action, counters);
  ibv_flow_spec_counter_action action{};
  std::memcpy(&action, spec, sizeof(action));
  const uintptr_t handle = handle_in(context, static_cast<Counters*>(action.counters));
  std::memcpy(field, &handle, sizeof(handle));
}

/// As in the stock library, each spec's own size leads to the next, and `size` in `flow` is
/// ignored.
abi::CreateFlow gather(const ibv_qp& qp, const ibv_flow_attr& flow) {
  abi::CreateFlow command{.qp = qp.handle};
  const auto* start = reinterpret_cast<const uint8_t*>(&flow);
  uint8_t* copy = command.attr_and_specs.data();
  size_t size = sizeof(flow);
  std::memcpy(copy, start, size);
  for (unsigned i = 0; i < flow.num_of_specs; ++i) {
    ibv_flow_spec_action_drop header{};  // The shortest spec is a header alone.
    std::memcpy(&header, start + size, sizeof(header.type) + sizeof(header.size));
    if (header.size < sizeof(header) || header.size > command.attr_and_specs.size() - size) {
      throw abi::Error(EINVAL, "flow spec " + std::to_string(i) + " has an impossible size of " +
                                   std::to_string(header.size));
    }
    std::memcpy(copy + size, start + size, header.size);
    if (header.type == IBV_FLOW_SPEC_ACTION_COUNT &&
        header.size >= sizeof(ibv_flow_spec_counter_action)) {
      name_counters(Context::of(qp.context), copy + size);
    }
    size += header.size;
  }
  command.size = size;
  return command;
}

ibv_flow* create_flow(ibv_qp* qp, ibv_flow_attr* flow) {
  return object_or_null("create_flow", [&] {
    return new Flow{
        {0, qp->context, Context::of(qp->context).connection().call(gather(*qp, *flow)).handle}};
  });
}

int destroy_flow(ibv_flow* flow) {
  return Context::of(flow->context).destroy("destroy_flow", flow->handle, [&] {
    delete static_cast<Flow*>(flow);
  });
}

ibv_counters* create_counters(ibv_context* context, ibv_counters_init_attr* attributes) {
  return object_or_null("create_counters", [&] {
    check_mask("comp_mask", attributes->comp_mask, 0, EOPNOTSUPP);
    return new Counters{{context},
                        Context::of(context).connection().call(abi::CreateCounters{}).handle};
  });
}

int destroy_counters(ibv_counters* counters) {
  auto* own = static_cast<Counters*>(counters);
  return Context::of(own->context).destroy("destroy_counters", own->handle, [&] { delete own; });
}

int attach_counters_point(ibv_counters* counters, ibv_counter_attach_attr* point, ibv_flow* flow) {
  return errno_of("attach_counters_point_flow", [&] {
    check_mask("comp_mask", point->comp_mask, 0, EOPNOTSUPP);
    if (flow != nullptr || point->counter_desc > IBV_COUNTER_BYTES) {
      throw abi::Error(EOPNOTSUPP,
                       "a point counts packets or bytes, and is attached with a null flow");
    }
    auto& own = *static_cast<Counters*>(counters);
    if (own.read().flows != 0)
      throw abi::Error(EBUSY, "attach the points before creating the flow");
    const std::scoped_lock lock(own.mutex);
    own.points.push_back(*point);
  });
}

int read_counters(ibv_counters* counters, uint64_t* values, uint32_t count, uint32_t flags) {
  return errno_of("read_counters", [&] {
    check_mask("flags", flags, IBV_READ_COUNTERS_ATTR_PREFER_CACHED);
    auto& own = *static_cast<Counters*>(counters);
    const abi::ReadCounters::Reply sums = own.read();
    if (sums.ever_bound == 0)
      throw abi::Error(EINVAL, "no flow has been created with these counters");
    std::fill_n(values, count, 0);
    const std::scoped_lock lock(own.mutex);
    for (const ibv_counter_attach_attr& point : own.points) {
      if (point.index >= count) continue;
      values[point.index] += point.counter_desc == IBV_COUNTER_PACKETS ? sums.packets : sums.bytes;
    }
  });
}

}  // namespace

void install_flow_verbs(verbs_context& verbs) {
  verbs.ibv_create_flow = create_flow;
  verbs.ibv_destroy_flow = destroy_flow;
  verbs.create_counters = create_counters;
  verbs.destroy_counters = destroy_counters;
  verbs.attach_counters_point_flow = attach_counters_point;
  verbs.read_counters = read_counters;
}

}  // namespace urnic::provider
