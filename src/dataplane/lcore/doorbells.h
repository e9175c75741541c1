// The daemon's end of one page of doorbells, through which a device context reaches one lcore. A QP
// that rings twice running is followed: its send queue is polled instead, which saves each post
// several cache misses on both sides.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "abi/doorbell.h"
#include "abi/fd.h"
#include "transport/queue_pair.h"

namespace urnic::dataplane {

class Doorbells {
 public:
  using Target = std::variant<std::monostate, transport::QueuePair*, transport::CompletionQueue*>;

  /// `memory` holds a DoorbellPage. The program reads of contention in `first_page`, which must
  /// outlive this.
  Doorbells(std::shared_ptr<abi::Mapping> memory, abi::DoorbellPage& first_page);

  [[nodiscard]] abi::DoorbellPage& page() const {
    return *reinterpret_cast<abi::DoorbellPage*>(memory_->bytes().data());
  }
  /// What the program writes to when it finds the daemon asleep.
  [[nodiscard]] const abi::Fd& wake_fd() const { return wake_fd_; }

  uint32_t assign(Target target);
  void release(uint32_t slot);

  /// False if there was no post. It follows a QP only if the lcore `goes_on_polling`.
  bool answer(bool goes_on_polling);
  /// False if there has been a post, so that the lcore must stay awake.
  bool announce_sleep();
  void announce_contention(abi::Contention contention) { first_page_.set_contention(contention); }
  /// For the CQs that have a slot, now or later.
  void report_news_to(transport::CompletionQueue::NewsList* list);

  bool is_parked = false;  ///< for its DoorbellSet

 private:
  bool unfollow();

  std::shared_ptr<abi::Mapping> memory_;
  abi::DoorbellPage& first_page_;
  abi::Fd wake_fd_;
  transport::CompletionQueue::NewsList* news_list_ = nullptr;
  std::vector<Target> targets_;
  std::vector<uint32_t> free_slots_;
  transport::QueuePair* last_to_ring_ = nullptr;
  transport::QueuePair* followed_ = nullptr;
};

}  // namespace urnic::dataplane
