#include "provider/memory/memory_lock.h"

#include <mutex>

namespace urnic::provider {
namespace {

// None of these has a destructor, as a program may deregister from its own exit handlers.
constinit std::mutex memory_mutex;
constinit std::atomic<pthread_t> memory_lock_holder{};
constinit PageTable* page_table = nullptr;
constinit AdvisedPages* advised_pages = nullptr;

}  // namespace

MemoryLock::MemoryLock() {
  memory_mutex.lock();
  memory_lock_holder.store(::pthread_self(), std::memory_order_relaxed);
}

MemoryLock::~MemoryLock() {
  if (page_table != nullptr) page_table->close_file_if_unused();
  memory_lock_holder.store({}, std::memory_order_relaxed);
  memory_mutex.unlock();
}

bool MemoryLock::is_held_here() {
  return memory_lock_holder.load(std::memory_order_relaxed) == ::pthread_self();
}

// NOLINTBEGIN(readability-convert-member-functions-to-static): only a holder may call these.
PageTable& MemoryLock::table() const {
  if (page_table == nullptr) page_table = bare_new<PageTable>();
  return *page_table;
}

AdvisedPages& MemoryLock::advised() const {
  if (advised_pages == nullptr) advised_pages = bare_new<AdvisedPages>();
  return *advised_pages;
}

void MemoryLock::start_new_table(bool closes_file) const {
  if (page_table != nullptr) std::exchange(page_table, nullptr)->abandon(closes_file);
}
// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace urnic::provider
