#include "provider/rdmacm/cm_router.h"

#include <poll.h>
#include <pthread.h>
#include <sys/syscall.h>

#include <thread>

#include "abi/cm_commands.h"
#include "provider/daemon/guards.h"
#include "provider/files/emulated_file.h"

namespace urnic::provider {
namespace {

using abi::CmEventType;

/// Sets the kernel's groups apart from the daemon's. The library only hands the number back.
constexpr uint32_t kKernelGroup = 1U << 31;
/// The argument of a marker. The library's own internal events have small ones.
constexpr uint64_t kMarkerArgument = 0x75726e69632d636d;
/// Linux's default limit on a listener's backlog.
constexpr size_t kMaxKeptRequests = 1024;

/// The kernel gives no events for an id whose uid is zero.
uint64_t twin_uid(uint32_t number) { return uint64_t{number} + 1; }

bool has_type(const rdma_ucm_event_resp& event, CmEventType type) {
  return event.event == static_cast<uint32_t>(type);
}

bool is_of_group(const rdma_ucm_event_resp& event) {
  return has_type(event, CmEventType::kMulticastJoin) ||
         has_type(event, CmEventType::kMulticastError);
}

bool is_marker(const rdma_ucm_event_resp& event) {
  return has_type(event, CmEventType::kInternal) &&
         std::memcmp(&event.param, &kMarkerArgument, sizeof(kMarkerArgument)) == 0;
}

/// Nothing for an address that names no device: none at all, the wildcard, or loopback.
std::optional<ibv_gid> gid_in(const sockaddr_storage& address) {
  in6_addr ip{};
  if (address.ss_family == AF_INET) {
    ip.s6_addr16[5] = UINT16_MAX;
    ip.s6_addr32[3] = reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr;
  } else if (address.ss_family == AF_INET6 || address.ss_family == AF_IB) {
    // InfiniBand's socket address has its GID where IPv6's has its address.
    ip = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr;
  }
  const bool is_any_ipv4 =
      IN6_IS_ADDR_V4MAPPED(&ip) && (ip.s6_addr32[3] == 0 || ip.s6_addr[12] == IN_LOOPBACKNET);
  if (is_any_ipv4 || IN6_IS_ADDR_UNSPECIFIED(&ip) || IN6_IS_ADDR_LOOPBACK(&ip)) return std::nullopt;
  return std::bit_cast<ibv_gid>(ip);
}

bool is_wildcard(const sockaddr_storage& address) {
  if (address.ss_family == AF_INET)
    return reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr == INADDR_ANY;
  return IN6_IS_ADDR_UNSPECIFIED(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
}

sockaddr_storage address_in_daemon(CmRouter::Channel& channel, uint32_t number) {
  rdma_ucm_query_addr_resp response{};
  const CmRequest query(
      RDMA_USER_CM_CMD_QUERY,
      rdma_ucm_query{reinterpret_cast<uintptr_t>(&response), number, RDMA_USER_CM_QUERY_ADDR},
      sizeof(response));
  channel.write_to_daemon(-1, query.bytes());
  return std::bit_cast<sockaddr_storage>(response.src_addr);
}

}  // namespace

std::shared_ptr<CmRouter> CmRouter::of_process() {
  struct Shared {
    std::mutex mutex;
    std::weak_ptr<CmRouter> router;
  };
  // Never destroyed, as a program may open channels from its own exit handlers. A forked child
  // starts afresh if the mutex is held, which is by a thread that it lacks.
  static NeverDestroyed<Shared> shared;
  [[maybe_unused]] static const int watching_forks = ::pthread_atfork(nullptr, nullptr, [] {
    if (!std::unique_lock(shared->mutex, std::try_to_lock)) new (&shared.value) Shared;
  });
  const Uncancellable uncancellable;
  const std::scoped_lock lock(shared->mutex);
  std::shared_ptr<CmRouter> router = shared->router.lock();
  if (!router || router->is_inherited()) shared->router = router = std::make_shared<CmRouter>();
  return router;
}

void CmRouter::write(Channel& channel, int fd, std::span<const uint8_t> bytes) {
  std::optional<CmRequest> request = kernel_ ? CmRequest::parse(bytes) : std::nullopt;
  if (!request) return channel.write_to_daemon(fd, bytes);
  if (request->command() == RDMA_USER_CM_CMD_GET_EVENT) return take_event(channel, fd, *request);

  const std::scoped_lock lock(mutex_);
  if (request->command() == RDMA_USER_CM_CMD_CREATE_ID) return create_id(channel, *request);
  const uint32_t number = request->subject();
  if (request->command() == RDMA_USER_CM_CMD_LEAVE_MCAST) {
    return number >= kKernelGroup && group_owners_.contains(number - kKernelGroup)
               ? leave_kernel_group(channel, *request)
               : channel.write_to_daemon(fd, bytes);
  }
  const auto found = ids_.find(number);
  // The daemon knows the ids of its own requests, and has the errno for one that is unknown.
  if (found == ids_.end()) return channel.write_to_daemon(fd, bytes);
  act_on(number, found->second, channel, *request);
}

void CmRouter::forget(const Channel& channel) {
  if (!kernel_ || is_inherited()) return;
  const std::scoped_lock lock(mutex_);
  for (auto next = ids_.begin(); next != ids_.end();) {
    if (next->second.channel == &channel) destroy_twin(next->second);
    next = next->second.channel == &channel ? ids_.erase(next) : std::next(next);
  }
}

void CmRouter::create_id(Channel& channel, CmRequest& request) {
  channel.write_to_daemon(-1, request.bytes());
  const auto& fields = request.as<rdma_ucm_create_id>();
  ids_[*reinterpret_cast<const uint32_t*>(fields.response)] = {&channel, fields.uid, fields.ps,
                                                               fields.qp_type};
}

void CmRouter::act_on(uint32_t number, Id& id, Channel& channel, CmRequest& request) {
  const uint32_t command = request.command();
  if (command == RDMA_USER_CM_CMD_DESTROY_ID || command == RDMA_USER_CM_CMD_MIGRATE_ID) {
    channel.write_to_daemon(-1, request.bytes());
    request.response<uint32_t>() -= id.skipped_markers;
    id.channel = &channel;
    if (command == RDMA_USER_CM_CMD_MIGRATE_ID) return;
    destroy_twin(id);
    ids_.erase(number);
  } else if (command == abi::kCmWriteEvent && id.is_on_kernel_device && id.uid == 0) {
    throw abi::Error(EINVAL, "the id takes no events until its request is accepted");
  } else if (id.channel != &channel || command == abi::kCmWriteEvent) {
    channel.write_to_daemon(-1, request.bytes());
  } else if (id.is_on_kernel_device) {
    act_in_kernel(number, id, request);
  } else if (!id.twin && is_for_kernel_device(id, request) && make_twin(number, id)) {
    try {
      act_in_kernel(number, id, request);
      id.is_on_kernel_device = true;
    } catch (const abi::Error&) {
      destroy_twin(id);
      throw;
    }
  } else {
    act_in_daemon(number, id, request);
  }
}

void CmRouter::act_in_daemon(uint32_t number, Id& id, CmRequest& request) {
  id.channel->write_to_daemon(-1, request.bytes());
  if (request.command() == RDMA_USER_CM_CMD_SET_OPTION) {
    const auto& fields = request.as<rdma_ucm_set_option>();
    if (fields.level != RDMA_OPTION_ID) return;
    const auto* value = reinterpret_cast<const uint8_t*>(fields.optval);
    std::erase_if(id.options, [&](const Option& option) { return option.name == fields.optname; });
    id.options.push_back({fields.optname, {value, value + fields.optlen}});
    if (id.twin) set_twin_option(id, id.options.back());
  } else if (request.command() == RDMA_USER_CM_CMD_LISTEN && !id.twin) {
    try {
      if (make_twin(number, id)) act_in_kernel(number, id, request);
    } catch (const abi::Error&) {
      // The kernel's port may be another job's. That must not stop this one on its own devices.
      destroy_twin(id);
    }
  }
}

void CmRouter::act_in_kernel(uint32_t number, Id& id, CmRequest request) {
  request.subject() = *id.twin;
  switch (request.command()) {
    case RDMA_USER_CM_CMD_ACCEPT: {
      auto& fields = request.as<rdma_ucm_accept>();
      const uint64_t uid = std::exchange(fields.uid, twin_uid(number));
      kernel_->execute(request);
      if (fields.conn_param.valid != 0) id.uid = uid;
      return;
    }
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
    case RDMA_USER_CM_CMD_JOIN_MCAST: {
      // Both forms start with the response and the uid.
      const uint64_t uid = std::exchange(request.as<rdma_ucm_join_mcast>().uid, twin_uid(number));
      kernel_->execute(request);
      uint32_t& group = request.response<uint32_t>();
      id.groups[group] = {uid};
      group_owners_[group] = number;
      group += kKernelGroup;
      return;
    }
    default: kernel_->execute(request);
  }
}

void CmRouter::leave_kernel_group(const Channel& channel, CmRequest& request) {
  const uint32_t group = request.subject() -= kKernelGroup;
  Id& id = ids_.at(group_owners_.at(group));
  if (id.channel != &channel) throw abi::Error(EINVAL, "the group is of another channel");
  kernel_->execute(request);
  group_owners_.erase(group);
  request.response<uint32_t>() = id.groups.extract(group).mapped().events_reported;
  for (std::optional<rdma_ucm_event_resp>& event : id.events) {
    if (event && is_of_group(*event) && event->id == group) event.reset();
  }
}

/// A source address decides by which device has it. Otherwise the daemon's routes come first, then
/// the kernel's, and last the daemon's default route.
bool CmRouter::is_for_kernel_device(const Id& id, CmRequest& request) const {
  const auto [source, destination] = request.addresses();
  if (const std::optional<ibv_gid> gid = gid_in(source)) {
    return id.channel->daemon().call(abi::MatchAddress{*gid}).is_own == 0 &&
           kernel_->has_address(source);
  }
  const std::optional<ibv_gid> gid = gid_in(destination);
  if (!gid) return false;
  const abi::MatchAddress::Reply match = id.channel->daemon().call(abi::MatchAddress{*gid});
  return match.is_own == 0 && (kernel_->has_address(destination) ||
                               (match.has_route == 0 && kernel_->reaches(destination)));
}

bool CmRouter::make_twin(uint32_t number, Id& id) {
  const sockaddr_storage bound = address_in_daemon(*id.channel, number);
  if (!is_wildcard(bound)) return false;
  id.twin = kernel_->create_id(twin_uid(number), id.port_space, id.qp_type);
  ++twins_;
  try {
    for (const Option& option : id.options) set_twin_option(id, option);
    if (bound.ss_family != AF_UNSPEC) kernel_->bind(*id.twin, bound);
    // The thread inherits the mask, and so takes none of the program's signals.
    const SignalsHeld held;
    if (!is_watching_) std::thread([self = shared_from_this()] { self->watch_kernel(); }).detach();
    is_watching_ = true;
  } catch (const std::exception&) {
    destroy_twin(id);
    throw;
  }
  return true;
}

void CmRouter::destroy_twin(Id& id) {
  if (!id.twin) return;
  kernel_->destroy_id(*std::exchange(id.twin, std::nullopt));
  --twins_;
  for (const auto& [group, unused] : id.groups) group_owners_.erase(group);
  for (const std::optional<rdma_ucm_event_resp>& event : id.events) {
    if (event && has_type(*event, CmEventType::kConnectRequest)) kernel_->destroy_id(event->id);
  }
}

void CmRouter::set_twin_option(const Id& id, const Option& option) const {
  kernel_->execute({RDMA_USER_CM_CMD_SET_OPTION,
                    rdma_ucm_set_option{reinterpret_cast<uintptr_t>(option.value.data()), *id.twin,
                                        RDMA_OPTION_ID, option.name,
                                        static_cast<uint32_t>(option.value.size())}});
}

void CmRouter::watch_kernel() {
  for (bool goes_on = true; goes_on;) {
    // The timeout is only for noticing that the last twin has gone. Not poll(), which librspreload
    // replaces.
    pollfd watched{.fd = kernel_->file().get(), .events = POLLIN};
    timespec limit{.tv_sec = 1};
    ::syscall(SYS_ppoll, &watched, 1, &limit, nullptr, 0);
    const std::scoped_lock lock(mutex_);
    const int error = errno_of("read", [&] {
      if (const std::optional<rdma_ucm_event_resp> event = kernel_->take_event())
        keep_event(*event);
    });
    goes_on = is_watching_ = error == 0 && twins_ != 0;
  }
}

void CmRouter::keep_event(const rdma_ucm_event_resp& event) {
  const auto number = static_cast<uint32_t>(event.uid - twin_uid(0));
  Id& id = ids_.at(number);
  if (has_type(event, CmEventType::kConnectRequest) && id.events.size() >= kMaxKeptRequests)
    return kernel_->destroy_id(event.id);
  abi::CmWriteEvent marker{.id = number, .event = static_cast<uint32_t>(CmEventType::kInternal)};
  marker.argument = kMarkerArgument;
  id.events.emplace_back(event);
  id.channel->write_to_daemon(-1, CmRequest(abi::kCmWriteEvent, marker).bytes());
}

void CmRouter::take_event(Channel& channel, int fd, CmRequest& request) {
  auto* const response = reinterpret_cast<uint8_t*>(request.as<rdma_ucm_get_event>().response);
  if (response == nullptr || request.response_bytes() < abi::kShortestCmEvent)
    return channel.write_to_daemon(fd, request.bytes());
  rdma_ucm_event_resp event{};
  const CmRequest get_event(RDMA_USER_CM_CMD_GET_EVENT,
                            rdma_ucm_get_event{reinterpret_cast<uintptr_t>(&event)}, sizeof(event));
  for (std::array<uint8_t, 1> signal{};;) {
    // A marker must be taken and replaced in one step, or its id could be destroyed in between.
    // So the wait is outside the lock, and the daemon is asked only when it will answer at once.
    if (unhooked::recv(fd, signal, MSG_PEEK) < 0 && errno != ECONNRESET)
      throw abi::system_error("nothing has arrived");
    const std::scoped_lock lock(mutex_);
    const Uncancellable uncancellable;
    if (unhooked::recv(fd, signal, MSG_PEEK | MSG_DONTWAIT) < 0 && errno == EAGAIN) continue;
    channel.write_to_daemon(fd, get_event.bytes());
    if (translate(event)) break;
  }
  std::memcpy(response, &event, std::min(sizeof(event), request.response_bytes()));
}

bool CmRouter::translate(rdma_ucm_event_resp& event) {
  const auto found = ids_.find(event.id);
  if (found == ids_.end() || is_of_group(event) || has_type(event, CmEventType::kConnectRequest))
    return true;
  Id& id = found->second;
  event.uid = id.uid;
  if (!is_marker(event) || id.events.empty()) return true;

  const std::optional<rdma_ucm_event_resp> kept = id.events.front();
  id.events.pop_front();
  // The marker counts as skipped unless its event is delivered.
  ++id.skipped_markers;
  if (!kept) return false;
  event = *kept;
  event.uid = id.uid;
  if (is_of_group(event)) {
    Group& group = id.groups.at(event.id);
    ++group.events_reported;
    event.uid = group.uid;
    event.id += kKernelGroup;
  } else if (has_type(event, CmEventType::kConnectRequest)) {
    event.id = adopt_request(id, kept->id);
  } else {
    event.id = found->first;
  }
  --id.skipped_markers;
  return true;
}

uint32_t CmRouter::adopt_request(const Id& listener, uint32_t kernel_id) {
  uint32_t number = 0;
  // Any uid but zero lets the daemon post markers.
  CmRequest create(RDMA_USER_CM_CMD_CREATE_ID,
                   rdma_ucm_create_id{1, reinterpret_cast<uintptr_t>(&number), listener.port_space,
                                      listener.qp_type},
                   sizeof(number));
  try {
    create_id(*listener.channel, create);
  } catch (const std::exception&) {
    kernel_->destroy_id(kernel_id);
    throw;
  }
  Id& id = ids_.at(number);
  id.uid = 0;
  id.twin = kernel_id;
  id.is_on_kernel_device = true;
  ++twins_;
  return number;
}

}  // namespace urnic::provider
