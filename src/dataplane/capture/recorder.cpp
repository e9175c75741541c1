#include "dataplane/capture/recorder.h"

#include <bit>
#include <chrono>

namespace urnic::dataplane {

Recorder::Recorder(const Setup& setup, unsigned lcores) : setup_(setup) {
  constexpr size_t kBytesInAll = size_t{64} << 20;
  constexpr size_t kFewestBytesEach = size_t{16} << 20;
  for (unsigned lcore = 0; lcore < lcores; ++lcore) {
    rings_.emplace_back(std::max(kBytesInAll / std::bit_ceil(lcores), kFewestBytesEach));
  }
}

bool Recorder::add(unsigned lcore, wire::Bytes frame, Note note) {
  note.length = frame.size();
  return rings_[lcore].push(note, frame.first(std::min<size_t>(frame.size(), setup_.snap_length)));
}

bool Recorder::take(const std::function<void(const Note&, uint64_t, wire::Bytes)>& visit) {
  constexpr size_t kBytesAtOnce = size_t{256} << 10;
  // A later frame waits for the next call, since its cause may be in a ring that was just read.
  const Time cutoff = read_clock();
  size_t bytes = 0;
  while (bytes < kBytesAtOnce) {
    FrameRing<Note>* earliest = nullptr;
    Time time = cutoff;
    for (FrameRing<Note>& ring : rings_) {
      const auto* record = ring.front();
      if (record == nullptr || record->note.time > time) continue;
      earliest = &ring;
      time = record->note.time;
    }
    if (earliest == nullptr) break;
    const auto& record = *earliest->front();
    visit(record.note, (time + to_calendar_).count(), record.frame());
    bytes += sizeof(record) + record.length;
    earliest->pop();
  }
  return bytes != 0;
}

}  // namespace urnic::dataplane
