// What malloc and free, fork, and starting a program cost, to compare with and without the shim.
//
//   process_costs registered|unregistered SECONDS
//
// The process holds 64 touched buffers of 1 MiB either way. It prints nanoseconds for each call.

#include <malloc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "device.h"

namespace bench {
namespace {

constexpr size_t kBuffers = 64;
constexpr size_t kLargeBytes = 1 << 20;
constexpr size_t kSmallBytes = 64;

size_t allocate_and_free(size_t size) {
  constexpr size_t kCalls = 1000;
  for (size_t i = 0; i < kCalls; ++i) {
    // Without volatile the compiler removes both calls.
    void* volatile block = std::malloc(size);
    std::free(block);
  }
  return kCalls;
}

size_t await(pid_t child) {
  int status = 0;
  check(child > 0 && ::waitpid(child, &status, 0) == child && status == 0, "run a child");
  return 1;
}

size_t fork_and_wait() {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(0);
  return await(child);
}

size_t spawn_and_wait() {
  auto program = std::to_array("/bin/true");
  const std::array<char*, 2> arguments{program.data(), nullptr};
  pid_t child = 0;
  check_status(::posix_spawn(&child, arguments[0], nullptr, nullptr, arguments.data(), environ),
               "start /bin/true");
  return await(child);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  if (argc != 3) fail("start", "the arguments are registered|unregistered SECONDS");
  // Left alone, glibc stops unmapping blocks of a size that it has seen freed.
  ::mallopt(M_MMAP_THRESHOLD, kLargeBytes / 2);
  std::vector<std::vector<char>> buffers(kBuffers, std::vector<char>(kLargeBytes, 1));
  if (std::string_view(argv[1]) == "registered") {
    const Device device("urnic0");
    for (std::vector<char>& buffer : buffers) {
      check(ibv_reg_mr(device.pd, buffer.data(), buffer.size(), IBV_ACCESS_LOCAL_WRITE) != nullptr,
            "register memory");
    }
  }
  const auto print = [&](const char* name, const auto& step) {
    std::printf("%s %f\n", name, 1e9 / rate_of(std::strtod(argv[2], nullptr), step));
  };
  print("free_small", [] { return allocate_and_free(kSmallBytes); });
  print("free_large", [] { return allocate_and_free(kLargeBytes); });
  print("fork", fork_and_wait);
  print("spawn", spawn_and_wait);
}
