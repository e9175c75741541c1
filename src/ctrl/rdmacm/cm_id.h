// One rdma_cm id: its addresses, its route, its connection and its groups. The program moves its
// own QP, with the attributes that it gets here. Each step throws abi::Error in the wrong state.
#pragma once

#include <rdma/rdma_user_cm.h>

#include "ctrl/rdmacm/cm_host.h"

namespace urnic::ctrl {

/// The values of rdma_cm_event_type.
enum class CmEventType : uint32_t {
  kAddressResolved,
  kAddressError,
  kRouteResolved,
  kRouteError,
  kConnectRequest,
  kConnectResponse,
  kConnectError,
  kUnreachable,
  kRejected,
  kEstablished,
  kDisconnected,
  kDeviceRemoval,
  kMulticastJoin,
  kMulticastError,
  kAddressChange,
  kTimeWaitExit,
};

class CmId {
 public:
  /// Takes an event whose uid and id are not filled in.
  using Post = std::function<void(const rdma_ucm_event_resp&)>;
  using OnRequest = decltype(CmHost::Binding::on_request);

  /// What an operator is shown. A QP that is not known yet is zero.
  struct Summary {
    pid_t pid;
    mad::Transport transport;
    const char* state;
    SocketAddress source;
    SocketAddress destination;
    wire::Qpn qp{};
    wire::Qpn peer_qp{};
  };

  CmId(CmHost& host, pid_t owner, uint16_t port_space, uint8_t qp_type, Post post);
  CmId(const CmId&) = delete;
  CmId& operator=(const CmId&) = delete;

  void set_option(uint32_t name, wire::Bytes value);
  void bind(const SocketAddress& address);
  void listen(OnRequest on_request);
  void resolve_address(const SocketAddress& source, const SocketAddress& destination,
                       mad::Time timeout);
  void resolve_route(mad::Time timeout);

  void connect(const rdma_ucm_conn_param& parameters);
  /// Whether this listener takes that kind of connection.
  [[nodiscard]] bool takes(mad::Transport transport) const { return transport == transport_; }
  /// Makes this new id the passive end of a request to `listener`, and returns the event for it.
  rdma_ucm_event_resp adopt(const CmId& listener, Adapter& adapter,
                            const CmHost::Connection& connection, const Endpoints& endpoints);
  /// Without valid parameters, it is the active end saying that its QP is ready.
  void accept(const rdma_ucm_conn_param& parameters);
  void reject(uint16_t reason, wire::Bytes private_data);
  void disconnect();
  void notify_established();

  /// Letting go leaves the group.
  [[nodiscard]] mad::Hold join(const SocketAddress& group, bool send_only, const Post& post);

  [[nodiscard]] rdma_ucm_query_addr_resp describe_addresses() const;
  [[nodiscard]] rdma_ucm_query_addr_resp describe_gids() const;
  [[nodiscard]] const std::optional<mad::PathRecord>& path() const { return path_; }
  [[nodiscard]] ib_uverbs_qp_attr qp_attributes(uint32_t state) const;
  [[nodiscard]] uint16_t port_space() const { return binding_.port_space; }
  /// An id that is bound to the wildcard is on every device of its host.
  [[nodiscard]] bool is_on(const Adapter& adapter) const {
    return state_ != State::kIdle && (route_.adapter == nullptr || route_.adapter == &adapter);
  }
  [[nodiscard]] Summary summarize() const;

 private:
  enum class State : uint8_t {
    kIdle,
    kBound,
    kListening,
    kResolving,
    kResolved,
    kRouted,
    kConnecting
  };

  void require(bool condition, const char* what) const;
  mad::Connection& connection(const char* what) const;
  void resolve(mad::Time timeout, State before, CmEventType failure, std::function<void()> succeed);
  [[nodiscard]] mad::Offer offer_from(const rdma_ucm_conn_param& parameters,
                                      std::vector<uint8_t> header, size_t limit) const;
  void report(const mad::CmEvent& event) const;
  [[nodiscard]] rdma_ucm_event_resp event_with(CmEventType type, wire::Bytes private_data) const;
  [[nodiscard]] ib_uverbs_ah_attr address_of(const mad::PathRecord& path) const;
  [[nodiscard]] rdma_ucm_query_addr_resp describe_device() const;

  CmHost& host_;
  pid_t owner_;
  Post post_;
  mad::Transport transport_;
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
