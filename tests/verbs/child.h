// For tests that need a second program.
#pragma once

#include <sys/wait.h>

#include <csignal>
#include <functional>

#include "fixture.h"

namespace urnic::verbs {

/// A process that is killed when this goes. It must not end sooner.
class Child {
 public:
  explicit Child(const std::function<void()>& body) : pid_(::fork()) {
    if (pid_ < 0) must(errno);
    if (pid_ != 0) return;
    try {
      body();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "a child failed: %s\n", error.what());
    }
    ::_exit(1);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    ::kill(pid_, SIGKILL);
    int status = 0;
    ::waitpid(pid_, &status, 0);
    EXPECT_EQ(status, SIGKILL);
  }

  void await_stop() const {
    siginfo_t info{};
    ::waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT);
    ASSERT_EQ(info.si_code, CLD_STOPPED);
  }

 private:
  pid_t pid_;
};

}  // namespace urnic::verbs
