// Turns the checker on, if the environment asks for it.

#include <cstdlib>

#include "provider/check/hooks/hooks.h"

namespace urnic::provider::check {
namespace {

[[gnu::constructor]] void start_observing() {
  // The program may change its environment, or write its title over it.
  static constinit std::array<char, PATH_MAX> socket_path{};
  const char* path = ::secure_getenv(abi::kCheckVariable);
  if (path == nullptr || *path == '\0') return;
  std::string_view(path).copy(socket_path.data(), socket_path.size() - 1);
  Settings settings{.socket_path = socket_path.data(),
                    .marks_send_buffers = ::secure_getenv(abi::kCheckMarkSendsVariable) != nullptr};
  if (const char* seed = ::secure_getenv(abi::kCheckSeedVariable))
    settings.timing_seed = std::strtoul(seed, nullptr, 10);
  observe_verbs(settings);
  observe_pages();
}

}  // namespace
}  // namespace urnic::provider::check
