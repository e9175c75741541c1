// How the control path fails: an errno for the program and a sentence for the person.
#pragma once

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

namespace urnic::abi {

class Error : public std::runtime_error {
 public:
  Error(int code, const std::string& reason) : std::runtime_error(reason), code_(code) {}
  [[nodiscard]] int code() const { return code_; }

 private:
  int code_;
};

/// A refusal that working programs draw and carry on from, as when they probe for a limit. Its
/// explanation is withheld unless they fail.
class MinorError : public Error {
 public:
  using Error::Error;
};

/// "`what`: the text of `code`".
inline Error system_error(const std::string& what, int code = errno) {
  return {code, what + ": " + std::generic_category().message(code)};
}

/// Passes on the result of a system call, or throws if it is negative.
template <typename Result>
Result checked(Result result, const char* what) {
  if (result >= 0) return result;
  const int code = errno;
  throw system_error(what, code);
}

}  // namespace urnic::abi
