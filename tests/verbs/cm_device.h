// The rdma_cm device without librdmacm: commands as <rdma/rdma_user_cm.h> defines them.
#pragma once

// Before the kernel's headers, which otherwise define its types in their own way.
#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/ib.h>
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

#include "fixture.h"

namespace urnic::verbs::raw {

/// The values of rdma_cm_event_type, whose header cannot be included beside the kernel's.
enum Event : uint32_t {
  kAddressResolved = 0,
  kAddressError = 1,
  kRouteResolved = 2,
  kConnectRequest = 4,
  kConnectResponse = 5,
  kUnreachable = 7,
  kRejected = 8,
  kEstablished = 9,
  kDisconnected = 10,
  kDeviceRemoval = 11,
  kMulticastJoin = 12,
  kUser = 18,
  kInternal = 19,
};

/// A socket address of any family, as the newer commands take it.
struct Address {
  Address() = default;
  /// IPv4 or IPv6.
  explicit Address(const char* ip, uint16_t port = 0) {
    sockaddr_in v4{AF_INET, htons(port)};
    sockaddr_in6 v6{AF_INET6, htons(port)};
    if (::inet_pton(AF_INET, ip, &v4.sin_addr) == 1) {
      *this = of(v4);
    } else {
      if (::inet_pton(AF_INET6, ip, &v6.sin6_addr) != 1) must(EINVAL);
      *this = of(v6);
    }
  }
  static Address of(const auto& address) {
    Address result;
    std::memcpy(&result.storage, &address, result.size = sizeof(address));
    return result;
  }
  template <typename Form>
  [[nodiscard]] Form as() const {
    Form form;
    std::memcpy(&form, &storage, sizeof(form));
    return form;
  }

  __kernel_sockaddr_storage storage{};
  uint16_t size = 0;
};

/// One open file of the device.
class Channel {
 public:
  Channel() : fd_(::open("/dev/infiniband/rdma_cm", O_RDWR | O_CLOEXEC | O_NONBLOCK)) {
    if (fd_ < 0) must(errno);
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { ::close(fd_); }

  [[nodiscard]] int fd() const { return fd_; }

  /// Returns the errno, or 0. `in` and `out` go into the header.
  template <typename Command>
  [[nodiscard]] int run(uint32_t code, const Command& command, uint16_t out = 0,
                        uint16_t in = sizeof(Command)) const {
    Bytes bytes(sizeof(rdma_ucm_cmd_hdr) + sizeof(command));
    const rdma_ucm_cmd_hdr header{code, in, out};
    std::memcpy(bytes.data(), &header, sizeof(header));
    std::memcpy(&bytes[sizeof(header)], &command, sizeof(command));
    const ssize_t written = ::write(fd_, bytes.data(), bytes.size());
    if (written < 0) return errno;
    EXPECT_EQ(written, bytes.size());
    return 0;
  }

  /// For a command that must work, and that has a response.
  template <typename Response>
  Response ask(uint32_t code, auto command) const {
    Response response{};
    command.response = address_of(&response);
    must(run(code, command, sizeof(response)), "a command", static_cast<int>(code));
    return response;
  }

  /// The errno of a command that has a response, for which there is room.
  [[nodiscard]] int refusal(uint32_t code, auto command, uint16_t out = 512) const {
    Bytes response(out + sizeof(uint64_t));
    command.response = address_of(response.data());
    return run(code, command, out);
  }

  [[nodiscard]] uint32_t create(uint16_t space = RDMA_PS_TCP, uint8_t qp_type = 0,
                                uint64_t uid = 1) const {
    return ask<uint32_t>(RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{uid, 0, space, qp_type});
  }
  /// Returns how many of its events were read.
  [[nodiscard]] uint32_t destroy(uint32_t id) const {
    return ask<uint32_t>(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{0, id});
  }
  [[nodiscard]] int bind(uint32_t id, const Address& address) const {
    return run(RDMA_USER_CM_CMD_BIND, rdma_ucm_bind{id, address.size, 0, address.storage});
  }
  [[nodiscard]] int listen(uint32_t id) const {
    return run(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{id});
  }
  [[nodiscard]] int resolve(uint32_t id, const Address& source, const Address& destination,
                            uint32_t timeout_ms = kPatience.count()) const {
    return run(RDMA_USER_CM_CMD_RESOLVE_ADDR,
               rdma_ucm_resolve_addr{id, timeout_ms, source.size, destination.size, 0,
                                     source.storage, destination.storage});
  }
  [[nodiscard]] int resolve_route(uint32_t id, uint32_t timeout_ms = kPatience.count()) const {
    return run(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{id, timeout_ms});
  }
  [[nodiscard]] int set_option(uint32_t id, uint32_t name, const auto& value,
                               uint32_t level = RDMA_OPTION_ID) const {
    return run(RDMA_USER_CM_CMD_SET_OPTION,
               rdma_ucm_set_option{address_of(&value), id, level, name, sizeof(value)});
  }
  [[nodiscard]] rdma_ucm_query_addr_resp addresses(
      uint32_t id, uint32_t option = RDMA_USER_CM_QUERY_ADDR) const {
    return ask<rdma_ucm_query_addr_resp>(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, option});
  }
  [[nodiscard]] rdma_ucm_query_route_resp route(uint32_t id) const {
    return ask<rdma_ucm_query_route_resp>(RDMA_USER_CM_CMD_QUERY_ROUTE, rdma_ucm_query{0, id});
  }
  [[nodiscard]] uint16_t port(uint32_t id) const { return ntohs(route(id).src_addr.sin6_port); }

