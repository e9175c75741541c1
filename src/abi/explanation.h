// What the shim and the daemon agree on when they explain a failure.
#pragma once

#include <cerrno>
#include <cstdint>
#include <string>
#include <string_view>

namespace urnic::abi {

inline constexpr const char* kExplainVariable = "URNIC_EXPLAIN";
/// Set by `urnic run --netns` if its namespace has no user but root. It holds the reason.
inline constexpr const char* kOneUserVariable = "URNIC_ONE_USER";

/// What a program's URNIC_EXPLAIN asks for.
enum class Verbosity : uint8_t { kUnset, kNothing, kEachCauseOnce, kEverything };

enum class Weight : uint8_t {
  kOrdinary,
  kMinor,     ///< withheld unless the program fails
  kRecalled,  ///< a minor line, brought up again because the program has failed
};

/// In front of the reason in the daemon's reply, if that is a MinorError's.
inline constexpr char kMinorMark = '\1';

/// The daemon's answer to a program that has a line to print.
enum class Ruling : uint8_t {
  kNone,  ///< the daemon serves more than one run, so each process keeps its own count
  kPrint,
  kWithhold,
};

/// Whether an errno is an answer, such as "nothing yet", and no failure.
constexpr bool is_routine(int error) {
  return error == EAGAIN || error == EINTR || error == ENODATA || error == EISCONN;
}

/// Whether the errno alone makes a refusal minor, as a MinorError is. Working programs try features
/// that a device may lack, post receives until there is no room, and clean up in the wrong order.
constexpr bool is_minor(std::string_view verb, int error) {
  const bool cleans_up = verb.starts_with("destroy") || verb.starts_with("dealloc") ||
                         verb.starts_with("dereg") || verb == "free_dm" || verb == "close_xrcd";
  return error == EOPNOTSUPP || error == ENOSYS || (error == EBUSY && cleans_up) ||
         (error == ENOMEM && verb.ends_with("_recv"));
}

/// "`verb`: `reason`", unless the reason already starts with the verb.
inline std::string line_for(std::string_view verb, std::string_view reason) {
  return std::string(reason.starts_with(verb) ? "" : std::string(verb) + ": ").append(reason);
}

}  // namespace urnic::abi
