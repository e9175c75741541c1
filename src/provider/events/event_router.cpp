#include "provider/events/event_router.h"

#include "provider/events/event_file.h"
#include "provider/verbs/cq.h"

namespace urnic::provider {
namespace {

template <typename Object>
bool await_acknowledgements(Object* object, const uint32_t& acknowledged, uint32_t delivered) {
  if (observer != nullptr && !observer->await_acknowledgements(acknowledged)) return false;
  ::pthread_mutex_lock(&object->mutex);
  while (acknowledged != delivered) ::pthread_cond_wait(&object->cond, &object->mutex);
  ::pthread_mutex_unlock(&object->mutex);
  return true;
}

ibv_cq* with_completion_event(ibv_cq* cq) {
  if (observer != nullptr)
    observer->delivered(*cq->context, cq->comp_events_completed, "a CQ's completion events");
  return cq;
}

template <typename Object>
void* with_async_event(Object* object) {
  if (observer == nullptr) return object;
  if constexpr (std::is_same_v<Object, ibv_cq>) {
    observer->delivered(*object->context, object->async_events_completed,
                        "a CQ's asynchronous events");
  } else {
    observer->delivered(*object->context, object->events_completed,
                        "a queue's asynchronous events");
  }
  return object;
}

bool takes_flush_event(Cq& cq) {
  return cq.flush_if_daemon_gone() &&
         cq.ring.record().arming.exchange(abi::Arming::kOff) != abi::Arming::kOff;
}

}  // namespace

void EventRouter::add(abi::Handle handle, Object object) {
  const std::scoped_lock lock(mutex_);
  targets_.emplace(handle, Target{object});
}

bool EventRouter::remove(abi::Handle handle) {
  std::unique_lock lock(mutex_);
  const Target target = targets_.extract(handle).mapped();
  lock.unlock();
  return std::visit(
      [&]<typename Type>(Type* object) {
        EventFile::withdraw_events(object->context->async_fd);
        if constexpr (std::is_same_v<Type, ibv_cq>) {
          if (object->channel != nullptr) EventFile::withdraw_events(object->channel->fd);
          const bool has_completion_acknowledgements = await_acknowledgements(
              object, object->comp_events_completed, target.completion_events);
          return await_acknowledgements(object, object->async_events_completed,
                                        target.async_events) &&
                 has_completion_acknowledgements;
        } else {
          return await_acknowledgements(object, object->events_completed, target.async_events);
        }
      },
      target.object);
}

bool EventRouter::can_deliver(const abi::Event& event) {
  const std::scoped_lock lock(mutex_);
  return event.object == 0 || targets_.contains(event.object);
}

ibv_cq* EventRouter::deliver_completion_event(abi::Handle handle) {
  const std::scoped_lock lock(mutex_);
  const auto found = targets_.find(handle);
  if (found == targets_.end()) return nullptr;
  ++found->second.completion_events;
  return with_completion_event(std::get<ibv_cq*>(found->second.object));
}

ibv_cq* EventRouter::deliver_flush_event(const ibv_comp_channel* channel) {
  const std::scoped_lock lock(mutex_);
  std::vector<abi::Handle>& due = flush_events_[channel];
  while (!due.empty() && !targets_.contains(due.back())) due.pop_back();
  if (due.empty()) {
    for (const auto& [handle, target] : targets_) {
      ibv_cq* const* cq = std::get_if<ibv_cq*>(&target.object);
      if (cq != nullptr && (*cq)->channel == channel && takes_flush_event(Cq::of(*cq))) {
        due.push_back(handle);
      }
    }
  }
  if (due.empty()) return nullptr;
  Target& target = targets_.at(due.back());
  due.pop_back();
  ++target.completion_events;
  return with_completion_event(std::get<ibv_cq*>(target.object));
}

bool EventRouter::deliver(const abi::Event& event, ibv_async_event& result) {
  if (event.object == 0) {
    result = {.element = {.port_num = abi::kPortNumber},
              .event_type = static_cast<ibv_event_type>(event.type)};
    return true;
  }
  const std::scoped_lock lock(mutex_);
  const auto found = targets_.find(event.object);
  if (found == targets_.end()) return false;
  ++found->second.async_events;
  const bool is_work_queue = std::holds_alternative<ibv_wq*>(found->second.object);
  result.event_type = is_work_queue ? IBV_EVENT_WQ_FATAL : static_cast<ibv_event_type>(event.type);
  // Every member of the union that names an object is a pointer at its start.
  result.element.cq =
      std::visit([](auto* object) { return static_cast<ibv_cq*>(with_async_event(object)); },
                 found->second.object);
  if (observer != nullptr && result.event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
    observer->reached_last_request(*result.element.qp);
  return true;
}

}  // namespace urnic::provider
