#include "dataplane/capture/captures.h"

#include <algorithm>

namespace urnic::dataplane {

uint64_t Captures::detach(Recorder& recorder) {
  const auto found = std::ranges::find(watchers_, &recorder, &Watcher::recorder);
  const uint64_t missed = found->missed;
  watchers_.erase(found);
  return missed;
}

void Captures::record(const wire::Packet& packet, Recorder::Note note, bool is_echo) {
  if (note.time == Time{}) note.time = clock_();
  steering::Key key{};
  key.extract(packet, steering::kAllWords);
  const bool is_plain_echo = is_echo && note.impairments == 0 && !note.drop;
  for (Watcher& watcher : watchers_) {
    Recorder& recorder = *watcher.recorder;
    if (!recorder.wants(key, note.is_sent)) continue;
    if (is_plain_echo && recorder.setup().skips_echoes) continue;
    note.interface = watcher.interface;
    if (recorder.add(lcore_, packet.frame, note)) continue;
    ++watcher.missed;
    counters_.add(transport::Counter::kCaptureMissed);
  }
}

}  // namespace urnic::dataplane
