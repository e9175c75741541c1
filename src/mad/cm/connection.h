// One end of one connection, or of one SIDR exchange.
//
//   active:   RequestSent -REP-> ReplyReceived -confirm()-> Established
//   passive:  RequestReceived -accept()-> ReplySent -RTU-> Established
//   either:   Established -disconnect()-> DisconnectSent -DREP-> TimeWait -> Closed
//
// A refusal or a SIDR answer lingers in Answered, to be sent again if the request is.
#pragma once

#include <functional>

#include "mad/agent.h"
#include "mad/cm/cm_messages.h"
#include "mad/sa/sa_records.h"

namespace urnic::mad {

class ConnectionManager;

/// The first four have the values that a REQ gives them.
enum class Transport : uint8_t { kRc, kUc, kRd, kXrc, kUd };

/// Enhanced connection establishment: a vendor's options, which the CM only carries. They travel in
/// the attribute modifier of a REQ or a REP.
struct Ece {
  uint32_t vendor = 0;  ///< 24 bits
  uint32_t options = 0;
};

/// What one end tells the other about itself.
struct Offer {
  wire::Qpn qpn{};
  wire::Psn starting_psn;  ///< the first that this end expects to receive
  uint32_t qkey = 0;
  uint8_t responder_resources = 0;
  uint8_t initiator_depth = 0;
  uint8_t retry_count = 0;      ///< for both ends; only the active end sets it
  uint8_t rnr_retry_count = 0;  ///< for the other end
  bool flow_control = false;
  bool srq = false;
  std::vector<uint8_t> private_data;  ///< cut to fit when sent, and the whole field when received
  Ece ece{};
};

struct CmEvent {
  enum Kind : uint8_t {
    kReply,
    kEstablished,  ///< also a good SIDR answer
    kRejected,
    kUnreachable,
    kDisconnected,
    kTimeWaitExit,
  };

  Kind kind;
  int status = 0;  ///< a reject reason, a SIDR status, or -ETIMEDOUT
  std::vector<uint8_t> private_data;
};

class Connection {
 public:
  enum class State : uint8_t {
    kRequestSent,
    kRequestReceived,
    kReplySent,
    kReplyReceived,
    kEstablished,
    kDisconnectSent,
    kTimeWait,
    kAnswered,
    kClosed,
  };

  /// Must not call back into the connection or release it.
  using Observer = std::function<void(const CmEvent&)>;

  Connection(ConnectionManager& manager, uint32_t id, const Peer& peer, const PathRecord& path,
             Transport transport);

  void observe(Observer observer) { observer_ = std::move(observer); }

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool is_passive() const { return is_passive_; }
  [[nodiscard]] Transport transport() const { return transport_; }
  [[nodiscard]] const Peer& peer() const { return peer_; }
  /// The path as this end sees it, with the service id.
  [[nodiscard]] const PathRecord& path() const { return path_; }
  [[nodiscard]] const Offer& local() const { return local_; }
  [[nodiscard]] const Offer& remote() const { return remote_; }
  /// The QP's ACK timeout, as a timeout code.
  [[nodiscard]] uint8_t ack_timeout() const;

  // Each of these is false, and does nothing, in a state that does not allow it.
  bool accept(Offer offer);
  /// Tells the passive end that this one is ready.
  bool confirm();
  bool reject(uint16_t reason, wire::Bytes private_data = {});
  bool disconnect();
  /// Call this when data has arrived on the QP, which confirms the connection as an RTU would.
  bool establish();

 private:
  friend class ConnectionManager;

  void send_request(Offer offer);
  void take_request(const cm::Req& request, const Header& header);
  void take_request(const cm::SidrReq& request, uint64_t transaction_id);
  void handle_repeated_request();
  void handle_reply(const cm::Rep& reply, const Header& header);
  void handle_sidr_reply(const cm::SidrRep& reply);
  void handle_mra(const cm::Mra& mra);
  void handle_reject(const cm::Rej& reject);
  void handle_disconnect();
  /// Called when the owner drops the connection. It disconnects or rejects as the state requires,
  /// and the connection is destroyed once it has closed.
  void release();

  [[nodiscard]] cm::Req make_request() const;
  [[nodiscard]] cm::Rep make_reply() const;
  [[nodiscard]] cm::Ids ids() const { return {Be32(id_), Be32(remote_id_)}; }
  template <typename Body>
  void send(const Body& body);
  template <typename Body>
  void send_and_keep(State state, const Body& body);
  void answer_sidr(uint8_t status, wire::Bytes private_data);
  void await_answer();
  void give_up();
  void linger();
  void enter_time_wait();
  void close();
  void notify(const CmEvent& event) const;

  ConnectionManager& manager_;
  uint32_t id_;
  uint32_t remote_id_ = 0;
  uint64_t remote_guid_ = 0;
  uint64_t transaction_id_ = 0;
  Peer peer_;
  PathRecord path_;
  Transport transport_;
  State state_ = State::kClosed;
  Offer local_;
  Offer remote_;
  Message last_sent_;  ///< the last message sent, in case it must be sent again
  uint8_t response_timeout_;
  uint8_t max_retries_;
  unsigned retries_ = 0;
  std::optional<Time> mra_deadline_;  ///< set by an MRA; earlier resends do not count as retries
  bool is_passive_ = false;
  bool released_ = false;
  Observer observer_;
  Timer timer_;
};

}  // namespace urnic::mad
