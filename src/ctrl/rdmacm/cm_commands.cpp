// The commands that librdmacm writes to the kernel's device. Each makes the checks that Linux
// makes, in Linux's order, so that a command with several faults gets the same errno.

#include <fmt/format.h>

#include "ctrl/rdmacm/cm_client.h"

namespace urnic::ctrl {
namespace {

static_assert(offsetof(rdma_ucm_event_resp, reserved) == abi::kShortestCmEvent);
static_assert(sizeof(ib_path_rec_data) == sizeof(abi::CmCommand::option_value));

/// The address in a command's field, whose family must be one that fits there.
template <typename Field>
SocketAddress address_in(const Field& field, const char* name) {
  const wire::Bytes bytes = wire::bytes_of(field);
  sa_family_t family = 0;
  std::memcpy(&family, bytes.data(), sizeof(family));
  const size_t size = SocketAddress::size_of(family);
  if (size == 0 || size > sizeof(field))
    throw abi::Error(
        EINVAL, fmt::format("{} is of family {}, which this command does not take", name, family));
  return SocketAddress::from_sockaddr(bytes);
}

/// The same, where the command also gives the address's size.
SocketAddress address_in(const __kernel_sockaddr_storage& field, size_t size, const char* name) {
  const SocketAddress address = address_in(field, name);
  if (size == SocketAddress::size_of(address.family)) return address;
  throw abi::Error(EINVAL, fmt::format("{} has {} bytes, and its family needs {}", name, size,
                                       SocketAddress::size_of(address.family)));
}

void check_reserved(uint32_t field) {
  if (field != 0) throw abi::Error(EINVAL, "a reserved field of the rdma_cm command is not zero");
}

}  // namespace

/// One command being carried out.
class CmClient::Call {
 public:
  Call(CmClient& client, const abi::CmCommand& command)
      : client_(client), command_(command), channel_(client.channel(command.channel)) {}

  abi::CmCommand::Reply run() {
    dispatch();
    if (subject_) reply_.status = client_.status_of(*subject_);
    return reply_;
  }

 private:
  void dispatch() {
    switch (command_.command) {
      case RDMA_USER_CM_CMD_CREATE_ID: return create_id();
      case RDMA_USER_CM_CMD_DESTROY_ID: return destroy_id();
      case RDMA_USER_CM_CMD_MIGRATE_ID: return migrate_id();
      case RDMA_USER_CM_CMD_GET_EVENT: return get_event();
      case abi::kCmWriteEvent: return write_event();
      case RDMA_USER_CM_CMD_SET_OPTION: return set_option();
      case RDMA_USER_CM_CMD_BIND_IP: return bind_ip();
      case RDMA_USER_CM_CMD_BIND: return bind();
      case RDMA_USER_CM_CMD_RESOLVE_IP: return resolve_ip();
      case RDMA_USER_CM_CMD_RESOLVE_ADDR: return resolve_address();
      case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return resolve_route();
      case abi::kCmResolveIbService: return state(read<uint32_t>()).resolve_service();
      case RDMA_USER_CM_CMD_QUERY_ROUTE: return query_route();
      case RDMA_USER_CM_CMD_QUERY: return query();
      case RDMA_USER_CM_CMD_INIT_QP_ATTR: return query_qp_attributes();
      case RDMA_USER_CM_CMD_LISTEN: return listen();
      case RDMA_USER_CM_CMD_CONNECT: return connect();
      case RDMA_USER_CM_CMD_ACCEPT: return accept();
      case RDMA_USER_CM_CMD_REJECT: return reject();
      case RDMA_USER_CM_CMD_DISCONNECT: return state(read<rdma_ucm_disconnect>().id).disconnect();
      case RDMA_USER_CM_CMD_NOTIFY: return notify();
      case RDMA_USER_CM_CMD_JOIN_IP_MCAST: return join_ip();
      case RDMA_USER_CM_CMD_JOIN_MCAST: return join();
      case RDMA_USER_CM_CMD_LEAVE_MCAST: return leave();
      case RDMA_USER_CM_CMD_GET_OPTION:
        throw abi::Error(ENOSYS, "rdma_cm's options cannot be read");
      default:
        throw abi::Error(EINVAL, fmt::format("unknown rdma_cm command {}", command_.command));
    }
  }

