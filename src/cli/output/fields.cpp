#include "cli/output/fields.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace urnic::cli {

std::string field_text(std::string_view key, const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  if (key == "qkey") return fmt::format("{:#010x}", value.get<uint32_t>());
  if (key == "mlid" || key == "pkey") return fmt::format("{:#06x}", value.get<uint32_t>());
  if (key == "qp") return fmt::format("{:#x}", value.get<uint32_t>());
  return value.dump();
}

std::string fields(const Json& object, std::initializer_list<const char*> keys) {
  std::string text;
  for (const char* key : keys) {
    if (object.at(key).is_null()) continue;
    text += fmt::format("{}{} {}", text.empty() ? "" : " ", key, field_text(key, object.at(key)));
  }
  return text;
}

}  // namespace urnic::cli
