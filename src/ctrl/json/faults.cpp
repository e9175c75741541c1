// The commands that read the explanations, and that order a device to fail: events, withheld and
// fault.*.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ctrl/explain/explainer.h"
#include "ctrl/json/commands.h"
#include "ctrl/json/fabric_names.h"

namespace urnic::ctrl {
namespace {

/// By ibv_wc_status, from 1 on, without IBV_WC_.
constexpr std::array<std::string_view, 21> kStatusNames{
    "LOC_LEN_ERR",   "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR",    "LOC_PROT_ERR",     "WR_FLUSH_ERR",
    "MW_BIND_ERR",   "BAD_RESP_ERR",  "LOC_ACCESS_ERR",    "REM_INV_REQ_ERR",  "REM_ACCESS_ERR",
    "REM_OP_ERR",    "RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR", "REM_INV_RD_REQ_ERR",
    "REM_ABORT_ERR", "INV_EECN_ERR",  "INV_EEC_STATE_ERR", "FATAL_ERR",        "RESP_TIMEOUT_ERR",
    "GENERAL_ERR"};
static_assert(kStatusNames.size() == IBV_WC_GENERAL_ERR);

/// The place among `names` of a member's value, which may have `prefix` in front.
size_t chosen_from(std::span<const std::string_view> names, const Request& request, const char* key,
                   std::string_view prefix = "") {
  std::string_view name = request.text(key);
  if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return found - names.begin();
  throw abi::Error(EINVAL, fmt::format("the {} '{:.40}' is none of {}", key, request.text(key),
                                       fmt::join(names, ", ")));
}

void announce(const Adapter& adapter, Journal::Kind kind, std::string text) {
  adapter.explainer().journal().add(
      {.kind = kind, .device = adapter.name(), .text = std::move(text)});
}

/// People also try these orders on a part of the fabric, which takes them as a `state`.
Adapter& device_to_order(const Request& request, std::string_view state) {
  if (!ports_in_place_of_device(request)) return request.adapter();
  const std::string& name = request.text("device");
  throw abi::Error(ENODEV,
                   fmt::format("{0} is not a device; use `urnic fault {1} {0} {2}`", name,
                               name.find(':') != std::string::npos ? "link" : "switch", state));
}

/// The line goes first, so that it is there when a program reads the event.
void order_port(const Request& request, bool up) {
  const Adapter& adapter = device_to_order(request, up ? "up" : "down");
  if (request.control.call([&] { return adapter.device().is_switched_on(); }) == up) return;
  announce(adapter, up ? Journal::Kind::kNotice : Journal::Kind::kDevice,
           up ? "the port was switched on again, on command" : "the port is down, on command");
  request.control.call([&] { adapter.device().switch_port(up); });
}

Json describe_event(const Journal::Entry& entry) {
  constexpr std::array kKinds{"refusal", "error", "drop", "device", "notice"};
  const std::chrono::duration<double> time = entry.time.time_since_epoch();
  return {{"id", entry.id},
          {"time", time.count()},
          {"kind", kKinds.at(static_cast<size_t>(entry.kind))},
          {"device", or_null(entry.names_device, entry.device)},
          {"pid", or_null(entry.recipient.pid != 0, entry.recipient.pid)},
          {"qp", entry.qp ? Json(value_of(*entry.qp)) : Json()},
          {"text", entry.text}};
}

Json list_events(const Request& request) {
  const Adapter* only = request.has("device") ? &request.adapter() : nullptr;
  const uint32_t after = request.has("after") ? request.number("after") : 0;
  if (request.adapters.empty()) return Json::array();
  Explainer& explainer = request.adapters.front()->explainer();
  explainer.collect();
  Json events = Json::array();
  for (const Journal::Entry& entry : explainer.journal().after(after)) {
    const auto is_its = [&](const auto& adapter) { return adapter->name() == entry.device; };
    if (only != nullptr ? entry.names_device && is_its(only)
                        : std::ranges::any_of(request.adapters, is_its)) {
      events.push_back(describe_event(entry));
    }
  }
  return events;
}

Json list_withheld(const Request& request) {
  if (request.adapters.empty()) return Json::array();
  Explainer& explainer = request.adapters.front()->explainer();
  // The journal serves every socket, and the operators of one may not read of the others' devices.
  if (!explainer.is_only_for(request.adapters.size())) return Json::array();
  return explainer.journal().withheld();
}

Json fault_port(const Request& request) {
  constexpr std::array<std::string_view, 2> kStates{"down", "up"};
  order_port(request, chosen_from(kStates, request, "state") == 1);
  return Json::object();
}

Json fault_qp(const Request& request) {
  Adapter& adapter = request.adapter();
  const wire::Qpn number{request.number("qp")};
  call_past_stalls(request.control, [&] { adapter.failures().force_error(number); });
  return Json::object();
}

Json fault_completion(const Request& request) {
  Adapter& adapter = request.adapter();
  const auto status =
      static_cast<ibv_wc_status>(chosen_from(kStatusNames, request, "status", "IBV_WC_") + 1);
  std::optional<wire::Qpn> number;
  if (request.has("qp")) number = wire::Qpn{request.number("qp")};
  request.control.call([&] { adapter.failures().force_status(status, number); });
  return Json::object();
}

Json fault_verb(const Request& request) {
  Adapter& adapter = request.adapter();
  const auto verb = static_cast<InjectedFailures::Verb>(
      chosen_from(InjectedFailures::kVerbNames, request, "verb", "ibv_"));
  const uint32_t nth = request.has("nth") ? request.number("nth") : 1;
  abi::check_range("nth", nth, 1, UINT32_MAX);
  request.control.call([&] { adapter.failures().fail_call(verb, nth); });
  return Json::object();
}

Json fault_device(const Request& request) {
  Adapter& adapter = request.adapter();
  announce(
      adapter, Journal::Kind::kDevice,
      "fatal device error, on command: every QP is flushed, and the device must be opened again");
  bool has_begun = false;
  call_past_stalls(request.control, [&] {
    if (!std::exchange(has_begun, true)) adapter.failures().begin_fatal_error();
    adapter.failures().finish_fatal_error();
  });
  return Json::object();
}

Json clear_faults(const Request& request) {
  Adapter& adapter = device_to_order(request, "clear");
  request.control.call([&] { adapter.failures().clear(); });
  order_port(request, true);
  return Json::object();
}

}  // namespace

std::span<const JsonCommand> fault_commands() {
  static constexpr JsonCommand kRows[] = {
      {"events", list_events, Caller::kOperator},
      {"withheld", list_withheld, Caller::kOperator},
      {"fault.port", fault_port, Caller::kOperator},
      {"fault.qp", fault_qp, Caller::kOperator},
      {"fault.completion", fault_completion, Caller::kOperator},
      {"fault.verb", fault_verb, Caller::kOperator},
      {"fault.fatal", fault_device, Caller::kOperator},
      {"fault.clear", clear_faults, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
