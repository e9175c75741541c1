// One request of the JSON protocol, as its command sees it.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "ctrl/adapter.h"
#include "dataplane/control/control_thread.h"

namespace urnic::ctrl {

/// For replies, whose members keep their order.
using Json = nlohmann::ordered_json;
/// Its objects are trees. Those of `Json` are lists, which take quadratic time to fill.
using RequestBody = nlohmann::json;

/// Takes over the connection once the reply has been sent, and ends it.
using AfterReply = std::function<void(const abi::Fd& connection)>;

/// The accessors throw EINVAL if the member is missing or is not what they return.
struct Request {
  const RequestBody& body;
  const Adapters& adapters;
  dataplane::ControlThread& control;
  AfterReply* after_reply;

  [[nodiscard]] bool has(const char* key) const { return body.contains(key); }
  [[nodiscard]] const std::string& text(const char* key) const;
  [[nodiscard]] std::vector<std::string_view> texts(const char* key) const;
  [[nodiscard]] uint32_t number(const char* key) const;
  /// False if it is missing.
  [[nodiscard]] bool flag(const char* key) const;
  /// The one that "device" names.
  [[nodiscard]] Adapter& adapter() const { return find_adapter(adapters, text("device")); }
  /// That one, or all if there is no "device".
  [[nodiscard]] std::vector<Adapter*> chosen_adapters() const;
  /// Whether there is a fabric, and the caller sees all of its NICs. Its ports would otherwise show
  /// the traffic of hidden devices, and its faults would reach them.
  [[nodiscard]] bool has_fabric() const;
  /// Throws unless has_fabric().
  [[nodiscard]] dataplane::FabricControl& fabric() const;
};

template <typename Value>
Json or_null(bool is_present, Value&& value) {
  return is_present ? Json(std::forward<Value>(value)) : Json();
}

}  // namespace urnic::ctrl
