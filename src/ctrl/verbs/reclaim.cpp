#include "ctrl/verbs/reclaim.h"

#include "dataplane/memory/mapped_pages.h"

namespace urnic::ctrl {
namespace {

/// A suspended burst keeps what it had looked up, although its lcore goes on ending passes. So this
/// waits for a grace period throughout which none of the group's bursts was suspended.
void wait_for_bursts(ContextGroup* group, dataplane::ControlThread& control,
                     dataplane::Lcores& lcores) {
  for (;;) {
    const uint64_t takeovers = lcores.takeovers();
    if (group != nullptr && lcores.has_suspended_work() &&
        control.call([&] { return group->has_stalled_copy(); })) {
      std::this_thread::sleep_for(kStallRetry);
      continue;
    }
    lcores.rcu().wait_for_readers();
    if (lcores.takeovers() == takeovers) return;
  }
}

}  // namespace

void reclaim(transport::Retired retired, ContextGroup* group, dataplane::ControlThread& control,
             dataplane::Lcores& lcores) {
  if (!retired.empty()) wait_for_bursts(group, control, lcores);
  retired.clear();
  dataplane::MappedPages::unmap_released();
}

}  // namespace urnic::ctrl
