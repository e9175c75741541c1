#include "provider/daemon/doorbell_pages.h"

#include <sys/syscall.h>

namespace urnic::provider {

void DoorbellPages::map(uint32_t index, const abi::Fd& file, abi::Fd wake_fd) {
  Page& page = pages_[index];
  page.memory.emplace(file, sizeof(abi::DoorbellPage));
  page.wake_fd.emplace(std::move(wake_fd));
  page.doorbells.store(reinterpret_cast<abi::DoorbellPage*>(page.memory->bytes().data()),
                       std::memory_order_release);
}

void DoorbellPages::prepare(Connection& connection, uint32_t doorbell) {
  const uint32_t index = abi::page_of_doorbell(doorbell);
  const std::scoped_lock lock(preparing_);
  if (pages_[index].doorbells.load(std::memory_order_relaxed) != nullptr) return;
  std::vector<abi::Fd> received;
  connection.call(abi::GetDoorbellPage{index}, {}, &received);
  const abi::Fd file = take_fd(received, 0);
  map(index, file, take_fd(received, 1));
}

void DoorbellPages::wake(const Page& page) {
  // Not write(), which is a cancellation point: the caller may hold a queue's lock.
  const uint64_t one = 1;
  ::syscall(SYS_write, page.wake_fd->get(), &one, sizeof(one));
}

}  // namespace urnic::provider
