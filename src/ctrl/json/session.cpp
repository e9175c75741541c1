#include "ctrl/json/session.h"

#include <fmt/format.h>

#include <cstring>

#include "abi/process_limits.h"
#include "abi/socket.h"
#include "ctrl/json/commands.h"
#include "ctrl/json/request_parser.h"

namespace urnic::ctrl {
namespace {

constexpr size_t kMaxRequestBytes = size_t{64} << 20;
/// Only an operator has rules to load.
constexpr size_t kMaxPlainRequestBytes = size_t{64} << 10;

Json execute(const Request& request, const Client& client) {
  const std::string& name = request.text("command");
  std::string known;
  for (const auto family : kCommandFamilies) {
    for (const JsonCommand& command : family()) {
      if (command.name == name) {
        if (command.caller == Caller::kOperator) client.require_operator(name);
        return command.run(request);
      }
      known.append(known.empty() ? "" : ", ") += command.name;
    }
  }
  throw abi::Error(EOPNOTSUPP, fmt::format("unknown command '{:.80}'; there are {}", name, known));
}

Json failure(int code, const std::string& message) {
  // This errno has two names, and glibc prefers the other.
  const char* name = code == EOPNOTSUPP ? "EOPNOTSUPP" : ::strerrorname_np(code);
  return {{"version", kJsonProtocolVersion},
          {"ok", false},
          {"error", {{"code", name != nullptr ? name : "EIO"}, {"message", message}}}};
}

Json answer(std::string_view line, const Client& client, const Adapters& adapters,
            dataplane::ControlThread& control, AfterReply& after_reply) {
  try {
    const RequestBody body = parse_request(line);
    Json result = execute({body, adapters, control, &after_reply}, client);
    return {{"version", kJsonProtocolVersion}, {"ok", true}, {"result", std::move(result)}};
  } catch (const abi::Error& error) {
    return failure(error.code(), abi::text_with_limit(error));
  } catch (const steering::RuleError& error) {
    return failure(error.code(), error.what());
  }
}

void send_line(const abi::Fd& socket, const Json& reply) {
  const std::string line = reply.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  abi::send_all(socket, {reinterpret_cast<const uint8_t*>(line.data()), line.size()});
}

}  // namespace

void refuse_json(const abi::Fd& socket, const abi::Error& error) {
  send_line(socket, failure(error.code(), error.what()));
}

void serve_json(const abi::Fd& socket, const Client& client, const Adapters& adapters,
                dataplane::ControlThread& control) {
  const size_t max_bytes = client.is_operator ? kMaxRequestBytes : kMaxPlainRequestBytes;
  std::string line;
  AfterReply after_reply;
  const auto end_line = [&] {
    if (line.find_first_not_of(" \t\r") != std::string::npos) {
      send_line(socket, answer(line, client, adapters, control, after_reply));
      if (after_reply) after_reply(socket);
    }
    // An idle connection must not keep the memory of its longest request.
    std::string().swap(line);
  };
  std::vector<char> buffer(size_t{1} << 16);
  for (ssize_t size = 0;
       (size = TEMP_FAILURE_RETRY(::read(socket.get(), buffer.data(), buffer.size()))) > 0;) {
    for (std::string_view rest(buffer.data(), size); !rest.empty();) {
      const std::string_view part = rest.substr(0, rest.find('\n'));
      if (line.size() + part.size() > max_bytes) {
        return refuse_json(
            socket, {EMSGSIZE,
                     "a request may be at most 64 MiB long, or 64 KiB if it is not an operator's"});
      }
      line += part;
      if (part.size() == rest.size()) break;
      rest.remove_prefix(part.size() + 1);
      end_line();
      if (after_reply) return;
    }
  }
  end_line();
}

}  // namespace urnic::ctrl
