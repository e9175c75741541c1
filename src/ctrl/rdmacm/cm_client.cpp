#include "ctrl/rdmacm/cm_client.h"

#include <fcntl.h>
#include <fmt/core.h>

namespace urnic::ctrl {
namespace {

using Reply = abi::CmCommand::Reply;

constexpr uint32_t kMaxNumbers = 65536;
constexpr size_t kMaxChannels = 4096;
/// A shorter backlog would only make clients wait for their next retry.
constexpr uint32_t kLeastBacklog = 1024;

template <typename Response>
Reply reply_with(const Response& response) {
  Reply reply{sizeof(response)};
  static_assert(sizeof(response) <= sizeof(reply.bytes));
  std::memcpy(reply.bytes.data(), &response, sizeof(response));
  return reply;
}

/// An older library's command is shorter, and the shim has filled the rest with zeros.
template <typename Command>
Command read(const abi::CmCommand& command) {
  Command result;
  static_assert(sizeof(result) <= sizeof(command.bytes));
  std::memcpy(&result, command.bytes.data(), sizeof(result));
  return result;
}

SocketAddress address_in(const __kernel_sockaddr_storage& storage, size_t size) {
  return SocketAddress::from_sockaddr(
      wire::bytes_of(storage).first(std::min(size, sizeof(storage))));
}

bool is_request(const rdma_ucm_event_resp& event) {
  return event.event == static_cast<uint32_t>(CmEventType::kConnectRequest);
}

}  // namespace

std::pair<abi::Fd, abi::Fd> make_socket_pair(int type) {
  std::array<int, 2> ends{};
  abi::checked(::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()),
               "cannot create a socket pair");
  return {abi::Fd(ends[0]), abi::Fd(ends[1])};
}

uint32_t CmClient::Numbers::take() {
  if (free_.empty()) {
    if (next_ == kMaxNumbers)
      throw abi::Error(ENOMEM, "a process has at most 65,536 rdma_cm ids, and as many joins");
    return next_++;
  }
  const uint32_t number = free_.back();
  free_.pop_back();
  return number;
}