  /// Waits for the next event, which must be of that type.
  rdma_ucm_event_resp expect(Event type) const {  // NOLINT(*-use-nodiscard)
    if (!is_readable(fd_)) must(ETIMEDOUT, "waiting for an event", static_cast<int>(type));
    const auto event = ask<rdma_ucm_event_resp>(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{});
    EXPECT_EQ(event.event, type) << "status " << static_cast<int>(event.status);
    return event;
  }

 private:
  int fd_;
};

/// A wildcard listener, and an id on device 1 that has resolved the listener's address on device 0.
struct Pair {
  explicit Pair(uint16_t space = RDMA_PS_TCP, uint8_t listener_type = 0, uint8_t active_type = 0)
      : listener(server.create(space, listener_type)), active(client.create(space, active_type)) {
    must(server.listen(listener));
    must(client.resolve(active, Address(ip_address(1)),
                        Address(ip_address(0), server.port(listener))));
    client.expect(kAddressResolved);
  }

  /// With a QP number that is new, as one that is still in a closing connection would be stale.
  static rdma_ucm_conn_param parameters(rdma_ucm_conn_param wanted = {}) {
    static uint32_t last_qp = 0x800000 + (::getpid() % 1024 << 12);
    wanted.qp_num = ++last_qp;
    wanted.valid = 1;
    return wanted;
  }

  void find_route() const {
    must(client.resolve_route(active));
    client.expect(kRouteResolved);
  }
  [[nodiscard]] int connect(const rdma_ucm_conn_param& offer = parameters(),
                            rdma_ucm_ece ece = {}) const {
    return client.run(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{offer, active, 0, ece});
  }
  /// Goes as far as the listener's event.
  rdma_ucm_event_resp request(const rdma_ucm_conn_param& offer = parameters(),
                              rdma_ucm_ece ece = {}) {
    find_route();
    must(connect(offer, ece));
    const rdma_ucm_event_resp event = server.expect(kConnectRequest);
    passive = event.id;
    return event;
  }
  [[nodiscard]] int accept(const rdma_ucm_conn_param& offer = parameters(),
                           rdma_ucm_ece ece = {}) const {
    return server.run(RDMA_USER_CM_CMD_ACCEPT,
                      rdma_ucm_accept{kPassiveUid, offer, passive, 0, ece});
  }
  [[nodiscard]] int confirm() const {
    return client.run(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{.id = active});
  }
  void establish() {
    request();
    must(accept());
    client.expect(kConnectResponse);
    must(confirm());
    server.expect(kEstablished);
  }

  static constexpr uint64_t kPassiveUid = 0x1122334455667788;
  Channel server;
  Channel client;
  uint32_t listener;
  uint32_t active;
  uint32_t passive = 0;
};

}  // namespace urnic::verbs::raw
