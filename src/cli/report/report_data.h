// Reading the result of `fabric.report`, which docs/reference/report.md describes.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "cli/client/control_client.h"

namespace urnic::cli {

inline const std::string& text_at(const Json& object, const char* key) {
  return object.at(key).get_ref<const std::string&>();
}

inline double number_at(const Json& object, const char* key) {
  return object.at(key).get<double>();
}

/// Of a port or a NIC.
inline uint64_t counter_at(const Json& owner, const char* name) {
  return owner.at("counters").at(name).get<uint64_t>();
}

inline uint64_t drops_at(const Json& port) {
  return counter_at(port, "drop_buffer_full") + counter_at(port, "drop_link_down") +
         counter_at(port, "drop_by_fault") + counter_at(port, "drop_no_route");
}

inline bool is_bottleneck(const Json& data, const Json& port) {
  const Json& bottleneck = data.at("bottleneck");
  return !bottleneck.is_null() && bottleneck.at("port") == port.at("name");
}

}  // namespace urnic::cli
