#include "ctrl/verbs/session.h"

#include "ctrl/explain/explainer.h"
#include "ctrl/verbs/exported_groups.h"
#include "ctrl/verbs/reclaim.h"

namespace urnic::ctrl {

Session::RetiredCollector::~RetiredCollector() {
  if (!session.open_context) return;
  std::ranges::move(session.open_context->take_retired(), std::back_inserter(session.retired_));
}

Session::~Session() {
  if (!open_context && !management) return;
  liveness.reset();
  while (open_context && !locked([&] { return open_context->close_some(); })) {
  }
  // Its windows may be in use by a stalled copy of another member's.
  reclaim_retired();
  services.control.call([&] {
    if (open_context) retired_ = services.groups.close(std::move(open_context));
    // Only now, so that no kept frame lands in pages that the program may have left half moved.
    if (held_group) held_group->release();
    management.reset();
  });
  reclaim_retired();
  if (adapter != nullptr) adapter->explainer().dismiss(reader);
}

Context& Session::context() const {
  if (!open_context) throw abi::Error(EPROTO, "no device is open");
  return *open_context;
}

void Session::reclaim_retired() {
  reclaim(std::exchange(retired_, {}), open_context ? open_context->group().get() : nullptr,
          services.control, services.lcores);
}

void Session::note_refusal(const Adapter* named, std::string line, bool is_minor) const {
  if (services.adapters.empty()) return;
  const Adapter& any = named != nullptr ? *named : *services.adapters.front();
  any.explainer().journal().add({.kind = Journal::Kind::kRefusal,
                                 .device = any.name(),
                                 .names_device = named != nullptr,
                                 .recipient = {.pid = client.process.pid},
                                 .text = std::move(line),
                                 .is_minor = is_minor});
}

}  // namespace urnic::ctrl
