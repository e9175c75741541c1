// QP1 of one port. It matches responses to requests, retries, hands requests to the service of
// their class, and answers those that nobody serves. It does no I/O: MADs come in through handle()
// and go out through a function, which must not call back into it.
#pragma once

#include <bitset>
#include <functional>
#include <list>
#include <map>

#include "mad/rmpp.h"

namespace urnic::mad {

class Agent {
 public:
  using Methods = std::bitset<128>;
  static constexpr uint8_t kAnyVersion = 0;

  struct Service {
    uint8_t management_class;
    uint8_t class_version;
    Methods methods;
    std::function<void(const Received&)> handle;
    /// Vendors share the classes that carry an OUI, and each serves only its own OUI. 0 for other
    /// classes.
    uint32_t oui = 0;
  };

  struct Patience {
    Time timeout;
    unsigned retries;
  };

  /// Gets the response, or null if none came.
  using Done = std::function<void(const Received*)>;

  /// The seed keeps a restarted daemon from repeating its transaction ids.
  Agent(Clock& clock, const Transmit& transmit, uint32_t seed)
      : clock_(clock), transmit_(transmit), rmpp_(clock, transmit), last_id_(seed) {}

  static Methods methods_of(std::initializer_list<uint8_t> methods);

  [[nodiscard]] Clock& clock() const { return clock_; }

  /// Registers the service. Nothing if another service already has one of its methods.
  std::optional<Hold> serve(Service service);

  /// False if the message needs an RMPP transfer and all are in use, so that it would be dropped.
  [[nodiscard]] bool can_send(const Message& message) const {
    return !Rmpp::is_active(message) || rmpp_.can_send();
  }
  /// Chooses the upper half of the transaction id. Releasing the result cancels the transaction.
  [[nodiscard]] Hold request(const Peer& peer, Message message, Patience patience, Done done);
  /// Sends once, or reliably if the message's RMPP header is active.
  void send(const Peer& peer, Message message);
  /// Sends `message` under the request's header, as its response.
  void respond(const Received& request, uint16_t status, Message message = {});
  /// An id for a transaction that the caller runs itself.
  uint64_t new_transaction_id() { return uint64_t{++last_id_} << 32; }

  /// Takes one MAD of kMadBytes.
  void handle(Received received);

 private:
  struct Transaction {
    explicit Transaction(Clock& clock) : timer(clock) {}

    Peer peer;
    Message message;
    Patience patience{};
    Done done;
    Timer timer;
  };

  void try_again(uint64_t id);
  void finish(uint64_t id, const Received* response);
  [[nodiscard]] bool is_awaited(const Received& response) const;
  /// Null if no service takes the message, and then `status` is the one to refuse it with.
  const Service* find_service(const Message& message, uint16_t& status) const;

  Clock& clock_;
  Transmit transmit_;
  Rmpp rmpp_;
  std::list<Service> services_;
  std::map<uint64_t, Transaction> transactions_;
  uint32_t last_id_;
};

}  // namespace urnic::mad
