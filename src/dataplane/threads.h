// The data plane's threads and the queues between them, which all of its devices share.
#pragma once

#include <deque>

#include "dataplane/control/control_thread.h"
#include "dataplane/control/host_queues.h"
#include "dataplane/pipeline/lane_state.h"

namespace urnic::dataplane {

struct Threads {
  /// A ring holds a whole window from each of two peers.
  static constexpr unsigned kHandoverRingSize = 1024;

  /// None of them is started. Throws abi::Error.
  explicit Threads(const config::Settings& settings)
      : lcores(settings), handovers(lcores, kHandoverRingSize) {
    for (unsigned lcore = 0; lcore < lcores.size(); ++lcore) inboxes.emplace_back(control);
  }

  Lcores lcores;
  ControlThread control;
  Mesh<Handover> handovers;
  std::deque<HostInbox> inboxes;  ///< by lcore
};

}  // namespace urnic::dataplane
