// The program's end of a context's doorbells: one page for each lcore that serves its queues.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "abi/doorbell.h"
#include "provider/daemon/connection.h"

namespace urnic::provider {

class DoorbellPages {
 public:
  /// `file` holds the page that is passed to abi::Open, whose reply has `wake_fd`.
  void set_first(const abi::Fd& file, abi::Fd wake_fd) { map(0, file, std::move(wake_fd)); }
  /// Gets the page of a new queue pair's doorbell, unless it has that page. Throws abi::Error.
  void prepare(Connection& connection, uint32_t doorbell);

  [[nodiscard]] abi::DoorbellPage& first() const {
    return *pages_.front().doorbells.load(std::memory_order_relaxed);
  }

  void ring(uint32_t doorbell) const {
    const Page& page = pages_[abi::page_of_doorbell(doorbell)];
    // Acquire: pairs with the release in map(). A CQ may name a page that could not be had.
    abi::DoorbellPage* doorbells = page.doorbells.load(std::memory_order_acquire);
    if (doorbells != nullptr && doorbells->ring(abi::slot_of_doorbell(doorbell))) wake(page);
  }

 private:
  struct Page {
    std::atomic<abi::DoorbellPage*> doorbells = nullptr;
    std::optional<abi::Mapping> memory;
    std::optional<PrivateFd> wake_fd;
  };

  void map(uint32_t index, const abi::Fd& file, abi::Fd wake_fd);
  static void wake(const Page& page);

  std::mutex preparing_;
  std::array<Page, abi::kMaxDoorbellPages> pages_;
};

}  // namespace urnic::provider
