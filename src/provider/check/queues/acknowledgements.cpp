#include "provider/check/queues/acknowledgements.h"

namespace urnic::provider::check {

void Acknowledgements::note_event(const ibv_context& context, const uint32_t& acknowledged,
                                  const char* what, const Stack* stack) {
  Given& given = given_.try_emplace(&acknowledged, Given{&context, what, stack}).first->second;
  given.last_stack = stack;
  ++given.count;
}

uint32_t Acknowledgements::owed_of(const Entry& entry) {
  return entry.second.count - __atomic_load_n(entry.first, __ATOMIC_RELAXED);
}

bool Acknowledgements::is_any_owed(const uint32_t& acknowledged) const {
  const auto found = given_.find(&acknowledged);
  return found != given_.end() && owed_of(*found) != 0;
}

bool Acknowledgements::is_any_owed(const ibv_context* context) const {
  return std::ranges::any_of(given_, [&](const Entry& entry) {
    return (context == nullptr || entry.second.context == context) && owed_of(entry) != 0;
  });
}

void Acknowledgements::report(const Entry& entry, Place end) {
  const Given& given = entry.second;
  const uint32_t owed = owed_of(entry);
  if (owed == 0) return;
  findings_.report({Kind::kEventNotAcknowledged,
                    {given.context},
                    {Place{"the last event was taken", given.last_stack}, end}},
                   "the program took %u of %s and acknowledged %u, so destroying it waits for ever",
                   given.count, given.what, given.count - owed);
}

void Acknowledgements::close(const uint32_t& acknowledged, Place end) {
  const auto found = given_.find(&acknowledged);
  if (found == given_.end()) return;
  report(*found, end);
  given_.erase(found);
}

void Acknowledgements::close(const ibv_context* context, Place end) {
  std::erase_if(given_, [&](const Entry& entry) {
    if (context != nullptr && entry.second.context != context) return false;
    report(entry, end);
    return true;
  });
}

}  // namespace urnic::provider::check
