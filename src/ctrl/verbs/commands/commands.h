// The daemon's side of the commands in abi/. To add one, add its handler and its row to the file of
// its family. A handler returns the command's Reply or throws, and has one of two forms:
//
//   Reply handler(Context&, const Command&)    runs under the control lock, on a live device
//   Reply handler(Session&, const Command&)    takes that lock itself, if and when it needs it
#pragma once

#include <array>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "ctrl/verbs/session.h"

namespace urnic::ctrl {

struct VerbCommand {
  abi::Op op;
  /// What a refusal is filed under. Empty for the commands that programs make to find out what
  /// there is, and for the shim's own.
  std::string_view verb;
  /// Takes the bytes of the command, and returns those of the reply.
  std::vector<uint8_t> (*serve)(Session&, std::span<const uint8_t>);
};

template <typename Target, typename Command>
Command command_taken_by(typename Command::Reply (*)(Target&, const Command&));

template <auto kHandler>
constexpr VerbCommand command_row(std::string_view verb) {
  using Command = decltype(command_taken_by(kHandler));
  const auto serve = [](Session& session, std::span<const uint8_t> body) {
    Command command;
    if (body.size() != sizeof(command)) throw abi::Error(EPROTO, "a command has the wrong size");
    std::memcpy(&command, body.data(), sizeof(command));
    const typename Command::Reply reply = [&] {
      if constexpr (std::is_invocable_v<decltype(kHandler), Session&, Command>) {
        return kHandler(session, command);
      } else {
        return session.locked([&] {
          session.context().check_alive();
          return kHandler(session.context(), command);
        });
      }
    }();
    return std::vector<uint8_t>(abi::bytes_of(reply).begin(), abi::bytes_of(reply).end());
  };
  return {Command::kOp, verb, serve};
}

std::span<const VerbCommand> device_verbs();
std::span<const VerbCommand> memory_verbs();
std::span<const VerbCommand> region_verbs();
std::span<const VerbCommand> queue_verbs();
std::span<const VerbCommand> queue_pair_verbs();
std::span<const VerbCommand> address_verbs();
std::span<const VerbCommand> flow_verbs();
std::span<const VerbCommand> import_verbs();
std::span<const VerbCommand> file_verbs();
std::span<const VerbCommand> check_verbs();

inline constexpr std::array kVerbFamilies{
    device_verbs,  memory_verbs, region_verbs, queue_verbs, queue_pair_verbs,
    address_verbs, flow_verbs,   import_verbs, file_verbs,  check_verbs};

// What several families share.

/// Waits for ARP or NDP without the control lock, so other programs carry on meanwhile.
abi::AddressVector resolve_address(Session& session, const ibv_ah_attr& address);

transport::Mapped<abi::ReceiveRing> place_receives(Context& context, uint32_t max_wr,
                                                   uint32_t max_sge,
                                                   const abi::Placement& placement);

}  // namespace urnic::ctrl
