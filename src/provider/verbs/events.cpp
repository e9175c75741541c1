// Completion channels and asynchronous events. The stock ibv_ack_* calls work on our objects, since
// they touch only the public structures.

#include "provider/verbs/events.h"

#include "provider/verbs/cq.h"

namespace urnic::provider {
namespace {

struct Channel : ibv_comp_channel {
  abi::Handle handle = 0;
  std::optional<PrivateFd> pipe;
};

template <typename Object>
void await_acknowledgements(Object* object, const uint32_t& acknowledged, uint32_t delivered) {
  ::pthread_mutex_lock(&object->mutex);
  while (acknowledged != delivered) ::pthread_cond_wait(&object->cond, &object->mutex);
  ::pthread_mutex_unlock(&object->mutex);
}

/// Blocks unless the program has made `fd` non-blocking. Returns 0 or an errno.
int read_event(int fd, abi::Event& event) {
  const ssize_t size = ::read(fd, &event, sizeof(event));
  if (size == sizeof(event)) return 0;
  return size < 0 ? errno : errno = kDaemonGone;
}

bool takes_flush_event(Cq& cq) {
  return cq.flush_if_orphaned() &&
         cq.ring.record().arming.exchange(abi::Arming::kOff) != abi::Arming::kOff;
}

bool is_failure(ibv_event_type type) {
  switch (type) {
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_WQ_FATAL:
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_PORT_ERR: return true;
    default: return false;
  }
}

}  // namespace

abi::Handle handle_of(const Context& context, const ibv_comp_channel* channel) {
  return handle_in(context, static_cast<const Channel*>(channel));
}

void EventRouter::add(abi::Handle handle, Object object) {
  const std::scoped_lock lock(mutex_);
  targets_.emplace(handle, Target{object});
}

void EventRouter::remove(abi::Handle handle) {
  std::unique_lock lock(mutex_);
  const Target target = targets_.extract(handle).mapped();
  lock.unlock();
  std::visit(
      [&]<typename Type>(Type* object) {
        if constexpr (std::is_same_v<Type, ibv_cq>) {
          await_acknowledgements(object, object->comp_events_completed, target.completion_events);
          await_acknowledgements(object, object->async_events_completed, target.async_events);
        } else {
          await_acknowledgements(object, object->events_completed, target.async_events);
        }
      },
      target.object);
}

ibv_cq* EventRouter::deliver_completion_event(abi::Handle handle) {
  const std::scoped_lock lock(mutex_);
  const auto found = targets_.find(handle);
  if (found == targets_.end()) return nullptr;
  ++found->second.completion_events;
  return std::get<ibv_cq*>(found->second.object);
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
  return std::get<ibv_cq*>(target.object);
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
      std::visit([](void* object) { return static_cast<ibv_cq*>(object); }, found->second.object);
  return true;
}

}  // namespace urnic::provider

using namespace urnic;
using namespace urnic::provider;

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  URNIC_FORWARD(context, ibv_create_comp_channel, context);
  return object_or_null("create_comp_channel", [&] {
    auto channel = std::make_unique<Channel>();
    Connection& connection = Context::of(context).connection();
    std::vector<abi::Fd> received;
    channel->handle = connection.call(abi::CreateChannel{}, {}, &received).handle;
    if (received.empty()) connection.call(abi::Destroy{channel->handle});
    channel->context = context;
    channel->fd = channel->pipe.emplace(take_fd(received, 0)).get();
    return channel.release();
  });
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  URNIC_FORWARD(channel->context, ibv_destroy_comp_channel, channel);
  auto* own = static_cast<Channel*>(channel);
  return Context::of(own->context).destroy("destroy_comp_channel", own->handle, [&] {
    delete own;
  });
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  URNIC_FORWARD(channel->context, ibv_get_cq_event, channel, cq, cq_context);
  EventRouter& events = Context::of(channel->context).events();
  ibv_cq* found = nullptr;
  int error = 0;
  for (abi::Event event{}; found == nullptr && (error = read_event(channel->fd, event)) == 0;) {
    found = events.deliver_completion_event(event.object);
  }
  if (error == kDaemonGone) {
    errno_of("get_cq_event", [&] { found = events.deliver_flush_event(channel); });
  }
  if (found == nullptr) return errno = error, -1;
  *cq = found;
  *cq_context = found->cq_context;
  return 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  URNIC_FORWARD(context, ibv_get_async_event, context, event);
  Context& own = Context::of(context);
  int error = errno_of("get_async_event", [&] { own.connection(); });
  if (error != 0) return -1;
  for (abi::Event raw{}; (error = read_event(context->async_fd, raw)) == 0;) {
    if (!own.events().deliver(raw, *event)) continue;
    if (is_failure(event->event_type)) own.explain();
    return 0;
  }
  if (error != kDaemonGone || !own.events().announce_daemon_gone()) return -1;
  report("IBV_EVENT_DEVICE_FATAL", daemon_gone());
  *event = {.event_type = IBV_EVENT_DEVICE_FATAL};
  return 0;
}
