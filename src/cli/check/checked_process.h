// The listener's end of one checked process's connection. It trusts neither the messages nor the
// tally.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "cli/check/process_files.h"
#include "cli/check/sighting.h"

namespace urnic::cli {

class CheckedProcess {
 public:
  CheckedProcess(abi::Fd socket, ModuleTable& modules, const SightingSink& sink)
      : socket_(std::make_shared<abi::Fd>(std::move(socket))),
        module_table_(modules),
        sink_(sink) {}

  [[nodiscard]] int fd() const { return socket_->get(); }
  /// Whether its Hello was accepted.
  [[nodiscard]] bool is_checked() const { return tally_.has_value(); }
  /// Whether it has closed the connection, or broken the protocol.
  [[nodiscard]] bool has_ended() const { return has_ended_; }

  /// Handles every message that is waiting. Never blocks.
  void receive();
  /// Passes on the findings that a peer's access has made true.
  void look_for_peer_accesses();
  /// Passes on the final counts.
  void finish();

 private:
  struct Described {
    Sighting sighting;
    abi::Finding::When when;
  };

  /// These throw abi::Error if the message is not valid.
  void handle(std::span<const uint8_t> message, const abi::Fd& passed);
  void greet(std::span<const uint8_t> message, const abi::Fd& tally);
  void add_module(const abi::CheckModule& module);
  void add_finding(const abi::Finding& finding);
  [[nodiscard]] CallStack read_stack(const abi::FindingStack& stack) const;

  [[nodiscard]] const abi::FindingCount& count_of(uint32_t index) const;

  std::shared_ptr<abi::Fd> socket_;  ///< an answer may be sent after this has gone
  ModuleTable& module_table_;
  const SightingSink& sink_;
  ProcessName name_;
  std::optional<ProcessFiles> files_;
  std::optional<abi::Mapping> tally_;
  std::map<uint32_t, std::shared_ptr<Module>> modules_;
  std::map<uint32_t, Described> findings_;  ///< by their index in the tally
  std::set<uint32_t> awaiting_peer_;        ///< the kOnPeerAccess findings that may yet happen
  bool has_too_many_ = false;
  bool has_ended_ = false;
};

}  // namespace urnic::cli
