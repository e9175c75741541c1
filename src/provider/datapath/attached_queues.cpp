#include "provider/datapath/attached_queues.h"

namespace urnic::provider {

Feeders::Place Feeders::add(Queue queue, uint32_t qp_number) {
  const std::scoped_lock lock(mutex_);
  const auto position = feeders_.insert(feeders_.end(), {queue, qp_number});
  return {this, [position](Feeders* own) {
            const std::scoped_lock lock(own->mutex_);
            own->feeders_.erase(position);
          }};
}

bool Feeders::any() {
  const std::scoped_lock lock(mutex_);
  return !feeders_.empty();
}

std::vector<abi::Completion> Feeders::flush(size_t room) {
  const std::scoped_lock lock(mutex_);
  std::vector<abi::Completion> flushed;
  for (size_t left = feeders_.size(); left != 0 && flushed.size() < room; --left) {
    const Feeder& feeder = feeders_.front();
    const size_t first = flushed.size();
    std::visit([&](auto* queue) { queue->flush(room - first, flushed); }, feeder.queue);
    for (abi::Completion& completion : std::span(flushed).subspan(first)) {
      completion.qp_number = feeder.qp_number;
      completion.status = IBV_WC_WR_FLUSH_ERR;
    }
    // The next call starts with those that this one did not reach.
    feeders_.splice(feeders_.end(), feeders_, feeders_.begin());
  }
  has_flushed_ |= !flushed.empty();
  return flushed;
}

bool Feeders::has_missed_out() {
  const std::scoped_lock lock(mutex_);
  return !has_flushed_ && std::ranges::any_of(feeders_, [](const Feeder& feeder) {
    const auto* receives = std::get_if<ReceiveQueue*>(&feeder.queue);
    return receives != nullptr && (*receives)->is_shared();
  });
}

}  // namespace urnic::provider
