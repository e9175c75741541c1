#include "provider/explain/explain.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "abi/process_limits.h"
#include "provider/daemon/connection.h"
#include "provider/daemon/guards.h"
#include "provider/explain/process_lines.h"

namespace urnic::provider {
namespace {

/// Programs walk tables with these until one fails.
constexpr std::string_view kTableVerbs[] = {"query_gid", "query_gid_type", "query_gid_ex",
                                            "query_pkey", "get_pkey_index"};
/// The C library's calls fail all the time, and librdmacm tries ECE on every connection. Only
/// URNIC_EXPLAIN=all shows these.
constexpr std::string_view kRoutineVerbs[] = {"open",  "close",      "read",      "write",
                                              "ioctl", "getifaddrs", "query_ece", "set_ece"};

constinit std::atomic<bool> daemon_ends_with_run = false;

bool is_among(std::span<const std::string_view> verbs, std::string_view verb) {
  return std::ranges::find(verbs, verb) != verbs.end();
}

abi::Weight weight_for(bool is_minor) {
  return is_minor ? abi::Weight::kMinor : abi::Weight::kOrdinary;
}

void explain_stopped_daemon(const std::string& line) {
  static std::atomic_flag is_known;
  if (is_known.test_and_set()) return;
  follow_ruling({line, weight_for(daemon_ends_with_run)}, abi::Ruling::kNone);
}

void explain_refusal(std::string_view verb, const std::exception& error, int code) {
  const auto* refusal = dynamic_cast<const DaemonRefusal*>(&error);
  if (refusal != nullptr && refusal->op > abi::Op::kLookUpFile &&
      refusal->op != abi::Op::kCloseFile) {
    verb = refusal->op <= abi::Op::kCmCommand ? "rdma_cm" : "umad";
  }
  const bool is_routine_verb = is_among(kRoutineVerbs, verb);
  if (abi::is_routine(code) || (is_routine_verb && verbosity() != abi::Verbosity::kEverything))
    return;
  // A limit that the daemon ran into is the daemon's to name.
  const std::string line =
      abi::line_for(verb, refusal != nullptr ? error.what() : abi::text_with_limit(error));
  if (refusal == nullptr && code == kDaemonGone) return explain_stopped_daemon(line);

  const bool is_minor = is_routine_verb || is_among(kTableVerbs, verb) ||
                        abi::is_minor(verb, code) ||
                        dynamic_cast<const abi::MinorError*>(&error) != nullptr ||
                        (refusal != nullptr && refusal->is_minor);
  Explanation explanation{
      .line = line, .weight = weight_for(is_minor), .is_known = refusal != nullptr};
  // A set-up that keeps the daemon from the program's memory is explained even without
  // URNIC_EXPLAIN.
  if (refusal != nullptr && refusal->op == abi::Op::kOpen && code == EPERM &&
      explanation.verbosity == abi::Verbosity::kUnset) {
    explanation.verbosity = abi::Verbosity::kEachCauseOnce;
  }
  publish_explanation(explanation);
}

}  // namespace

void expect_daemon_to_stop() { daemon_ends_with_run = true; }

int report(const char* verb, const std::exception& error) noexcept {
  const auto* known = dynamic_cast<const abi::Error*>(&error);
  const int code = known != nullptr ? known->code() : ENOMEM;
  if_possible([&] { explain_refusal(verb, error, code); });
  return errno = code;
}

void fetch_explanations(Connection& connection) noexcept {
  const abi::Explain ask{verbosity()};
  if (ask.verbosity < abi::Verbosity::kEachCauseOnce) return;
  if_possible([&] {
    for (auto next = connection.call(ask); next.line[0] != '\0'; next = connection.call(ask)) {
      follow_ruling({std::string(abi::text_in(next.line)), next.weight}, next.ruling);
    }
  });
}

int PostRefuser::operator()(int error, const char* format, ...) noexcept {
  if (last_format_.exchange(format) == format) return error;
  std::array<char, 256> reason{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(reason.data(), reason.size(), format, arguments);
  va_end(arguments);
  std::array<char, 16> number{};
  if (number_ != 0) std::snprintf(number.data(), number.size(), " %#x", number_);
  if_possible([&] {
    publish_explanation({.line = std::string(verb_) + number.data() + ": " + reason.data(),
                         .weight = weight_for(abi::is_minor(verb_, error)),
                         .device = device_});
  });
  return error;
}

}  // namespace urnic::provider
