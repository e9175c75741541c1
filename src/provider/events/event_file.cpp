// Linux removes a destroyed object's events from their queue. A pipe can only be read from its
// head, so here they are dropped as they reach the head. The pipe is then readable exactly when it
// holds an event that can be delivered.

#include "provider/events/event_file.h"

#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>

#include "provider/daemon/connection.h"
#include "provider/daemon/guards.h"
#include "provider/files/descriptor_table.h"

namespace urnic::provider {
namespace {

bool is_empty_pipe(int fd) {
  int bytes = 0;
  return ::syscall(SYS_ioctl, fd, FIONREAD, &bytes) != 0 || bytes == 0;
}

/// Copies the first events of the pipe and leaves them in it. Returns how many there are.
size_t peek_events(int fd, std::span<abi::Event> events) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return 0;
  const abi::Fd read_end(ends[0]);
  const abi::Fd write_end(ends[1]);
  ::tee(fd, write_end.get(), events.size_bytes(), SPLICE_F_NONBLOCK);
  const ssize_t size = unhooked::read(read_end.get(), events.data(), events.size_bytes());
  return std::max<ssize_t>(size, 0) / sizeof(abi::Event);
}

template <typename Description>
size_t copy_description(std::span<uint8_t> bytes, const Description& description) {
  std::memcpy(bytes.data(), &description, sizeof(description));
  return sizeof(description);
}

bool names_an_object(ibv_event_type type) {
  return type != IBV_EVENT_DEVICE_FATAL && type != IBV_EVENT_PORT_ACTIVE &&
         type != IBV_EVENT_PORT_ERR && type != IBV_EVENT_GID_CHANGE;
}

}  // namespace

/// A thread that reads the pipe skips withdrawn events by itself. Nobody else may drop any
/// meanwhile, since the head of the pipe can change at any moment.
class EventFile::Reading {
 public:
  Reading(EventFile& file, int fd) : file_(file), fd_(fd) {
    const std::scoped_lock lock(file_.mutex_);
    ++file_.readers_;
  }
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
  ~Reading() {
    const std::scoped_lock lock(file_.mutex_);
    --file_.readers_;
    file_.drop_withdrawn_events(fd_);
  }

 private:
  EventFile& file_;
  int fd_;
};

int EventFile::take(int fd, const std::function<bool(const abi::Event&)>& deliver) {
  // The events belong to the parent process.
  if (is_inherited()) return errno = EACCES;
  const Reading reading(*this, fd);
  for (abi::Event event{};;) {
    const ssize_t size = unhooked::read(fd, &event, sizeof(event));
    if (size != sizeof(event)) return size < 0 ? errno : errno = kDaemonGone;
    if (deliver(event)) return 0;
  }
}

int EventFile::take_completion_event(int fd, ibv_cq*& cq) {
  return take(fd, [&](const abi::Event& event) {
    cq = router_->deliver_completion_event(event.object);
    return cq != nullptr;
  });
}

int EventFile::take_asynchronous_event(int fd, ibv_async_event& event) {
  return take(fd, [&](const abi::Event& raw) { return router_->deliver(raw, event); });
}

size_t EventFile::read(int fd, std::span<uint8_t> bytes) {
  const bool is_channel = kind_ == Kind::kCompletions;
  if (bytes.size() <
      (is_channel ? sizeof(ib_uverbs_comp_event_desc) : sizeof(ib_uverbs_async_event_desc))) {
    throw abi::Error(EINVAL, "the buffer cannot hold an event");
  }
  ibv_async_event event{};
  const int error =
      is_channel ? take_completion_event(fd, event.element.cq) : take_asynchronous_event(fd, event);
  if (error != 0) throw abi::system_error("no event was read", error);
  const auto object = reinterpret_cast<uintptr_t>(event.element.cq);
  if (is_channel) return copy_description(bytes, ib_uverbs_comp_event_desc{object});
  return copy_description(
      bytes, ib_uverbs_async_event_desc{
                 names_an_object(event.event_type) ? object : uint64_t(event.element.port_num),
                 event.event_type});
}

/// The kernel's event file is an anonymous inode, which has no type.
void EventFile::correct(struct stat& status) const { status.st_mode = S_IRUSR | S_IWUSR; }

bool EventFile::is_behind(int fd) const { return find_file(fd).get() == this; }

void EventFile::close(int fd) const {
  const Uncancellable uncancellable;
  if (is_behind(fd)) ::close(fd);
}

void EventFile::withdraw_events(int fd) {
  const auto file = std::dynamic_pointer_cast<EventFile>(find_file(fd));
  if (!file || file->is_inherited()) return;
  const std::scoped_lock lock(file->mutex_);
  file->may_hold_withdrawn_events_ = true;
  file->drop_withdrawn_events(fd);
}

void EventFile::drop_withdrawn_events(int fd) {
  if (!may_hold_withdrawn_events_ || readers_ != 0) return;
  const KeptErrno kept;
  const Uncancellable uncancellable;
  while (!is_empty_pipe(fd)) {
    std::array<abi::Event, 64> head{};
    const std::span events(head.data(), peek_events(fd, head));
    const auto first_kept = std::ranges::find_if(
        events, [&](const abi::Event& event) { return router_->can_deliver(event); });
    const std::span withdrawn(events.begin(), first_kept);
    if (withdrawn.empty()) return;
    unhooked::read(fd, head.data(), withdrawn.size_bytes());
  }
  may_hold_withdrawn_events_ = false;
}

}  // namespace urnic::provider
