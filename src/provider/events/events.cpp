// Completion channels and asynchronous events. The stock ibv_ack_* calls work on our objects, since
// they touch only the public structures.

#include "provider/files/descriptor_table.h"
#include "provider/verbs/context.h"

namespace urnic::provider {
namespace {

struct Channel : ibv_comp_channel {
  abi::Handle handle = 0;
  std::shared_ptr<EventFile> file;
  LiveObject live{"completion channel"};
};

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
    channel->file = Context::of(context).new_event_file(EventFile::Kind::kCompletions);
    channel->fd = install_file({channel->file, take_fd(received, 0)});
    return channel.release();
  });
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  URNIC_FORWARD(channel->context, ibv_destroy_comp_channel, channel);
  auto* own = static_cast<Channel*>(channel);
  return Context::of(own->context).destroy("destroy_comp_channel", own->handle, [&] {
    own->file->close(own->fd);
    delete own;
  });
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  URNIC_FORWARD(channel->context, ibv_get_cq_event, channel, cq, cq_context);
  EventRouter& events = Context::of(channel->context).events();
  ibv_cq* found = nullptr;
  const int error = static_cast<Channel*>(channel)->file->take_completion_event(channel->fd, found);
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
  EventFile* file = object_or_null("get_async_event", [&] { return &own.async_file(); });
  if (file == nullptr) return -1;
  const int error = file->take_asynchronous_event(context->async_fd, *event);
  if (error == 0) {
    if (is_failure(event->event_type)) own.explain();
    return 0;
  }
  if (error != kDaemonGone || !own.events().announce_daemon_gone()) return -1;
  report("IBV_EVENT_DEVICE_FATAL", daemon_gone());
  *event = {.event_type = IBV_EVENT_DEVICE_FATAL};
  return 0;
}
