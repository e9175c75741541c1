// The reliable multi-packet protocol, which carries a long message as numbered MADs in a window.
#pragma once

#include <functional>
#include <map>
#include <tuple>

#include "mad/clock.h"
#include "mad/message.h"

namespace urnic::mad {

struct RmppHeader {
  static constexpr uint8_t kVersion = 1;
  enum Type : uint8_t { kData = 1, kAck = 2, kStop = 3, kAbort = 4 };
  enum Flag : uint8_t { kActive = 1, kFirst = 2, kLast = 4 };

  uint8_t version;
  uint8_t type;
  uint8_t flags;  // response time(5) flags(3)
  uint8_t status;
  Be32 segment;
  Be32 length_or_window;
};
static_assert(sizeof(RmppHeader) == 12);

/// Sends one MAD of kMadBytes.
using Transmit = std::function<void(const Peer&, wire::Bytes)>;

class Rmpp {
 public:
  static constexpr size_t kMaxMessageBytes = size_t{128} << 10;
  /// The limit for each direction. Beyond it, new transfers are ignored until their senders retry.
  static constexpr size_t kMaxTransfers = 64;

  Rmpp(Clock& clock, Transmit transmit) : clock_(clock), transmit_(std::move(transmit)) {}

  /// Whether the message's class has this protocol, and its header turns it on.
  static bool is_active(const Message& message);

  [[nodiscard]] bool can_send() const { return sending_.size() < kMaxTransfers; }
  /// Drops the message unless can_send(). A peer then repeats its request.
  void send(const Peer& peer, Message message);
  /// Takes a segment or an acknowledgement, and returns the message that it completes. A new
  /// transfer is taken on only if it is `wanted`.
  std::optional<Received> handle(Received received, bool wanted);

 private:
  /// The peer, the transaction, and whether the data is a response.
  using Key = std::tuple<std::array<uint8_t, 16>, uint64_t, bool>;

  struct Sending {
    explicit Sending(Clock& clock) : timer(clock) {}

    Peer peer;
    Message message;
    uint32_t segments = 0;
    uint32_t acknowledged = 0;
    uint32_t sent = 0;
    uint32_t window_end = 1;
    unsigned retries = 0;
    Timer timer;
  };

  struct Receiving {
    explicit Receiving(Clock& clock) : timer(clock) {}

    Received whole;
    uint32_t received = 0;
    uint32_t window_end = 1;
    bool finished = false;
    Timer timer;
  };

  void send_window(const Key& key, Sending& transfer);
  void handle_control(const Key& key, const RmppHeader& header);
  std::optional<Received> handle_data(const Key& key, Receiving& transfer, Received received);
  void answer(const Received& segment, RmppHeader::Type type, uint32_t number, uint32_t window_end);

  Clock& clock_;
  Transmit transmit_;
  std::map<Key, Sending> sending_;
  std::map<Key, Receiving> receiving_;
};

}  // namespace urnic::mad
