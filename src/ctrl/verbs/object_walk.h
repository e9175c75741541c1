// Walks over a device's objects in slices. There can be millions, and an lcore reads its own queues
// between two of its passes, so a connection's thread asks for one slice at a time.
//
// Each function here runs under the control lock, takes one slice, and says whether the walk has
// ended.
#pragma once

#include "ctrl/rdmacm/cm_id.h"
#include "ctrl/verbs/context.h"

namespace urnic::ctrl {

inline constexpr size_t kSliceObjects = 64;

/// Where a walk stands on one device. It names what was seen last, which may since have gone.
struct WalkPlace {
  uint64_t owner = 0;  ///< the number of a context, or of an rdma_cm id
  abi::Handle object = 0;
};

/// Calls `visit(object, context)` for the objects of that type, in the contexts whose numbers
/// `includes` accepts. During the call, `place` names the object.
template <typename Object>
bool walk_objects(Adapter& adapter, WalkPlace& place, const auto& includes, const auto& visit) {
  size_t budget = kSliceObjects;
  const auto& contexts = adapter.contexts();
  for (auto next = contexts.lower_bound(place.owner); next != contexts.end(); ++next) {
    if (next->first != place.owner) place = {next->first};
    // A context with nothing to show takes time too.
    if (budget-- == 0) return false;
    const Context& context = *next->second;
    const auto show = [&](const Object& object) { visit(object, context); };
    if (includes(next->first) && !context.survey<Object>(place.object, budget, show)) return false;
  }
  return true;
}

/// Calls `visit(summary)` for the rdma_cm ids on the device. During the call, `place` names the id.
bool walk_cm_ids(Adapter& adapter, WalkPlace& place, const auto& visit) {
  if (adapter.cm_host() == nullptr) return true;
  size_t budget = kSliceObjects;
  const auto& ids = adapter.cm_host()->ids();
  for (auto next = ids.upper_bound(place.owner); next != ids.end(); ++next) {
    if (budget-- == 0) return false;
    place.owner = next->first;
    if (next->second->is_on(adapter)) visit(next->second->summarize());
  }
  return true;
}

}  // namespace urnic::ctrl
