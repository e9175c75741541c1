#include "ctrl/json/request.h"

#include <fmt/format.h>

namespace urnic::ctrl {
namespace {

const RequestBody& member(const RequestBody& body, const char* key, std::string_view what,
                          bool (*suits)(const RequestBody&)) {
  const auto found = body.find(key);
  if (found == body.end() || !suits(*found)) {
    throw abi::Error(EINVAL, fmt::format("the request needs {} \"{}\"", what, key));
  }
  return *found;
}

bool is_text(const RequestBody& value) { return value.is_string(); }

size_t count_fabric_nics(const Adapters& adapters) {
  return std::ranges::count_if(adapters,
                               [](const auto& each) { return each->fabric_node().has_value(); });
}

}  // namespace

const std::string& Request::text(const char* key) const {
  return member(body, key, "a string", is_text).get_ref<const std::string&>();
}

std::vector<std::string_view> Request::texts(const char* key) const {
  const RequestBody& list = member(body, key, "an array of strings", [](const RequestBody& value) {
    return value.is_array() && std::all_of(value.begin(), value.end(), is_text);
  });
  std::vector<std::string_view> items;
  for (const RequestBody& item : list) items.emplace_back(item.get_ref<const std::string&>());
  return items;
}

uint32_t Request::number(const char* key) const {
  return member(body, key, "an unsigned 32-bit integer", [](const RequestBody& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= UINT32_MAX;
  });
}

bool Request::flag(const char* key) const {
  const auto is_flag = [](const RequestBody& value) { return value.is_boolean(); };
  return has(key) && member(body, key, "a boolean", is_flag).get<bool>();
}

std::vector<Adapter*> Request::chosen_adapters() const {
  if (has("device")) return {&adapter()};
  std::vector<Adapter*> all;
  for (const auto& each : adapters) all.push_back(each.get());
  return all;
}

bool Request::has_fabric() const {
  const size_t nics = count_fabric_nics(adapters);
  return nics != 0 && nics == adapters.front()->fabric()->layout().nics().size();
}

dataplane::FabricControl& Request::fabric() const {
  if (has_fabric()) return *adapters.front()->fabric();
  if (count_fabric_nics(adapters) != 0) {
    throw abi::Error(EPERM,
                     "the fabric also carries devices that are hidden from this socket; use the "
                     "daemon's own socket, or be an operator and set access.operators_see_all");
  }
  throw abi::Error(ENODEV,
                   "these devices are on no fabric; use `urnic run --fabric FILE`, or start urnicd "
                   "with the key `fabric`");
}

}  // namespace urnic::ctrl