  /// If the program wrote less, the shim has filled the rest with zeros.
  template <typename Command>
  [[nodiscard]] Command read() const {
    Command result;
    static_assert(sizeof(result) <= sizeof(command_.bytes));
    std::memcpy(&result, command_.bytes.data(), sizeof(result));
    return result;
  }

  /// CONNECT or ACCEPT, which an older library sends without the ECE field at its end.
  template <typename Command>
  [[nodiscard]] Command read_with_ece() const {
    abi::check_range("the command's length", command_.in, offsetof(Command, ece), UINT16_MAX);
    auto result = read<Command>();
    if (command_.in < sizeof(Command)) result.ece = {};
    return result;
  }

  void need_room(size_t bytes) const {
    if (command_.out >= bytes) return;
    throw abi::Error(
        ENOSPC, fmt::format("the response needs {} bytes, and the command has room for {}", bytes,
                            command_.out));
  }

  void check_pointer() const {
    if (command_.has_null_pointer != 0)
      throw abi::Error(EFAULT, "the rdma_cm command has a null pointer");
  }

  /// Gives no more than `limit` bytes of the response.
  template <typename Response>
  void respond(const Response& response, size_t limit = SIZE_MAX) {
    static_assert(sizeof(response) <= sizeof(reply_.bytes));
    check_pointer();
    reply_.size = std::min(sizeof(response), limit);
    std::memcpy(reply_.bytes.data(), &response, reply_.size);
  }

  /// An id of `owner`, whether or not its device has been removed.
  Id& find(uint32_t number, const Channel& owner) {
    Id& id = client_.id(number);
    if (id.channel != &owner) throw abi::Error(EINVAL, "the rdma_cm id belongs to another channel");
    return id;
  }

  Id& usable(uint32_t number, const Channel& owner) {
    Id& id = find(number, owner);
    if (id.state->is_removed())
      throw abi::Error(ENXIO,
                       "the rdma_cm id's device has been removed, so the id can only be destroyed");
    subject_ = number;
    return id;
  }

  CmId& state(uint32_t number) { return *usable(number, channel_).state; }

  void create_id() {
    need_room(sizeof(rdma_ucm_create_id_resp));
    const auto ask = read<rdma_ucm_create_id>();
    subject_ = client_.create_id(channel_, ask.uid, ask.ps, ask.qp_type);
    if (command_.has_null_pointer != 0) client_.destroy_id(*subject_);
    respond(rdma_ucm_create_id_resp{*subject_});
  }

  void destroy_id() {
    need_room(sizeof(rdma_ucm_destroy_id_resp));
    const uint32_t number = read<rdma_ucm_destroy_id>().id;
    find(number, channel_);
    respond(rdma_ucm_destroy_id_resp{client_.destroy_id(number)});
  }

  void migrate_id() {
    const uint32_t number = read<rdma_ucm_migrate_id>().id;
    usable(number, client_.channel(command_.old_channel));
    respond(rdma_ucm_migrate_resp{client_.migrate(number, channel_)});
  }

  void get_event() {
    need_room(abi::kShortestCmEvent);
    if (channel_.events.empty()) return;
    check_pointer();
    const Event event = client_.take_event(channel_);
    subject_ = event.id;
    respond(event.content, command_.out);
  }

  void write_event() {
    const auto ask = read<abi::CmWriteEvent>();
    const auto type = static_cast<CmEventType>(ask.event);
    if (type != CmEventType::kUser && type != CmEventType::kInternal)
      throw abi::Error(EINVAL, "the only event that a program can write is RDMA_CM_EVENT_USER");
    const uint64_t uid = usable(ask.id, channel_).uid;
    if (uid == 0) throw abi::Error(EINVAL, "an id has no events until it has accepted its request");
    rdma_ucm_event_resp event{uid, ask.id, ask.event, ask.status};
    std::memcpy(&event.param, &ask.argument, sizeof(ask.argument));
    client_.post({event, ask.id});
  }

