// One rdma_cm id: its addresses, its route, its connection and its groups. The program moves its
// own QP, with the attributes that it gets here. Each step throws abi::Error in the wrong state.
#pragma once

#include <rdma/rdma_user_cm.h>

#include "abi/cm_commands.h"
#include "ctrl/rdmacm/cm_host.h"

namespace urnic::ctrl {

using abi::CmEventType;

class CmId {
 public:
  /// Takes an event whose uid and id are not filled in.
  using Post = std::function<void(const rdma_ucm_event_resp&)>;
  using OnRequest = decltype(CmHost::Binding::on_request);

  /// The values are those of Linux's rdma_cm_state, which netlink shows.
  enum class State : uint8_t {
    kIdle,
    kResolvingAddress,
    kAddressResolved,
    kResolvingRoute,
    kRouteResolved,
    kConnecting,  ///< from the request until the disconnect, whatever becomes of the connection
    kDisconnected,
    kBound,
    kListening,
    kRemoved,
  };

  /// What an operator is shown. A QP that is not known yet is zero.
  struct Summary {
    pid_t pid;
    mad::Transport transport;
    const char* state;
    SocketAddress source;
    SocketAddress destination;
    uint16_t port_space = 0;
    State id_state = State::kIdle;
    wire::Qpn qp{};
    wire::Qpn peer_qp{};
  };

  CmId(CmHost& host, const ucred& owner, uint16_t port_space, uint8_t qp_type, Post post);
  CmId(const CmId&) = delete;
  CmId& operator=(const CmId&) = delete;

  // Up to its route: cm_id.cpp.
  /// For the level RDMA_OPTION_ID.
  void set_option(uint32_t name, wire::Bytes value);
  void bind(const SocketAddress& address);
  void listen(OnRequest on_request);
  void resolve_address(const SocketAddress& source, const SocketAddress& destination,
                       mad::Time timeout);
  void resolve_route(mad::Time timeout);
  /// Takes the program's path, in place of resolve_route().
  void set_path(const mad::PathRecord& path);
  /// Always throws, as service records are InfiniBand's.
  [[noreturn]] void resolve_service() const;
  /// Gives up its port and its connection, and tells the program. It can then only be destroyed.
  void remove_device();

  // Its connection and its groups: cm_id_connection.cpp.
  void connect(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece);
  /// Whether this listener takes that kind of connection.
  [[nodiscard]] bool takes(mad::Transport transport) const;
  /// Makes this new id the passive end of a request, and returns the event for it.
  rdma_ucm_event_resp adopt(Adapter& adapter, const CmHost::Connection& connection,
                            const Endpoints& endpoints);
  /// Without valid parameters, it is the active end saying that its QP is ready. As in Linux, a
  /// failure rejects the connection.
  void accept(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece);
  void reject(uint16_t reason, wire::Bytes private_data);
  void disconnect();
  /// Takes an ibv_event_type of the id's QP.
  void notify(uint32_t event);
  /// Letting go leaves the group.
  [[nodiscard]] mad::Hold join(const SocketAddress& group, bool send_only, const Post& post);

  // What it tells its program and the operator: cm_id_reports.cpp.
  [[nodiscard]] rdma_ucm_query_addr_resp describe_addresses() const;
  [[nodiscard]] rdma_ucm_query_addr_resp describe_gids() const;
  [[nodiscard]] rdma_ucm_query_route_resp describe_route() const;
  [[nodiscard]] ib_uverbs_qp_attr qp_attributes(uint32_t state) const;
  [[nodiscard]] Summary summarize() const;

  [[nodiscard]] const std::optional<mad::PathRecord>& path() const { return path_; }
  [[nodiscard]] uint16_t port_space() const { return binding_.port_space; }
  /// Null until an address gives it one, and again once that is removed.
  [[nodiscard]] const Adapter* device() const { return route_.adapter; }
  [[nodiscard]] bool is_removed() const { return state_ == State::kRemoved; }
  /// An id that is bound to the wildcard is on every device of its host.
  [[nodiscard]] bool is_on(const Adapter& adapter) const {
    if (state_ == State::kIdle || is_removed()) return false;
    return device() == nullptr || device() == &adapter;
  }

 private:
  static rdma_ucm_event_resp plain_event(CmEventType type, int status = 0) {
    return {.event = static_cast<uint32_t>(type), .status = static_cast<uint32_t>(status)};
  }

  /// Throws EINVAL, naming the id's state, unless `condition` holds.
  void require(bool condition, const char* what) const;
  void require_ip_addresses(const char* what) const;
  /// Waits for the MAC of the route's next hop. Without an answer, the state is again `before`.
  void find_neighbour(const CmHost::Route& route, mad::Time timeout, State before,
                      CmEventType failure, std::function<void()> succeed);
  void take_route(const CmHost::Route& route);
  [[nodiscard]] mad::PathRecord make_path() const;

  [[nodiscard]] mad::Transport transport() const;
  [[nodiscard]] bool is_datagram() const { return qp_type_ == IBV_QPT_UD; }
  mad::Connection& connection(const char* what) const;
  [[nodiscard]] mad::Offer offer_from(const rdma_ucm_conn_param& parameters,
                                      const rdma_ucm_ece& ece, std::vector<uint8_t> header,
                                      size_t limit) const;
  void report(const mad::CmEvent& event);

  [[nodiscard]] rdma_ucm_event_resp event_with(CmEventType type, wire::Bytes private_data) const;
  [[nodiscard]] ib_uverbs_ah_attr address_of(const mad::PathRecord& path) const;
  [[nodiscard]] SocketAddress shown_destination() const;
  [[nodiscard]] rdma_ucm_query_addr_resp describe_device() const;
  void add_connection_attributes(ib_uverbs_qp_attr& attributes) const;

  CmHost& host_;
  ucred owner_;
  Post post_;
  uint8_t qp_type_;  ///< an ibv_qp_type. A listener with zero takes requests of every type.
  State state_ = State::kIdle;
  CmHost::Binding binding_;
  SocketAddress destination_;
  CmHost::Route route_{};
  std::optional<bool> family_only_;
  std::optional<uint8_t> traffic_class_;
  std::optional<uint8_t> ack_timeout_;
  std::optional<mad::PathRecord> path_;
  wire::Psn starting_psn_;
  mad::Hold port_;
  mad::Hold resolution_;
  CmHost::Connection connection_;
  mad::Hold listing_ = host_.enlist(*this);
};

}  // namespace urnic::ctrl
