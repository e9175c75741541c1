#include "ctrl/verbs/server.h"

#include <spdlog/spdlog.h>

#include "abi/explanation.h"
#include "abi/process_limits.h"
#include "abi/socket.h"
#include "ctrl/verbs/commands/commands.h"

namespace urnic::ctrl {
namespace {

constexpr size_t kMaxCommandBytes = 8192;

void send_reply(const abi::Fd& socket, int error, std::span<const uint8_t> body,
                std::span<const int> fds = {}) {
  const abi::ReplyHeader header{error, static_cast<uint32_t>(body.size())};
  std::vector<uint8_t> message(sizeof(header) + body.size());
  std::ranges::copy(body, std::ranges::copy(abi::bytes_of(header), message.begin()).out);
  abi::send_all(socket, message, fds);
}

void send_refusal(const abi::Fd& socket, int error, std::string_view reason) {
  send_reply(socket, error, {reinterpret_cast<const uint8_t*>(reason.data()), reason.size()});
}

const VerbCommand& row_for(abi::Op op) {
  for (const auto family : kVerbFamilies) {
    const std::span<const VerbCommand> rows = family();
    if (const auto row = std::ranges::find(rows, op, &VerbCommand::op); row != rows.end())
      return *row;
  }
  static constexpr VerbCommand kUnknown{
      {}, "a call", [](Session&, std::span<const uint8_t>) -> std::vector<uint8_t> {
        throw abi::Error(EOPNOTSUPP, "unknown command");
      }};
  return kUnknown;
}

void refuse_command(Session& session, const VerbCommand& row, int error, std::string_view reason,
                    bool is_minor = false) {
  // One thread may deregister a region while another unmaps its memory.
  const bool is_routine =
      abi::is_routine(error) || (row.op == abi::Op::kSetExtents && error == ENOENT);
  if (!row.verb.empty() && !is_routine) {
    session.note_refusal(session.adapter, abi::line_for(row.verb, reason),
                         is_minor || abi::is_minor(row.verb, error));
  }
  session.reclaim_retired();
  send_refusal(session.socket, error,
               std::string(is_minor ? 1 : 0, abi::kMinorMark).append(reason));
}

void answer_command(Session& session, const VerbCommand& row, std::span<const uint8_t> body) {
  try {
    const std::vector<uint8_t> reply = row.serve(session, body);
    session.reclaim_retired();
    std::vector<int> fds;
    std::ranges::transform(session.fds.to_send, std::back_inserter(fds), &abi::Fd::get);
    send_reply(session.socket, 0, reply, fds);
  } catch (const abi::MinorError& error) {
    refuse_command(session, row, error.code(), error.what(), /*is_minor=*/true);
  } catch (const abi::Error& error) {
    refuse_command(session, row, error.code(), abi::text_with_limit(error));
  } catch (const steering::RuleError& error) {
    refuse_command(session, row, error.code(), error.what());
  } catch (const std::bad_alloc&) {
    refuse_command(session, row, ENOMEM, "the daemon is out of memory");
  }
}

/// False once the connection has ended.
bool serve_next_command(Session& session) {
  session.fds = {};
  const auto receive = [&](std::span<uint8_t> bytes) {
    return abi::receive_all(session.socket, bytes, session.fds.received,
                            &session.fds.some_were_lost);
  };
  abi::CommandHeader header{};
  if (!receive(abi::writable_bytes_of(header))) return false;
  if (header.marker != abi::kCommandMarker || header.fingerprint != abi::short_fingerprint() ||
      header.size > kMaxCommandBytes) {
    constexpr std::string_view kReason =
        "the shim and the daemon are of different versions; restart urnicd if it was "
        "upgraded, or use the liburnic.so that was installed with urnicd " URNIC_VERSION;
    spdlog::warn("process {}: {}", session.client.process.pid, kReason);
    send_refusal(session.socket, EPROTO, kReason);
    return false;
  }
  std::vector<uint8_t> body(header.size);
  if (!receive(body)) return false;
  answer_command(session, row_for(header.op), body);
  return true;
}

}  // namespace

void refuse_verbs(const abi::Fd& socket, const abi::Error& error) {
  send_refusal(socket, error.code(), error.what());
}

void serve_verbs(const abi::Fd& socket, const Client& client, const Services& services) {
  Session session(socket, client, services);
  while (serve_next_command(session)) {
  }
}

}  // namespace urnic::ctrl
