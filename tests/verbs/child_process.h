// A forked child whose failures show in its exit status.
#pragma once

#include <unistd.h>

#include <cstdio>

#include "verbs/fixture.h"

namespace urnic::verbs {

/// Runs `body` in a child, whose exit status says whether the body's checks held.
pid_t start_process(const auto& body) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child < 0) must(errno);
  if (child != 0) return child;
  ::alarm(std::chrono::ceil<std::chrono::seconds>(2 * kPatience).count());
  EXPECT_NO_THROW(body());
  std::fflush(nullptr);
  ::_exit(testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace urnic::verbs
