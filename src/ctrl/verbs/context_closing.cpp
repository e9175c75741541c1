// How a context's objects end: one at a time on command, or all of them when the connection ends.

#include "ctrl/verbs/context.h"
#include "ctrl/verbs/writes_in_order.h"

namespace urnic::ctrl {
namespace {

using transport::MemoryKey;
using transport::QueuePair;

template <typename... Types>
bool is_any_of(const ObjectEntry& entry) {
  return ((entry.find<Types>() != nullptr) || ...);
}

bool is_rss_qp(const ObjectEntry& entry) {
  const auto* qp = entry.find<QueuePair>();
  return qp != nullptr && qp->setup().spread;
}

bool is_plain_region(const ObjectEntry& entry) {
  const auto* key = entry.find<MemoryKey>();
  return key != nullptr && key->kind() == MemoryKey::Kind::kRegion;
}

/// The check whose late writes may need the object, if any. `own` is that of the context at hand.
std::shared_ptr<transport::ContextCheck> check_that_needs(
    const ObjectEntry& entry, const std::shared_ptr<transport::ContextCheck>& own) {
  if (entry.is_window() || is_any_of<QueuePair, transport::ReceiveQueue>(entry)) return own;
  const auto* region = entry.find<MemoryKey>();
  return region != nullptr && region->reorders_writes() ? region->freed_marks()->check() : nullptr;
}

/// The order in which a context's objects are closed. Each comes before those that it holds, so
/// that a queue's last owner is always its own entry, which lets go of it on its lcore.
constexpr bool (*kClosingOrder[])(const ObjectEntry&) = {
    is_any_of<Flow>,
    is_rss_qp,
    is_any_of<IndirectionTable>,
    is_any_of<QueuePair>,
    is_any_of<transport::ReceiveQueue>,
    is_any_of<transport::CompletionQueue>,
    [](const ObjectEntry& entry) { return entry.is_window(); },
    [](const ObjectEntry& entry) { return !entry.is_shared(); },
    is_plain_region,
};

/// How many objects one call to an lcore ends. It takes about a microsecond for each.
constexpr size_t kEndedAtOnce = 128;
/// How many entries one hold of the control lock looks at.
constexpr size_t kSeenAtOnce = 4096;

}  // namespace

void Context::check_unused(const ObjectEntry& entry) const {
  if (entry.users() == 0) return;
  const auto refuse = [](const std::string& user) {
    throw abi::Error(EBUSY, "it is still used by " + user);
  };
  for (const ContextObjects* member : group_->members) {
    const std::string user = describe_user(member->entries, entry);
    if (user.empty()) continue;
    refuse(user + (member == &objects_ ? "" : " of a context that shares it") +
           "; destroy that first");
  }
  for (const auto& [key, attachment] : attachments) {
    if (attachment.first.get() != entry.find<QueuePair>()) continue;
    refuse("multicast group " + wire::IpAddress{key.second}.to_string() + "; detach it first");
  }
  refuse("another object; destroy that first");
}

void Context::destroy(abi::Handle handle) {
  ObjectEntry& doomed = entry(handle);
  HandleTable& table = *table_with(handle);
  const WritesInOrder in_order(*group_, check_that_needs(doomed, check_));
  auto* key = doomed.find<MemoryKey>();
  if (key != nullptr || doomed.users() != 0) {
    // In one step, so that no window is bound to a region between the two.
    group_->call_apart_from_binds([&] {
      check_unused(doomed);
      if (key != nullptr) key->revoke();
    });
  }
  if (key == nullptr) return end_objects(table, std::array{table.find(handle)});
  retired_.push_back(doomed.as<MemoryKey>());
  table.erase(handle);
}

/// The objects are of one step of kClosingOrder, and those that are served have one lcore.
void Context::end_objects(HandleTable& table, std::span<const HandleTable::iterator> places) {
  const ObjectEntry& first = places.front()->second;
  // A CQ's channel outlives it, since the channel has an entry of its own.
  std::vector<std::pair<dataplane::EventPipe*, abi::Handle>> with_events;
  for (const auto place : places) {
    with_events.emplace_back(events_.get(), place->first);
    if (const auto* cq = place->second.find<transport::CompletionQueue>();
        cq != nullptr && cq->setup().channel.sink) {
      with_events.emplace_back(static_cast<dataplane::EventPipe*>(cq->setup().channel.sink.get()),
                               place->first);
    }
  }
  if (first.set != nullptr) {
    group_->call_on(first.set->lcore.value(), [&] {
      for (const auto place : places) end_queue(place->first, place->second);
    });
  } else if (first.find<Flow>() != nullptr) {
    end_flows(places);
  } else if (first.find<MemoryKey>() != nullptr) {
    group_->call_apart_from_binds([&] {
      for (const auto place : places) place->second.as<MemoryKey>()->revoke();
    });
  }
  for (const auto& [pipe, handle] : with_events) pipe->forget(handle);
  for (const auto place : places) {
    // An lcore may still be reading a key, and unmapping a segment can take long.
    if (is_any_of<MemoryKey, abi::Mapping>(place->second)) {
      std::visit([&](const auto& object) { retired_.push_back(object); }, place->second.object);
    }
    table.erase(place);
  }
}

/// Runs on the queue's lcore.
void Context::end_queue(abi::Handle handle, ObjectEntry& entry) {
  if (entry.doorbell) entry.set->doorbells.release(*entry.doorbell);
  if (entry.find<transport::CompletionQueue>() != nullptr) group_->count_cqs(*entry.set, -1);
  if (auto* qp = entry.find<QueuePair>()) {
    std::erase_if(qp->listeners(), [&](const transport::Notifier& listener) {
      return listener.sink == events_ && listener.handle == handle;
    });
  }
  entry.object = {};
}

void Context::end_flows(std::span<const HandleTable::iterator> places) {
  adapter_.with_flows([&](steering::FlowTable& table) {
    std::vector<steering::RuleId> rules;
    for (const auto place : places) {
      const Flow& flow = *place->second.as<Flow>();
      rules.push_back(flow.rule);
      if (!flow.counters) continue;
      flow.counters->of_removed_rules = flow.counters->of_removed_rules + table.hits(flow.rule);
      flow.counters->rules.erase(flow.rule);
    }
    table.remove(rules);
  });
}

/// No shim watches over the pages any more, so the program may put anything in their place.
void Context::lose_unwatched_pages(std::span<const HandleTable::iterator> places) {
  group_->call_exclusively([&] {
    for (const auto place : places) place->second.as<MemoryKey>()->lose_all_but_lasting();
  });
}

bool Context::close_some() {
  std::erase(device().listeners(), events_);
  attachments.clear();
  HandleTable& table = objects_.entries;
  for (size_t seen = 0; closing_step_ != std::size(kClosingOrder);) {
    const auto is_due = kClosingOrder[closing_step_];
    std::vector<HandleTable::iterator> run;
    auto next = table.upper_bound(closed_up_to_);
    for (; next != table.end() && run.size() < kEndedAtOnce && seen < kSeenAtOnce; ++next, ++seen) {
      if (!is_due(next->second)) continue;
      if (!run.empty() && lcore_of(next->second) != lcore_of(run.front()->second)) break;
      run.push_back(next);
    }
    const bool ends_step = next == table.end();
    const abi::Handle last_seen = ends_step ? 0 : next->first - 1;
    if (!run.empty())
      is_due == is_plain_region ? lose_unwatched_pages(run) : end_objects(table, run);
    closed_up_to_ = last_seen;
    if (ends_step) ++closing_step_;
    if (!ends_step) return false;
  }
  for (const auto& set : objects_.sets) group_->withdraw(*set);
  objects_.sets.clear();
  return true;
}

void Context::close_shared_objects() {
  for (auto& [handle, entry] : objects_.entries) {
    if (entry.find<MemoryKey>() == nullptr) continue;
    entry.as<MemoryKey>()->revoke();
    retired_.push_back(entry.as<MemoryKey>());
  }
  objects_.entries.clear();
}

transport::Retired Context::take_retired() {
  device().tables().take_retired(retired_);
  return std::exchange(retired_, {});
}

}  // namespace urnic::ctrl
