#include "ctrl/json/session.h"

#include <fmt/format.h>

#include <cstring>

#include "abi/socket.h"
#include "ctrl/json/commands.h"

namespace urnic::ctrl {
namespace {

constexpr int kProtocolVersion = 1;
constexpr size_t kMaxRequestBytes = size_t{64} << 20;
/// Only an operator has rules to load.
constexpr size_t kMaxPlainRequestBytes = size_t{64} << 10;
constexpr int kMaxNesting = 16;

struct Command {
  std::string_view name;
  Json (*run)(const Request&);
  bool is_for_anyone = false;
};

constexpr Command kCommands[] = {
    {"device.list", list_devices, true},
    {"stats", list_counters, true},
    {"capture", start_capture},
    {"usage", count_usage},
    {"history", count_history},
    {"flow.add", add_flow},
    {"flow.list", list_flows},
    {"flow.delete", delete_flow},
    {"flow.load", load_flows},
    {"flow.trace", trace_flows},
    {"qp.list", list_qps},
    {"cq.list", list_cqs},
    {"mr.list", list_regions},
    {"connection.list", list_connections},
    {"events", list_events},
    {"withheld", list_withheld},
    {"fault.port", fault_port},
    {"fault.qp", fault_qp},
    {"fault.completion", fault_completion},
    {"fault.verb", fault_verb},
    {"fault.fatal", fault_device},
    {"fault.clear", clear_faults},
    {"neighbour.list", list_neighbours},
    {"path.get", get_path},
    {"mcast.list", list_groups},
    {"mcast.join", join_group},
    {"mcast.leave", leave_group},
};

Json parse_request(std::string_view line) {
  const auto limit_nesting = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMaxNesting) throw abi::Error(EINVAL, "the request is nested too deeply");
    return true;
  };
  Json body;
  try {
    body = Json::parse(line, limit_nesting);
  } catch (const Json::exception& error) {
    throw abi::Error(EINVAL, fmt::format("the request is not JSON: {:.200}", error.what()));
  }
  if (!body.is_object()) throw abi::Error(EINVAL, "the request must be a JSON object");
  if (body.value("version", Json(kProtocolVersion)) != kProtocolVersion) {
    throw abi::Error(EPROTO, fmt::format("this daemon speaks protocol version {}, not {:.40}",
                                         kProtocolVersion, body["version"].dump()));
  }
  return body;
}

Json execute(const Request& request, const Client& client) {
  const std::string& name = request.text("command");
  std::string known;
  for (const Command& command : kCommands) {
    if (command.name == name) {
      if (!command.is_for_anyone) client.require_operator(name);
      return command.run(request);
    }
    known.append(known.empty() ? "" : ", ") += command.name;
  }
  throw abi::Error(EOPNOTSUPP, fmt::format("unknown command '{:.80}'; there are {}", name, known));
}

Json failure(int code, const char* message) {
  // This errno has two names, and glibc prefers the other.
  const char* name = code == EOPNOTSUPP ? "EOPNOTSUPP" : ::strerrorname_np(code);
  return {{"version", kProtocolVersion},
          {"ok", false},
          {"error", {{"code", name != nullptr ? name : "EIO"}, {"message", message}}}};
}

Json answer(std::string_view line, const Client& client, const Adapters& adapters,
            dataplane::Loop& loop, Sequel& sequel) {
  try {
    const Json body = parse_request(line);
    Json result = execute({body, adapters, loop, &sequel}, client);
    return {{"version", kProtocolVersion}, {"ok", true}, {"result", std::move(result)}};
  } catch (const abi::Error& error) {
    return failure(error.code(), error.what());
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
                dataplane::Loop& loop) {
  std::string line;
  Sequel sequel;
  const auto end_line = [&] {
    if (line.find_first_not_of(" \t\r") != std::string::npos) {
      send_line(socket, answer(line, client, adapters, loop, sequel));
      if (sequel) sequel(socket);
    }
    line.clear();
  };
  std::vector<char> buffer(size_t{1} << 16);
  for (ssize_t size = 0;
       (size = TEMP_FAILURE_RETRY(::read(socket.get(), buffer.data(), buffer.size()))) > 0;) {
    for (const char byte : std::span(buffer).first(size)) {
      if (byte == '\n') {
        end_line();
        if (sequel) return;
      } else {
        line += byte;
      }
    }
    if (line.size() > (client.is_operator ? kMaxRequestBytes : kMaxPlainRequestBytes)) {
      return refuse_json(
          socket,
          {EMSGSIZE, "a request may be at most 64 MiB long, or 64 KiB if it is not an operator's"});
    }
  }
  end_line();
}

}  // namespace urnic::ctrl
