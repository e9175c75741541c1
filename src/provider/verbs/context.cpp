#include "provider/verbs/context.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <cstring>

#include "provider/daemon/guards.h"
#include "provider/explain/process_lines.h"
#include "provider/files/descriptor_table.h"

namespace urnic::provider {

Attachment::Attachment(const ibv_device& device, const std::string& socket_path,
                       std::shared_ptr<EventFile> async_file)
    : connection(socket_path), async_file(std::move(async_file)) {
  const abi::Fd page_file = make_shared_file(connection, sizeof(abi::DoorbellPage));

  const MemoryOffer memory = offer_memory(connection, guard);
  abi::Open command{.probe = memory.probe, .verbosity = verbosity()};
  std::memcpy(command.device.data(), device.name, command.device.size());
  const std::array fds{page_file.get(), memory.file.get()};
  std::vector<abi::Fd> received;
  const auto reply = connection.call(command, std::span(fds).first(memory.file ? 2 : 1), &received);
  if (reply.maps_pages != 0) regions.enable_sharing();
  if (reply.serves_one_run != 0) expect_daemon_to_stop();
  keeps_fabric_time = reply.keeps_fabric_time != 0;
  doorbells.set_first(page_file, take_fd(received, 0));
  async_fd = install_file({this->async_file, take_fd(received, 1)});
}

Attachment::~Attachment() {
  async_file->close(async_fd);
  if (connection.is_inherited()) return;
  // The daemon closes its end once it has freed everything, and so has stopped touching our memory.
  ::shutdown(connection.fd(), SHUT_WR);
  char unused = 0;
  TEMP_FAILURE_RETRY(::syscall(SYS_read, connection.fd(), &unused, 1));
}

Context::Context(ibv_device* device, std::string socket_path, int imported_fd)
    : verbs_context{}, socket_path_(std::move(socket_path)) {
  sz = sizeof(verbs_context);
  context.device = device;
  context.num_comp_vectors = 1;
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  attachment(imported_fd);
  for (const auto install :
       {install_cq_verbs, install_device_memory_verbs, install_domain_verbs, install_flow_verbs,
        install_poll_verbs, install_post_verbs, install_qp_verbs, install_query_verbs,
        install_region_verbs, install_rss_verbs, install_srq_verbs}) {
    install(*this);
  }
  if (observer != nullptr) observer->opened(*this);
}

Attachment& Context::attachment(int imported_fd) {
  const std::scoped_lock lock(attaching_);
  if (!attachment_ || attachment_->connection.is_inherited()) {
    auto fresh = std::make_unique<Attachment>(*context.device, socket_path_,
                                              new_event_file(EventFile::Kind::kAsynchronous));
    command_fd_ = std::make_unique<CommandFd>(fresh->connection, imported_fd);
    if (observer != nullptr) observer->attached(*this, fresh->connection);
    attachment_ = std::move(fresh);
    is_daemon_gone_ = false;
    context.cmd_fd = command_fd_->get();
    context.async_fd = attachment_->async_fd;
  }
  return *attachment_;
}

int Context::destroy_in_daemon(const char* verb, abi::Handle handle) {
  try {
    connection().call(abi::Destroy{handle});
    return 0;
  } catch (const abi::Error& error) {
    return error.code() != EBUSY && generation_.is_inherited() ? error.code() : report(verb, error);
  } catch (const std::exception& error) {
    return report(verb, error);
  }
}

void Context::prepare_doorbell(const abi::Created& qp) {
  try {
    attachment().doorbells.prepare(connection(), qp.doorbell);
  } catch (const abi::Error&) {
    connection().call(abi::Destroy{qp.handle});
    throw;
  }
}

std::optional<uint64_t> Context::fabric_time() const {
  if (!attachment_->keeps_fabric_time || attachment_->connection.is_inherited())
    return std::nullopt;
  abi::QueryClock::Reply reply{};
  if (attachment_->connection.try_call(abi::QueryClock{}, reply).error != 0) return std::nullopt;
  return reply.nanoseconds;
}

bool Context::is_daemon_gone() {
  if (attachment_->connection.is_inherited() || !is_daemon_leaving()) return false;
  if (is_daemon_gone_) return true;
  // The liveness word is one thread's, and an lcore may outlast it. The pipe of events closes only
  // with the last queue, or the last thread. Not poll(), which is a cancellation point.
  pollfd watched{.fd = context.async_fd};
  timespec timeout{.tv_sec = 1};
  if (attachment_->async_file->is_behind(watched.fd) &&
      ::syscall(SYS_ppoll, &watched, 1, &timeout, nullptr, 0) <= 0) {
    return false;
  }
  const KeptErrno kept;
  report("IBV_EVENT_DEVICE_FATAL", daemon_gone());
  return is_daemon_gone_ = true;
}

}  // namespace urnic::provider
