#include "provider/check/checker.h"

namespace urnic::provider::check {

Checker::Checker(const Settings& settings) : settings(settings) {
  if (settings.timing_seed) held_sends.emplace(*settings.timing_seed);
}

Checker& Checker::start(const Settings& settings) {
  Checker* known = current.load(std::memory_order_acquire);
  if (known != nullptr && !known->is_inherited()) return *known;
  auto fresh = std::make_unique<Checker>(settings);
  fresh->inherited_ = known;
  return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

void Checker::free_released_blocks() {
  const auto take = [&] {
    const std::scoped_lock lock(mutex);
    return quarantine.take_due();
  };
  while (const std::optional<Quarantine::Block> block = take())
    block->free_now(reinterpret_cast<void*>(block->bytes.start));
}

}  // namespace urnic::provider::check
