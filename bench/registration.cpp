// How long it takes to register and deregister new memory, beside one copy of as many bytes.
//
//   registration BYTES touched|untouched SECONDS
//
// It prints medians in microseconds. Then it prints "ready PID", waits for a line, and registers
// and deregisters once more, so that its memory can be watched without disturbing the times.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "device.h"

namespace bench {
namespace {

class Pages {
 public:
  Pages(size_t size, bool is_touched)
      : size_(size),
        start_(::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    check(start_ != MAP_FAILED, "map memory");
    if (is_touched) std::memset(start_, 1, size);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { ::munmap(start_, size_); }

  void copy_from(const Pages& source) { std::memcpy(start_, source.start_, size_); }

  [[nodiscard]] ibv_mr* register_with(const Device& device) const {
    return device.register_writable(start_, size_);
  }

 private:
  size_t size_;
  void* start_;
};

class Times {
 public:
  void take(const char* name, const auto& work) {
    const Stopwatch watch;
    work();
    const double seconds = watch.seconds();
    samples_[name].push_back(seconds);
  }

  void print_medians() {
    for (auto& [name, samples] : samples_) {
      std::sort(samples.begin(), samples.end());
      std::printf("%s %f\n", name.c_str(), samples[samples.size() / 2] * 1e6);
    }
  }

 private:
  std::map<std::string, std::vector<double>> samples_;
};

void deregister(ibv_mr* region) { check_status(ibv_dereg_mr(region), "deregister memory"); }

void time_registration(Times& times, const Device& device, size_t size, bool is_touched) {
  const Pages pages(size, is_touched);
  ibv_mr* region = nullptr;
  times.take("register", [&] { region = pages.register_with(device); });
  times.take("deregister", [&] { deregister(region); });
}

void time_copies(Times& times, size_t size) {
  const Pages source(size, true);
  Pages target(size, false);
  times.take("copy_to_fresh", [&] { target.copy_from(source); });
  times.take("copy_to_touched", [&] { target.copy_from(source); });
}

void register_while_watched(const Device& device, size_t size, bool is_touched) {
  const Pages pages(size, is_touched);
  std::printf("ready %d\n", ::getpid());
  std::fflush(stdout);
  std::getchar();
  ibv_mr* const region = pages.register_with(device);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  deregister(region);
  std::puts("done");
  std::fflush(stdout);
  while (std::getchar() != EOF) continue;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  if (argc != 4) fail("start", "the arguments are BYTES touched|untouched SECONDS");
  const size_t size = std::strtoull(argv[1], nullptr, 10);
  const bool is_touched = std::string_view(argv[2]) == "touched";
  const Device device("urnic0");
  // A process's first registration also sets the shim up.
  Times warm_up;
  time_registration(warm_up, device, ::getpagesize(), true);

  Times times;
  const Stopwatch watch;
  do {
    time_registration(times, device, size, is_touched);
    time_copies(times, size);
  } while (watch.seconds() < std::strtod(argv[3], nullptr));
  times.print_medians();
  register_while_watched(device, size, is_touched);
}
