#include "dataplane/lcore/doorbell_set.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

namespace urnic::dataplane {
namespace {

/// With so few, reading them all costs less than looking at their eventfds.
constexpr size_t kMostNeverParked = 8;
constexpr auto kReviewInterval = std::chrono::milliseconds(10);
/// So that a program cannot make one wake-up take long. Its other threads' naps soon run out.
constexpr int kMostThreadsWoken = 16;

}  // namespace

void DoorbellSet::add(Doorbells& doorbells) {
  doorbells.announce_contention(contention_);
  doorbells.report_news_to(&news_);
  all_.push_back(&doorbells);
  doorbells.is_parked = true;
  unpark(doorbells);
}

void DoorbellSet::remove(Doorbells& doorbells) {
  doorbells.report_news_to(nullptr);
  std::erase(all_, &doorbells);
  std::erase_if(active_, [&](const Active& active) { return active.doorbells == &doorbells; });
}

bool DoorbellSet::answer(Time now, bool goes_on_polling) {
  if (now >= next_review_) [[unlikely]] {
    next_review_ = now + kReviewInterval;
    if (all_.size() > kMostNeverParked) park_idle();
  }
  bool any = false;
  for (Active& active : active_) {
    if (active.doorbells->answer(goes_on_polling)) any = active.has_rung = true;
  }
  return any;
}

void DoorbellSet::park_idle() {
  for (Active& active : active_) {
    if (std::exchange(active.has_rung, false)) continue;
    active.doorbells->is_parked = active.doorbells->announce_sleep();
    if (!active.doorbells->is_parked) active.doorbells->page().announce_waking();
  }
  std::erase_if(active_, [](const Active& active) { return active.doorbells->is_parked; });
}

void DoorbellSet::unpark(Doorbells& doorbells) {
  if (!std::exchange(doorbells.is_parked, false)) return;
  doorbells.page().announce_waking();
  active_.push_back({&doorbells, true});
}

bool DoorbellSet::announce_sleep() {
  bool is_quiet = true;
  for (const Active& active : active_) is_quiet &= active.doorbells->announce_sleep();
  return is_quiet;
}

void DoorbellSet::announce_waking() {
  for (const Active& active : active_) active.doorbells->page().announce_waking();
}

/// A program whose doorbells are parked may still poll for what it receives.
void DoorbellSet::announce_contention(abi::Contention contention) {
  if (std::exchange(contention_, contention) == contention) return;
  for (Doorbells* doorbells : all_) doorbells->announce_contention(contention);
}

bool DoorbellSet::end_naps() {
  if (news_.empty()) return false;
  // Pairs with the fence in announce_nap(). No nap begins while there are cores to spare, so the
  // fence is then saved, and a nap that begins just as the contention ends may have to run out.
  if (contention_ != abi::Contention::kNone) std::atomic_thread_fence(std::memory_order_seq_cst);
  bool any = false;
  news_.clear_and_dispose([&](const transport::CompletionQueue* cq) {
    abi::NapWord& word = cq->setup().memory.ring.record().nap_word;
    if (!word.end_naps()) return;
    ::syscall(SYS_futex, &word, FUTEX_WAKE, kMostThreadsWoken);
    any = true;
  });
  return any;
}

}  // namespace urnic::dataplane
