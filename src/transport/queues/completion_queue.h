// The daemon's end of a completion queue.
#pragma once

#include <boost/intrusive/list.hpp>
#include <utility>

#include "abi/completion_queue.h"
#include "transport/diagnostics/activity.h"
#include "transport/event.h"

namespace urnic::transport {

class CompletionQueue : public boost::intrusive::list_base_hook<
                            boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
 public:
  /// The queues that have *news*: something for which a thread that polls them may be waiting.
  using NewsList =
      boost::intrusive::list<CompletionQueue, boost::intrusive::constant_time_size<false>>;

  struct Setup {
    Mapped<abi::CompletionRing> memory;
    Notifier channel;
    Notifier events;
    bool ignore_overrun = false;
  };

  explicit CompletionQueue(Setup setup) : setup_(std::move(setup)) {}

  /// Says that a push will follow in this burst. The program read that entry's line on the last
  /// lap, and taking it back can then overlap the work on other packets.
  void expect();
  /// Starts to fetch the program's count, if the next push will have to wait for it.
  void prefetch_if_full() {
    if (pushed_ - polled_ == ring().depth()) __builtin_prefetch(&ring().record().polled);
  }
  /// False if the queue has overflowed, now or before.
  bool push(const abi::Completion& completion, bool solicited);

  /// Shows the program the entries just pushed, with an event if the queue is armed for one.
  void announce();

  /// For a queue that was armed with entries in it. As on mlx5, they raise the event too, unless
  /// they have been polled or have each had an event already.
  void notify_if_armed() { notify_from(pushed_ - count_unpolled()); }

  /// From now on the queue joins `list`, unless that is null, whenever it has news.
  void report_news_to(NewsList* list) {
    unlink();
    news_list_ = list;
  }
  /// New entries are news, and so is a peer's write to memory through one of the queue's QPs.
  void note_news() {
    if (news_list_ != nullptr && !is_linked()) news_list_->push_back(*this);
  }

  /// True once, after the queue has overflowed. The caller then raises IBV_EVENT_CQ_ERR.
  bool take_unreported_overrun() { return overrun_ && !std::exchange(overrun_is_known_, true); }

  /// Throws abi::Error if the entries not yet polled do not fit.
  void resize(Mapped<abi::CompletionRing> memory);

  [[nodiscard]] const Setup& setup() const { return setup_; }
  /// Of the entries that have not been polled.
  [[nodiscard]] Occupancy occupancy() const {
    const abi::CompletionRing& entries = setup_.memory.ring;
    return {std::min(pushed_ - entries.record().polled.load(), pushed_ - polled_), entries.depth()};
  }
  [[nodiscard]] bool has_overrun() const { return overrun_; }

 private:
  [[nodiscard]] abi::CompletionRing& ring() { return setup_.memory.ring; }
  uint32_t count_unpolled();
  void notify_from(uint32_t first);

  Setup setup_;
  NewsList* news_list_ = nullptr;
  uint32_t pushed_ = 0;
  uint32_t expected_ = 0;
  uint32_t polled_ = 0;         ///< as last read
  uint32_t solicited_end_ = 0;  ///< one past the newest solicited entry
  uint32_t announced_ = 0;
  uint32_t notified_end_ = 0;  ///< one past the entry that raised the last event
  bool overrun_ = false;
  bool overrun_is_known_ = false;
};

}  // namespace urnic::transport
