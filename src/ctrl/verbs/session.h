// One connection from the shim, which is one device context, or one process's rdma_cm and umad
// files. It is for the connection's own thread.
#pragma once

#include <optional>

#include "ctrl/explain/journal.h"
#include "ctrl/files/management_client.h"
#include "ctrl/services.h"
#include "ctrl/verbs/context.h"
#include "ctrl/verbs/liveness_word.h"
#include "dataplane/memory/confinement.h"

namespace urnic::ctrl {

struct Session {
  Session(const abi::Fd& socket, const Client& client, const Services& services)
      : socket(socket), client(client), services(services) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  /// Returns once the daemon has finished with the program's memory.
  ~Session();

  /// Throws EPROTO if no device is open.
  [[nodiscard]] Context& context() const;

  /// Runs `function` under the control lock, and again after each Stalled.
  template <typename Function>
  auto locked(const Function& function) {
    return call_past_stalls(services.control, [&] {
      const RetiredCollector collector{*this};
      return function();
    });
  }
  /// Frees what the last command has retired. It comes before the reply.
  void reclaim_retired();
  /// Files a refusal in the journal. `named` is the device that it concerns, or null.
  void note_refusal(const Adapter* named, std::string line, bool is_minor) const;

  const abi::Fd& socket;
  const Client client;
  const Services& services;
  Descriptors fds;                   ///< of the command in hand
  const Adapter* adapter = nullptr;  ///< the one that was asked for
  Journal::Reader reader;
  std::optional<dataplane::MemoryChallenge> challenge;
  std::unique_ptr<Context> open_context;
  std::shared_ptr<ContextGroup> held_group;  ///< whose memory this connection holds
  std::optional<LivenessWord> liveness;
  std::optional<ManagementClient> management;

 private:
  struct RetiredCollector {
    Session& session;
    ~RetiredCollector();
  };

  transport::Retired retired_;
};

}  // namespace urnic::ctrl
