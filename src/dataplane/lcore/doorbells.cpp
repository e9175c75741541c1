#include "dataplane/lcore/doorbells.h"

#include <sys/eventfd.h>

namespace urnic::dataplane {
namespace {

void set_news_list(const Doorbells::Target& target, transport::CompletionQueue::NewsList* list) {
  if (auto* const* cq = std::get_if<transport::CompletionQueue*>(&target))
    (*cq)->report_news_to(list);
}

}  // namespace

Doorbells::Doorbells(std::shared_ptr<abi::Mapping> memory, abi::DoorbellPage& first_page)
    : memory_(std::move(memory)),
      first_page_(first_page),
      wake_fd_(abi::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")) {
}

uint32_t Doorbells::assign(Target target) {
  if (free_slots_.empty()) {
    free_slots_.push_back(targets_.size());
    targets_.emplace_back();
  }
  const uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  targets_[slot] = target;
  set_news_list(target, news_list_);
  return slot;
}

void Doorbells::release(uint32_t slot) {
  unfollow();
  last_to_ring_ = nullptr;
  set_news_list(std::exchange(targets_[slot], {}), nullptr);
  free_slots_.push_back(slot);
}

void Doorbells::report_news_to(transport::CompletionQueue::NewsList* list) {
  news_list_ = list;
  for (const Target& target : targets_) set_news_list(target, list);
}

bool Doorbells::answer(bool goes_on_polling) {
  const bool has_new_posts = followed_ != nullptr && followed_->send_queue().has_new_posts();
  if (has_new_posts) followed_->ring_doorbell();
  const bool rang = page().drain(targets_.size(), [&](uint32_t slot) {
    if (auto* const* qp = std::get_if<transport::QueuePair*>(&targets_[slot])) {
      if (std::exchange(last_to_ring_, *qp) == *qp && goes_on_polling && followed_ != *qp) {
        unfollow();
        followed_ = *qp;
        followed_->send_queue().follow();
      }
      (*qp)->ring_doorbell();
    } else if (auto* const* cq = std::get_if<transport::CompletionQueue*>(&targets_[slot])) {
      (*cq)->notify_if_armed();
    }
  });
  return has_new_posts || rang;
}

bool Doorbells::announce_sleep() { return unfollow() && page().announce_sleep(); }

/// False if a post had slipped in.
bool Doorbells::unfollow() {
  transport::QueuePair* qp = std::exchange(followed_, nullptr);
  if (qp == nullptr || qp->send_queue().unfollow()) return true;
  qp->ring_doorbell();
  return false;
}

}  // namespace urnic::dataplane
