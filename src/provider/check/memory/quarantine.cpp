#include "provider/check/memory/quarantine.h"

namespace urnic::provider::check {

void Quarantine::add(const Block& block) {
  // The allocator is to see a second free() of the block, and complain.
  if (Kept* earlier = by_address_.find(block.bytes)) {
    release(*earlier);
    due_.push_back(block);
    return;
  }
  while (kept_.size() >= kMaxBlocks ||
         (!kept_.empty() && kept_bytes_ + block.bytes.length() > kMaxBytes)) {
    release(kept_.front());
  }
  const auto position = kept_.emplace(kept_.end(), block);
  position->position = position;
  by_address_.add(*position);
  kept_bytes_ += block.bytes.length();
}

void Quarantine::release_unpinned(Range bytes) {
  std::pmr::vector<Kept*> unpinned(due_.get_allocator());
  by_address_.for_each(bytes, [&](Kept& block) {
    if (!regions_.pins(block.bytes)) unpinned.push_back(&block);
  });
  for (Kept* block : unpinned) release(*block);
}

void Quarantine::release(Kept& block) {
  regions_.forget_free(block.bytes);
  due_.push_back({block.bytes, block.free_now});
  kept_bytes_ -= block.bytes.length();
  kept_.erase(block.position);
}

std::optional<Quarantine::Block> Quarantine::take_due() {
  if (due_.empty()) return std::nullopt;
  const Block block = due_.back();
  due_.pop_back();
  return block;
}

}  // namespace urnic::provider::check
