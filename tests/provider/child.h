#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>

namespace urnic::provider {

/// Ends a forked child, with a status that says whether its expectations held.
[[noreturn]] inline void end_child() {
  std::fflush(nullptr);
  ::_exit(testing::Test::HasFailure() ? 1 : 0);
}

/// For checks that change the process for good.
template <typename Body>
void run_in_child(const Body& body) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child == 0) {
    body();
    end_child();
  }
  int status = -1;
  EXPECT_EQ(TEMP_FAILURE_RETRY(::waitpid(child, &status, 0)), child);
  EXPECT_EQ(status, 0);
}

}  // namespace urnic::provider
