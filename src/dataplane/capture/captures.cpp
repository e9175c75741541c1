#include "dataplane/capture/captures.h"

#include <algorithm>

namespace urnic::dataplane {

uint64_t Captures::detach(Recorder& recorder) {
  const auto found = std::ranges::find(watchers_, &recorder, &Watcher::recorder);
  const uint64_t missed = found->missed;
  watchers_.erase(found);
  recorder.publish();
  return missed;
}

Recorder::Note* Captures::add(Watcher& watcher, const wire::Packet& packet, Recorder::Note note) {
  steering::Key key{};
  key.extract(packet, steering::kAllWords);
  if (!watcher.recorder->wants(key, note.is_sent)) return nullptr;
  note.interface = watcher.interface;
  Recorder::Note* added = watcher.recorder->add(packet.frame, note);
  if (added == nullptr) {
    ++watcher.missed;
    counters_.add(transport::Counter::kCaptureMissed);
  }
  return added;
}

void Captures::record(const wire::Packet& packet, const Recorder::Note& note) {
  for (Watcher& watcher : watchers_) add(watcher, packet, note);
}

void Captures::begin_arrival(const wire::Packet& packet, Scars scars, bool is_echo) {
  for (Watcher& watcher : watchers_) {
    watcher.skipped_arrival = is_echo && scars == 0 && watcher.recorder->setup().skips_echoes;
    watcher.arrival = watcher.skipped_arrival ? nullptr : add(watcher, packet, {.scars = scars});
  }
}

void Captures::end_arrival(const wire::Packet& packet, std::optional<transport::Counter> drop) {
  if (!drop) return;
  for (Watcher& watcher : watchers_) {
    if (watcher.arrival != nullptr) watcher.arrival->drop = drop;
    if (watcher.skipped_arrival) add(watcher, packet, {.drop = drop});
  }
}

void Captures::publish() const {
  for (const Watcher& watcher : watchers_) watcher.recorder->publish();
}

}  // namespace urnic::dataplane
