#include "cli/launch/cluster/remote_shell.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <pwd.h>

#include <algorithm>
#include <filesystem>
#include <span>

#include "cli/launch/cluster/roster.h"
#include "cli/launch/process/environment.h"
#include "cli/launch/process/process.h"

namespace urnic::cli {
namespace {

constexpr int kRemoteShellFailedStatus = 255;

// ssh's options, by their letters. Those that concern the connection have nothing to change.
constexpr std::string_view kIgnoredFlags = "46AaCgKkMqTtvXxYy";
constexpr std::string_view kIgnoredOptions = "BbcEeFIiJlmoPpS";

struct ShellRequest {
  std::string host;
  std::string script;  ///< empty for an interactive shell
  bool closes_input = false;
  bool goes_to_background = false;
};

/// Takes the options from the front of `words`. Returns true if they ended with "--".
bool take_shell_options(std::span<const std::string>& words, ShellRequest& request) {
  while (!words.empty() && words.front().size() > 1 && words.front().starts_with('-')) {
    const std::string& word = words.front();
    words = words.subspan(1);
    if (word == "--") return true;
    for (size_t at = 1; at < word.size(); ++at) {
      const char letter = word[at];
      if (kIgnoredOptions.find(letter) != std::string_view::npos) {
        // The value is the rest of this word, or else the next word.
        if (at + 1 < word.size()) break;
        if (words.empty()) throw abi::Error(EINVAL, fmt::format("-{} needs a value", letter));
        words = words.subspan(1);
      } else if (letter == 'n' || letter == 'f') {
        request.closes_input = true;
        request.goes_to_background |= letter == 'f';
      } else if (kIgnoredFlags.find(letter) == std::string_view::npos) {
        throw abi::Error(EINVAL, fmt::format("-{} is not supported, since this only runs commands "
                                             "on the cluster's hosts; leave it out",
                                             letter));
      }
    }
  }
  return false;
}

/// As in ssh, options may also follow the host, and the other words are joined with spaces.
ShellRequest parse_shell_request(std::span<const std::string> words) {
  ShellRequest request;
  const bool options_have_ended = take_shell_options(words, request);
  if (words.empty()) throw abi::Error(EINVAL, "expected [OPTIONS] [USER@]HOST [COMMAND...]");
  request.host = words.front().substr(words.front().rfind('@') + 1);
  words = words.subspan(1);
  if (!options_have_ended) take_shell_options(words, request);
  request.script = fmt::to_string(fmt::join(words, " "));
  return request;
}

/// Open MPI writes its script for the shell of the user's account.
std::string login_shell() {
  const passwd* account = ::getpwuid(::geteuid());
  const bool has_shell = account != nullptr && ::access(account->pw_shell, X_OK) == 0 &&
                         std::string_view(account->pw_shell).ends_with("sh");
  return has_shell ? account->pw_shell : "/bin/sh";
}

[[noreturn]] void become_remote_shell(const ShellRequest& request) {
  const Roster roster = read_roster();
  if (request.host != "localhost" && request.host != "127.0.0.1" && request.host != "::1") {
    enter_host(find_host(roster, request.host));
  }
  if (const char* home = std::getenv("HOME"); home != nullptr && ::chdir(home) == 0) {
    set_variable("PWD", home);
  }
  if (request.closes_input) {
    ::close(STDIN_FILENO);
    abi::checked(::open("/dev/null", O_RDONLY), "cannot open /dev/null");
  }
  if (request.goes_to_background) {
    abi::checked(::daemon(/*nochdir=*/1, /*noclose=*/1), "cannot go to the background");
  }
  Command command{login_shell()};
  if (!request.script.empty()) command.insert(command.end(), {"-c", request.script});
  replace_process(command);
}

}  // namespace

bool is_remote_shell_name(const char* path) {
  const std::string name = std::filesystem::path(path).filename();
  return std::ranges::find(kRemoteShellNames, name) != kRemoteShellNames.end();
}

int act_as_remote_shell(const char* path, const std::vector<std::string>& arguments) {
  try {
    become_remote_shell(parse_shell_request(arguments));
  } catch (const std::exception& error) {
    fmt::print(stderr, "urnic's stand-in for {}: {}\n",
               std::filesystem::path(path).filename().string(), error.what());
    return kRemoteShellFailedStatus;
  }
}

}  // namespace urnic::cli
