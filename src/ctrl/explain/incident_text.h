// Puts the transport's incidents into words.
#pragma once

#include <optional>
#include <string>

#include "transport/diagnostics/incident.h"

namespace urnic::ctrl {

/// What the daemon could see around a QP that has failed.
struct Surroundings {
  struct Port {
    std::string device;
    bool is_up = true;
    bool is_switched_on = true;
  };
  struct OtherPeer {
    std::string device;
    transport::QpSketch qp;
  };

  Port own_port;
  /// The device of this daemon that has the peer's address.
  std::optional<Port> peer_port;
  std::optional<transport::QpSketch> peer;
  bool peer_was_destroyed = false;                   ///< after it had been connected to this QP
  std::optional<transport::Incident> peer_incident;  ///< what stopped the peer
  /// A QP that names the failed one as its peer, though it is not the one that was named in turn.
  std::optional<OtherPeer> other_peer;
  /// The peer's device belongs to another socket, and so to other operators.
  bool peer_is_foreign = false;
  std::string fabric_trouble;  ///< what is amiss between the two devices, if they are on a fabric
};

enum class Reader : uint8_t {
  kOperator,
  kOwner,  ///< is told no key, address or PSN of another process
};

/// One line, which starts with the QP's number.
std::string explain(const transport::Incident& incident, const Surroundings& around, Reader reader);

}  // namespace urnic::ctrl