  void set_option() {
    const auto ask = read<rdma_ucm_set_option>();
    abi::check_range("optlen", ask.optlen, 0, abi::kLongestCmOption);
    CmId& id = state(ask.id);
    if (ask.optlen != 0) check_pointer();
    const wire::Bytes value = command_.option_value;
    if (ask.level == RDMA_OPTION_ID)
      return id.set_option(ask.optname, value.first(std::min<size_t>(ask.optlen, value.size())));
    if (ask.level != RDMA_OPTION_IB || ask.optname != RDMA_OPTION_IB_PATH)
      throw abi::Error(
          ENOSYS, fmt::format("unknown rdma_cm option {} of level {}", ask.optname, ask.level));
    const auto path = std::bit_cast<ib_path_rec_data>(command_.option_value);
    if (ask.optlen % sizeof(path) != 0 || path.flags != abi::kPrimaryPathFlags) {
      throw abi::Error(EINVAL,
                       "RDMA_OPTION_IB_PATH takes an array of ibv_path_data, one of which has "
                       "exactly the flags GMP, PRIMARY and BIDIRECTIONAL");
    }
    id.set_path(std::bit_cast<mad::PathRecord>(path.path_rec));
  }

  void bind_ip() {
    const auto ask = read<rdma_ucm_bind_ip>();
    const SocketAddress address = address_in(ask.addr, "the address");
    state(ask.id).bind(address);
  }

  void bind() {
    const auto ask = read<rdma_ucm_bind>();
    check_reserved(ask.reserved);
    const SocketAddress address = address_in(ask.addr, ask.addr_size, "the address");
    state(ask.id).bind(address);
  }

  void resolve_ip() {
    const auto ask = read<rdma_ucm_resolve_ip>();
    const SocketAddress source = ask.src_addr.sin6_family != AF_UNSPEC
                                     ? address_in(ask.src_addr, "the source")
                                     : SocketAddress{};
    const SocketAddress destination = address_in(ask.dst_addr, "the destination");
    state(ask.id).resolve_address(source, destination, std::chrono::milliseconds(ask.timeout_ms));
  }

  void resolve_address() {
    const auto ask = read<rdma_ucm_resolve_addr>();
    check_reserved(ask.reserved);
    const SocketAddress destination = address_in(ask.dst_addr, ask.dst_size, "the destination");
    // A source counts even if its size is left out.
    const SocketAddress source = ask.src_size != 0
                                     ? address_in(ask.src_addr, ask.src_size, "the source")
                                     : SocketAddress::from_sockaddr(wire::bytes_of(ask.src_addr));
    state(ask.id).resolve_address(source, destination, std::chrono::milliseconds(ask.timeout_ms));
  }

  void resolve_route() {
    const auto ask = read<rdma_ucm_resolve_route>();
    state(ask.id).resolve_route(std::chrono::milliseconds(ask.timeout_ms));
  }

  // An older library has no room for the device's index, which ends these responses.
  void query_route() {
    need_room(offsetof(rdma_ucm_query_route_resp, ibdev_index));
    respond(state(read<rdma_ucm_query>().id).describe_route(), command_.out);
  }

  void query() {
    const auto ask = read<rdma_ucm_query>();
    const CmId& id = state(ask.id);
    switch (ask.option) {
      case RDMA_USER_CM_QUERY_ADDR:
        need_room(offsetof(rdma_ucm_query_addr_resp, ibdev_index));
        return respond(id.describe_addresses(), command_.out);
      case RDMA_USER_CM_QUERY_GID:
        need_room(offsetof(rdma_ucm_query_addr_resp, ibdev_index));
        return respond(id.describe_gids(), command_.out);
      case RDMA_USER_CM_QUERY_PATH: return query_path(id);
      case abi::kCmQueryIbService:
        need_room(2 * sizeof(uint32_t));
        throw abi::Error(ENODATA, "the id has no service records");
      default: throw abi::Error(ENOSYS, fmt::format("unknown rdma_cm query {}", ask.option));
    }
  }