/// One byte waits in the socket for as long as any event does.
void CmClient::Channel::update_signal() {
  if (std::exchange(is_signalled, !events.empty()) == is_signalled) return;
  char byte = 0;
  if (is_signalled) {
    ::send(own_end.get(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  } else {
    ::recv(program_end.get(), &byte, 1, MSG_DONTWAIT);
  }
}

abi::Fd CmClient::open_channel(abi::Handle handle) {
  if (channels_.size() >= kMaxChannels)
    throw abi::Error(EMFILE, "a process has at most 4,096 rdma_cm channels");
  auto [own_end, program_end] = make_socket_pair(SOCK_STREAM);
  abi::Fd copy(
      abi::checked(::fcntl(program_end.get(), F_DUPFD_CLOEXEC, 0), "cannot pass a channel"));
  channels_.emplace(handle, Channel{std::move(own_end), std::move(program_end)});
  return copy;
}

bool CmClient::close_channel(abi::Handle handle) {
  const auto found = channels_.find(handle);
  if (found == channels_.end()) return false;
  while (!found->second.ids.empty()) destroy_id(*found->second.ids.begin());
  channels_.erase(found);
  return true;
}

CmClient::Id& CmClient::id(uint32_t number) {
  const auto found = ids_.find(number);
  if (found == ids_.end()) throw abi::Error(ENOENT, "there is no such rdma_cm id");
  return found->second;
}

void CmClient::post(const Event& event) {
  Id& owner = id(event.id);
  owner.channel->events.emplace(++last_serial_, event);
  owner.events.insert(last_serial_);
  if (event.group) groups_.at(*event.group).events.insert(last_serial_);
  if (is_request(event.content)) {
    ++owner.waiting_requests;
    id(event.content.id).request = last_serial_;
  }
  owner.channel->update_signal();
}

/// Undoes post().
CmClient::Event CmClient::withdraw(Channel& channel, uint64_t serial) {
  const Event event = channel.events.extract(serial).mapped();
  Id& owner = id(event.id);
  owner.events.erase(serial);
  if (event.group) groups_.at(*event.group).events.erase(serial);
  if (is_request(event.content)) {
    --owner.waiting_requests;
    id(event.content.id).request.reset();
  }
  channel.update_signal();
  return event;
}

uint32_t CmClient::create_id(Channel& channel, uint64_t uid, uint16_t port_space, uint8_t qp_type) {
  // The id learns its number through this, so that none is spent on an id that is refused.
  const auto number = std::make_shared<uint32_t>();
  auto state = std::make_unique<CmId>(host_, pid_, port_space, qp_type,
                                      [this, number](rdma_ucm_event_resp event) {
                                        event.uid = id(*number).uid;
                                        event.id = *number;
                                        if (event.uid != 0) post({event, *number});
                                      });
  *number = id_numbers_.take();
  ids_.emplace(*number, Id{&channel, uid, std::move(state)});
  channel.ids.insert(*number);
  return *number;
}

uint32_t CmClient::destroy_id(uint32_t number) {
  Id& entry = id(number);
  const uint32_t reported = entry.events_reported;
  while (!entry.groups.empty()) leave(*entry.groups.begin());
  if (entry.request) withdraw(*entry.channel, *entry.request);
  while (!entry.events.empty()) {
    const Event event = withdraw(*entry.channel, *entry.events.begin());
    // A listener takes its waiting requests with it.
    if (is_request(event.content)) destroy_id(event.content.id);
  }
  entry.channel->ids.erase(number);
  ids_.erase(number);
  id_numbers_.give_back(number);
  return reported;
}

void CmClient::bind(const rdma_ucm_bind& command) {
  CmId& state = *id(command.id).state;
  // The library binds an empty AF_IB address once, to learn whether it may use the newer commands.
  constexpr size_t kGidOffset = 8;
  const wire::Bytes gid = wire::bytes_of(command.addr).subspan(kGidOffset, sizeof(wire::IpAddress));
  if (command.addr.ss_family == AF_IB && std::ranges::count(gid, 0) == std::ssize(gid)) return;
  state.bind(address_in(command.addr, command.addr_size));
}

void CmClient::listen(const rdma_ucm_listen& command) {
  const uint32_t backlog = std::clamp(command.backlog, kLeastBacklog, kMaxNumbers / 2);
  id(command.id)
      .state->listen([this, number = command.id, backlog](Adapter& adapter,
                                                          const CmHost::Connection& connection,
                                                          const Endpoints& endpoints) {
        Id& listener = id(number);
        if (!listener.state->takes(connection->transport())) return CmHost::Admission::kNoListener;
        if (listener.waiting_requests >= backlog || ids_.size() >= kMaxNumbers)
          return CmHost::Admission::kBusy;
        const uint32_t child = create_id(*listener.channel, 0, listener.state->port_space(), 0);
        rdma_ucm_event_resp event =
            id(child).state->adopt(*listener.state, adapter, connection, endpoints);
        event.uid = listener.uid;
        event.id = child;
        post({event, number});
        return CmHost::Admission::kTaken;
      });
}

rdma_ucm_event_resp CmClient::take_event(Channel& channel) {
  const Event event = withdraw(channel, channel.events.begin()->first);
  ++id(event.id).events_reported;
  if (event.group) ++groups_.at(*event.group).events_reported;
  return event.content;
}

uint32_t CmClient::migrate(uint32_t number, Channel& channel) {
  Id& entry = id(number);
  Channel& old = *entry.channel;
  if (entry.request) throw abi::Error(EINVAL, "the id's request has not been read");
  if (&old == &channel) return entry.events_reported;
  const auto move = [&](uint32_t moved) {
    channel.ids.insert(old.ids.extract(moved));
    id(moved).channel = &channel;
  };
  move(number);
  for (const uint64_t serial : std::set(entry.events)) {
    const Event event = withdraw(old, serial);
    if (is_request(event.content)) move(event.content.id);
    post(event);
  }
  return entry.events_reported;
}

uint32_t CmClient::join(const rdma_ucm_join_mcast& command) {
  abi::check_range("join_flags", command.join_flags, 0, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
  const auto number = std::make_shared<uint32_t>();
  mad::Hold membership = id(command.id)
                             .state->join(address_in(command.addr, command.addr_size),
                                          command.join_flags != RDMA_MC_JOIN_FLAG_FULLMEMBER,
                                          [this, number, uid = command.uid,
                                           owner = command.id](rdma_ucm_event_resp event) {
                                            event.uid = uid;
                                            event.id = *number;
                                            post({event, owner, *number});
                                          });
  *number = group_numbers_.take();
  groups_.emplace(*number, Group{command.id, std::move(membership)});
  id(command.id).groups.insert(*number);
  return *number;
}

uint32_t CmClient::leave(uint32_t number) {
  const auto found = groups_.find(number);
  if (found == groups_.end()) throw abi::Error(ENOENT, "the id has not joined that group");
  Group& group = found->second;
  Id& owner = id(group.id);
  while (!group.events.empty()) withdraw(*owner.channel, *group.events.begin());
  owner.groups.erase(number);
  group_numbers_.give_back(number);
  return groups_.extract(found).mapped().events_reported;
}

Reply CmClient::query(const rdma_ucm_query& command) {
  const CmId& state = *id(command.id).state;
  if (command.option == RDMA_USER_CM_QUERY_ADDR) return reply_with(state.describe_addresses());
  if (command.option == RDMA_USER_CM_QUERY_GID) return reply_with(state.describe_gids());
  if (command.option != RDMA_USER_CM_QUERY_PATH) throw abi::Error(ENOSYS, "unknown rdma_cm query");
  // The path is for management traffic too, is the primary one, and works both ways.
  constexpr uint32_t kPathFlags = 0x01 | 0x02 | 0x08 | 0x20;
  struct {
    uint32_t count;
    uint32_t reserved;
    ib_path_rec_data path;
  } response{state.path() ? 1U : 0U, 0, {kPathFlags}};
  if (state.path())
    std::memcpy(response.path.path_rec, &*state.path(), sizeof(response.path.path_rec));
  return reply_with(response);
}

Reply CmClient::execute(const abi::CmCommand& command) {
  const auto found = channels_.find(command.channel);
  if (found == channels_.end()) throw abi::Error(EBADF, "there is no such rdma_cm channel");
  Channel& channel = found->second;
  switch (command.command) {
    case RDMA_USER_CM_CMD_CREATE_ID: {
      const auto create = read<rdma_ucm_create_id>(command);
      return reply_with(create_id(channel, create.uid, create.ps, create.qp_type));
    }
    case RDMA_USER_CM_CMD_DESTROY_ID:
      return reply_with(destroy_id(read<rdma_ucm_destroy_id>(command).id));
    case RDMA_USER_CM_CMD_MIGRATE_ID:
      return reply_with(migrate(read<rdma_ucm_migrate_id>(command).id, channel));
    case RDMA_USER_CM_CMD_GET_EVENT:
      return channel.events.empty() ? Reply{} : reply_with(take_event(channel));
    case RDMA_USER_CM_CMD_QUERY: return query(read<rdma_ucm_query>(command));
    case RDMA_USER_CM_CMD_JOIN_MCAST: return reply_with(join(read<rdma_ucm_join_mcast>(command)));
    case RDMA_USER_CM_CMD_LEAVE_MCAST:
      return reply_with(leave(read<rdma_ucm_destroy_id>(command).id));
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: {
      const auto ask = read<rdma_ucm_init_qp_attr>(command);
      return reply_with(id(ask.id).state->qp_attributes(ask.qp_state));
    }
    default: advance(command); return {};
  }
}

/// The commands that have no response.
void CmClient::advance(const abi::CmCommand& command) {
  using std::chrono::milliseconds;
  switch (command.command) {
    case RDMA_USER_CM_CMD_BIND: return bind(read<rdma_ucm_bind>(command));
    case RDMA_USER_CM_CMD_LISTEN: return listen(read<rdma_ucm_listen>(command));
    case RDMA_USER_CM_CMD_DISCONNECT:
      return id(read<rdma_ucm_disconnect>(command).id).state->disconnect();
    case RDMA_USER_CM_CMD_RESOLVE_ADDR: {
      const auto ask = read<rdma_ucm_resolve_addr>(command);
      return id(ask.id).state->resolve_address(address_in(ask.src_addr, ask.src_size),
                                               address_in(ask.dst_addr, ask.dst_size),
                                               milliseconds(ask.timeout_ms));
    }
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: {
      const auto ask = read<rdma_ucm_resolve_route>(command);
      return id(ask.id).state->resolve_route(milliseconds(ask.timeout_ms));
    }
    case RDMA_USER_CM_CMD_CONNECT: {
      const auto ask = read<rdma_ucm_connect>(command);
      return id(ask.id).state->connect(ask.conn_param);
    }
    case RDMA_USER_CM_CMD_ACCEPT: {
      const auto ask = read<rdma_ucm_accept>(command);
      id(ask.id).state->accept(ask.conn_param);
      if (ask.conn_param.valid != 0) id(ask.id).uid = ask.uid;
      return;
    }
    case RDMA_USER_CM_CMD_REJECT: {
      const auto ask = read<rdma_ucm_reject>(command);
      return id(ask.id).state->reject(
          ask.reason != 0 ? uint16_t{ask.reason} : uint16_t{mad::cm::kByApplication},
          {ask.private_data, ask.private_data_len});
    }
    case RDMA_USER_CM_CMD_NOTIFY: {
      const auto ask = read<rdma_ucm_notify>(command);
      abi::check_range("the event", ask.event, IBV_EVENT_COMM_EST, IBV_EVENT_COMM_EST);
      return id(ask.id).state->notify_established();
    }
    case RDMA_USER_CM_CMD_SET_OPTION: {
      const auto ask = read<rdma_ucm_set_option>(command);
      if (ask.level != RDMA_OPTION_ID)
        throw abi::Error(ENOSYS, "paths cannot be set; use rdma_resolve_route");
      const wire::Bytes value = wire::bytes_of(command.option_value);
      return id(ask.id).state->set_option(ask.optname,
                                          value.first(std::min<size_t>(ask.optlen, value.size())));
    }
    default:
      throw abi::Error(ENOSYS, fmt::format("rdma_cm command {} is not supported", command.command));
  }
}

}  // namespace urnic::ctrl
