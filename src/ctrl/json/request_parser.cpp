#include "ctrl/json/request_parser.h"

#include <fmt/format.h>

#include "steering/flow_table.h"

namespace urnic::ctrl {
namespace {

constexpr int kMaxNesting = 16;
/// A value costs the daemon up to 50 times the bytes that it takes in the line. The longest useful
/// request lists a full table of rules.
constexpr size_t kMaxValues = 2 * steering::FlowTable::kMaxRules;

/// Checks the limits before anything is built. The library could do so through a callback, but its
/// parser for callbacks takes quadratic time over an array of objects. Bad syntax is left to it.
void check_shape(std::string_view line) {
  int depth = 0;
  size_t values = 1;
  bool is_in_string = false;
  for (size_t at = 0; at < line.size() && depth >= 0; ++at) {
    const char byte = line[at];
    if (byte == '"') {
      is_in_string = !is_in_string;
    } else if (is_in_string) {
      if (byte == '\\') ++at;
    } else if (byte == ']' || byte == '}') {
      --depth;
    } else if (byte == '[' || byte == '{' || byte == ',') {
      if (byte != ',' && ++depth > kMaxNesting) {
        throw abi::Error(EINVAL, fmt::format("the request is nested too deeply; it may have at "
                                             "most {} levels of arrays and objects",
                                             kMaxNesting));
      }
      if (++values > kMaxValues) {
        throw abi::Error(
            E2BIG, fmt::format("a request may hold at most {} values; send several", kMaxValues));
      }
    }
  }
}

}  // namespace

RequestBody parse_request(std::string_view line) {
  check_shape(line);
  RequestBody body;
  try {
    body = RequestBody::parse(line);
  } catch (const RequestBody::exception& error) {
    throw abi::Error(EINVAL, fmt::format("the request is not JSON: {:.200}", error.what()));
  }
  if (!body.is_object()) throw abi::Error(EINVAL, "the request must be a JSON object");
  if (const auto version = body.find("version");
      version != body.end() && *version != kJsonProtocolVersion) {
    throw abi::Error(EPROTO, fmt::format("this daemon speaks protocol version {}, not {:.40}",
                                         kJsonProtocolVersion, version->dump()));
  }
  return body;
}

}  // namespace urnic::ctrl
