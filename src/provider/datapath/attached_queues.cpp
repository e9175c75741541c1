#include "provider/datapath/attached_queues.h"

namespace urnic::provider {

AttachedQueues::Link AttachedQueues::add(Queue queue, uint32_t qp_number) {
  const std::scoped_lock lock(mutex_);
  const auto position = entries_.insert(entries_.end(), {queue, qp_number});
  return {this, [position](AttachedQueues* own) {
            const std::scoped_lock lock(own->mutex_);
            own->entries_.erase(position);
          }};
}

bool AttachedQueues::any() {
  const std::scoped_lock lock(mutex_);
  return !entries_.empty();
}

std::vector<abi::Completion> AttachedQueues::flush(size_t room) {
  const std::scoped_lock lock(mutex_);
  std::vector<abi::Completion> flushed;
  for (size_t left = entries_.size(); left != 0 && flushed.size() < room; --left) {
    const Entry& entry = entries_.front();
    const size_t first = flushed.size();
    std::visit([&](auto* queue) { queue->flush(room - first, flushed); }, entry.queue);
    for (abi::Completion& completion : std::span(flushed).subspan(first)) {
      completion.qp_number = entry.qp_number;
      completion.status = IBV_WC_WR_FLUSH_ERR;
    }
    // The next call starts with the queues that this one did not reach.
    entries_.splice(entries_.end(), entries_, entries_.begin());
  }
  has_flushed_ |= !flushed.empty();
  return flushed;
}

bool AttachedQueues::lacks_flush_completion() {
  const std::scoped_lock lock(mutex_);
  return !has_flushed_ && std::ranges::any_of(entries_, [](const Entry& entry) {
    const auto* receives = std::get_if<ReceiveQueue*>(&entry.queue);
    return receives != nullptr && (*receives)->is_shared();
  });
}

}  // namespace urnic::provider
