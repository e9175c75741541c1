// How long it takes to tell another core something through memory, and to hear its answer. A post
// and its completion can take no less. Prints microseconds.

#include <atomic>
#include <thread>

#include "program.h"

int main(int argc, char** argv) {
  using namespace bench;
  const double seconds = positive_argument(argc, argv, "SECONDS");
  // Apart by two cache lines, since some processors fetch them in pairs.
  alignas(128) std::atomic<uint64_t> asked = 0;
  alignas(128) std::atomic<uint64_t> answered = 0;
  const std::jthread other([&](const std::stop_token& stop) {
    for (uint64_t last = 0; !stop.stop_requested();) {
      if (const uint64_t question = asked.load(); question != last) {
        answered.store(last = question, std::memory_order_release);
      }
    }
  });
  uint64_t question = 0;
  const double rate = rate_of(seconds, [&] {
    constexpr size_t kBetweenLooksAtClock = 32;
    for (size_t i = 0; i < kBetweenLooksAtClock; ++i) {
      asked.store(++question, std::memory_order_release);
      while (answered.load() != question) continue;
    }
    return kBetweenLooksAtClock;
  });
  std::printf("us %f\n", 1e6 / rate);
}
