#include "cli/launch/process/system_program.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>

#include "cli/launch/process/environment.h"

namespace urnic::cli {

std::optional<std::string> find_system_program(const std::string& name) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(fmt::format("{}:/usr/sbin:/sbin", path != nullptr ? path : ""));
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string program = folder + '/' + name;
    std::error_code ignored;
    if (!folder.empty() && std::filesystem::is_regular_file(program, ignored) &&
        ::access(program.c_str(), X_OK) == 0) {
      return program;
    }
  }
  return std::nullopt;
}

std::optional<std::string> run_system_program(const Command& command, const SignalQueue& signals) {
  const abi::Fd output_file(
      abi::checked(::memfd_create("urnic", MFD_CLOEXEC), "cannot make a memory file"));
  Child child(command, signals, [&] {
    unload_shim();
    ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    ::dup2(output_file.get(), STDOUT_FILENO);
    ::dup2(output_file.get(), STDERR_FILENO);
  });
  const int status = child.wait();
  if (status == 0) return std::nullopt;

  std::array<char, 256> text{};
  const ssize_t length = ::pread(output_file.get(), text.data(), text.size(), 0);
  const std::string_view said(text.data(), std::max<ssize_t>(length, 0));
  return fmt::format("{} {}, saying {:?}", command.front(), describe_end(status),
                     said.substr(0, said.find('\n')));
}

}  // namespace urnic::cli
