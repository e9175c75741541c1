// A POSIX semaphore. The standard library's yields the processor before it sleeps, which on a busy
// machine costs the waiter a rival's whole time slice.
#pragma once

#include <semaphore.h>
#include <unistd.h>

#include <cerrno>

namespace urnic::dataplane {

class Semaphore {
 public:
  Semaphore() { ::sem_init(&semaphore_, 0, 0); }
  Semaphore(const Semaphore&) = delete;
  Semaphore& operator=(const Semaphore&) = delete;
  ~Semaphore() { ::sem_destroy(&semaphore_); }

  void post() { ::sem_post(&semaphore_); }
  void wait() { TEMP_FAILURE_RETRY(::sem_wait(&semaphore_)); }

 private:
  sem_t semaphore_{};
};

}  // namespace urnic::dataplane
