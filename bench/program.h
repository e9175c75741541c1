// What the measuring programs share.
#pragma once

#include <poll.h>
#include <sys/resource.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace bench {

[[noreturn]] inline void fail(const char* what, const char* why) {
  std::fprintf(stderr, "%s: cannot %s: %s\n", program_invocation_short_name, what, why);
  std::_Exit(EXIT_FAILURE);
}

inline void check(bool ok, const char* what) {
  if (!ok) fail(what, std::strerror(errno));
}

/// For calls that return an errno.
inline void check_status(int status, const char* what) {
  if (status != 0) fail(what, std::strerror(status));
}

/// The program's only argument.
inline double positive_argument(int argc, char** argv, const char* name) {
  char* end = nullptr;
  const double value = argc == 2 ? std::strtod(argv[1], &end) : 0;
  if (value > 0 && value < 1e6 && *end == '\0') return value;
  std::fprintf(stderr, "usage: %s %s\n", program_invocation_short_name, name);
  std::exit(EXIT_FAILURE);
}

/// Prints `word` for the runner, then reads the input up to the character `until`.
inline void say_and_wait(const char* word, int until) {
  std::puts(word);
  std::fflush(stdout);
  for (int read = 0; read != until && read != EOF;) read = std::getchar();
}

/// Whether the input has something to read, or has ended, within `milliseconds`.
inline bool has_input(int milliseconds) {
  pollfd input{.fd = fileno(stdin), .events = POLLIN};
  return ::poll(&input, 1, milliseconds) > 0;
}

/// Each open context takes several descriptors, so the usual soft limit of 1,024 is too low.
inline void raise_descriptor_limit() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
}

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Calls `step`, which returns how much it did, for `seconds` after a warm-up. Gives that a second.
template <typename Step>
double rate_of(double seconds, Step step) {
  for (const Stopwatch warm_up; warm_up.seconds() < seconds / 10;) step();
  const Stopwatch watch;
  size_t done = 0;
  while (watch.seconds() < seconds) done += step();
  return static_cast<double>(done) / watch.seconds();
}

}  // namespace bench
