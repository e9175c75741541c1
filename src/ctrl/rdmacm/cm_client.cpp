#include "ctrl/rdmacm/cm_client.h"

#include <fcntl.h>

namespace urnic::ctrl {
namespace {

constexpr uint32_t kMaxNumbers = 65536;
constexpr size_t kMaxChannels = 4096;
/// A shorter backlog would only make clients wait for their next retry.
constexpr uint32_t kLeastBacklog = 1024;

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

/// One byte waits in the socket for as long as any event does. Each event brings a fresh byte, to
/// wake an edge-triggered epoll as the kernel's device would.
void CmClient::Channel::signal_new_event() const {
  char byte = 0;
  ::send(own_end.get(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (events.size() > 1) ::recv(program_end.get(), &byte, 1, MSG_DONTWAIT);
}

void CmClient::Channel::signal_if_empty() const {
  char byte = 0;
  if (events.empty()) ::recv(program_end.get(), &byte, 1, MSG_DONTWAIT);
}

abi::Fd CmClient::open_channel(abi::Handle handle) {
  if (channels_.size() >= kMaxChannels)
    throw abi::Error(EMFILE, "a process has at most 4,096 rdma_cm channels");
  auto [own_end, program_end] = make_socket_pair(SOCK_STREAM);
  // The kernel's device never polls as writable. Nor does a socket whose send buffer is full.
  const int smallest = 1;
  const std::array<char, 2048> filler{};
  ::setsockopt(program_end.get(), SOL_SOCKET, SO_SNDBUF, &smallest, sizeof(smallest));
  ::send(program_end.get(), filler.data(), filler.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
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

CmClient::Channel& CmClient::channel(abi::Handle handle) {
  const auto found = channels_.find(handle);
  if (found == channels_.end()) throw abi::Error(EBADF, "there is no such rdma_cm channel");
  return found->second;
}

CmClient::Id& CmClient::id(uint32_t number) {
  const auto found = ids_.find(number);
  if (found == ids_.end()) throw abi::Error(ENOENT, "there is no such rdma_cm id");
  return found->second;
}

CmClient::Group& CmClient::group(uint32_t number) {
  const auto found = groups_.find(number);
  if (found == groups_.end()) throw abi::Error(ENOENT, "the id has not joined that group");
  return found->second;
}

abi::CmIdStatus CmClient::status_of(uint32_t number) {
  const Id& entry = id(number);
  // A removal that the program has not read yet is still owed to it.
  const bool is_on_device =
      entry.state->device() != nullptr || (entry.state->is_removed() && !entry.events.empty());
  return {is_on_device ? abi::CmIdStatus::kOnDevice : abi::CmIdStatus::kWithoutDevice, number,
          entry.uid, entry.events_reported};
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
  owner.channel->signal_new_event();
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
  channel.signal_if_empty();
  return event;
}

CmClient::Event CmClient::take_event(Channel& channel) {
  const Event event = withdraw(channel, channel.events.begin()->first);
  ++id(event.id).events_reported;
  if (event.group) ++groups_.at(*event.group).events_reported;
  return event;
}

void CmClient::report(uint32_t number, rdma_ucm_event_resp event) {
  const Id& entry = id(number);
  if (entry.state->is_removed()) {
    for (const uint32_t joined : entry.groups) group(joined).membership.reset();
  }
  event.uid = entry.uid;
  event.id = number;
  if (event.uid != 0) post({event, number});
}

uint32_t CmClient::create_id(Channel& channel, uint64_t uid, uint16_t port_space, uint8_t qp_type) {
  // The id learns its number through this, so that none is spent on an id that is refused.
  const auto number = std::make_shared<uint32_t>();
  auto state = std::make_unique<CmId>(
      host_, process_, port_space, qp_type,
      [this, number](const rdma_ucm_event_resp& event) { report(*number, event); });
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

void CmClient::listen(uint32_t number, uint32_t backlog) {
  backlog = std::clamp(backlog, kLeastBacklog, kMaxNumbers / 2);
  id(number).state->listen([this, number, backlog](Adapter& adapter,
                                                   const CmHost::Connection& connection,
                                                   const Endpoints& endpoints) {
    Id& listener = id(number);
    if (!listener.state->takes(connection->transport())) return CmHost::Admission::kRefused;
    if (listener.waiting_requests >= backlog || ids_.size() >= kMaxNumbers)
      return CmHost::Admission::kBusy;
    const uint32_t child = create_id(*listener.channel, 0, listener.state->port_space(), 0);
    rdma_ucm_event_resp event = id(child).state->adopt(adapter, connection, endpoints);
    event.uid = listener.uid;
    event.id = child;
    post({event, number});
    return CmHost::Admission::kTaken;
  });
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

uint32_t CmClient::join(uint32_t id_number, uint64_t uid, const SocketAddress& address,
                        bool send_only) {
  const auto number = std::make_shared<uint32_t>();
  const auto post_for_group = [this, number, uid, id_number](rdma_ucm_event_resp event) {
    event.uid = uid;
    event.id = *number;
    post({event, id_number, *number});
  };
  mad::Hold membership = id(id_number).state->join(address, send_only, post_for_group);
  *number = group_numbers_.take();
  groups_.emplace(*number, Group{id_number, std::move(membership)});
  id(id_number).groups.insert(*number);
  return *number;
}

uint32_t CmClient::leave(uint32_t number) {
  Group& left = group(number);
  Id& owner = id(left.id);
  while (!left.events.empty()) withdraw(*owner.channel, *left.events.begin());
  owner.groups.erase(number);
  group_numbers_.give_back(number);
  return groups_.extract(number).mapped().events_reported;
}

}  // namespace urnic::ctrl