  /// The count comes even if the path does not fit.
  void query_path(const CmId& id) {
    struct Response {
      uint32_t count;
      uint32_t reserved;
      ib_path_rec_data path;
    } response{id.path() ? 1U : 0U, 0, {abi::kPrimaryPathFlags}};
    need_room(offsetof(Response, path));
    if (!id.path() || command_.out < sizeof(response))
      return respond(response, offsetof(Response, path));
    std::memcpy(response.path.path_rec, &*id.path(), sizeof(response.path.path_rec));
    respond(response);
  }

  void query_qp_attributes() {
    need_room(sizeof(ib_uverbs_qp_attr));
    const auto ask = read<rdma_ucm_init_qp_attr>();
    abi::check_range("qp_state", ask.qp_state, IBV_QPS_RESET, IBV_QPS_ERR);
    respond(state(ask.id).qp_attributes(ask.qp_state));
  }

  void listen() {
    const auto ask = read<rdma_ucm_listen>();
    usable(ask.id, channel_);
    client_.listen(ask.id, ask.backlog);
  }

  void connect() {
    const auto ask = read_with_ece<rdma_ucm_connect>();
    if (ask.conn_param.valid == 0) throw abi::Error(EINVAL, "a connect needs its parameters");
    state(ask.id).connect(ask.conn_param, ask.ece);
  }

  void accept() {
    const auto ask = read_with_ece<rdma_ucm_accept>();
    Id& id = usable(ask.id, channel_);
    id.state->accept(ask.conn_param, ask.ece);
    if (ask.conn_param.valid != 0) id.uid = ask.uid;
  }

  void reject() {
    const auto ask = read<rdma_ucm_reject>();
    const uint16_t reason =
        ask.reason != 0 ? uint16_t{ask.reason} : uint16_t{mad::cm::kByApplication};
    if (reason != mad::cm::kByApplication && reason != mad::cm::kBadVendorOption)
      throw abi::Error(EINVAL,
                       fmt::format("a program rejects with reason 28 or 35, not {}", reason));
    state(ask.id).reject(reason, {ask.private_data, ask.private_data_len});
  }

  void notify() {
    const auto ask = read<rdma_ucm_notify>();
    state(ask.id).notify(ask.event);
  }

  void join_ip() {
    const auto ask = read<rdma_ucm_join_ip_mcast>();
    const SocketAddress group = address_in(ask.addr, "the group");
    need_room(sizeof(rdma_ucm_create_id_resp));
    join_group(ask.id, ask.uid, group, false);
  }

  void join() {
    const auto ask = read<rdma_ucm_join_mcast>();
    address_in(ask.addr,
               "the group");  // Its family is checked before the room, and its size after.
    need_room(sizeof(rdma_ucm_create_id_resp));
    const SocketAddress group = address_in(ask.addr, ask.addr_size, "the group");
    abi::check_range("join_flags", ask.join_flags, 0, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
    join_group(ask.id, ask.uid, group, ask.join_flags != RDMA_MC_JOIN_FLAG_FULLMEMBER);
  }

  void join_group(uint32_t id, uint64_t uid, const SocketAddress& group, bool send_only) {
    usable(id, channel_);
    const uint32_t number = client_.join(id, uid, group, send_only);
    if (command_.has_null_pointer != 0) client_.leave(number);
    respond(rdma_ucm_create_id_resp{number});
  }

  void leave() {
    need_room(sizeof(rdma_ucm_destroy_id_resp));
    const uint32_t number = read<rdma_ucm_destroy_id>().id;
    usable(client_.group(number).id, channel_);
    respond(rdma_ucm_destroy_id_resp{client_.leave(number)});
  }

  CmClient& client_;
  const abi::CmCommand& command_;
  Channel& channel_;
  std::optional<uint32_t> subject_;  ///< the id whose status the reply carries
  abi::CmCommand::Reply reply_{};
};

abi::CmCommand::Reply CmClient::execute(const abi::CmCommand& command) {
  return Call(*this, command).run();
}

}  // namespace urnic::ctrl
