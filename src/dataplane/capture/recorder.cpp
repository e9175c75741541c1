#include "dataplane/capture/recorder.h"

#include <chrono>

namespace urnic::dataplane {

size_t Recorder::after(size_t position, size_t captured) {
  constexpr size_t kLargest = sizeof(Record) + UINT16_MAX + alignof(Record);
  position += sizeof(Record) + captured + -captured % alignof(Record);
  const size_t room = kBytes - position % kBytes;
  return room < kLargest ? position + room : position;
}

Recorder::Note* Recorder::add(wire::Bytes frame, const Note& note) {
  const size_t captured = std::min<size_t>(frame.size(), setup_.snap_length);
  const size_t end = after(added_, captured);
  // Acquire: pairs with the release in take(), after the reader has finished with those bytes.
  if (end - taken_.load(std::memory_order_acquire) > kBytes) return nullptr;
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  auto* record = new (&bytes_[std::exchange(added_, end) % kBytes])
      Record{static_cast<uint64_t>(now.count()), static_cast<uint16_t>(frame.size()),
             static_cast<uint16_t>(captured), note};
  std::copy_n(frame.data(), captured, reinterpret_cast<uint8_t*>(record + 1));
  return &record->note;
}

bool Recorder::take(const std::function<void(const Record&, wire::Bytes)>& visit) {
  constexpr size_t kBytesAtOnce = size_t{256} << 10;
  const size_t start = taken_.load(std::memory_order_relaxed);
  // Acquire: pairs with publish(), which follows the writes of the records.
  const size_t end = published_.load(std::memory_order_acquire);
  size_t position = start;
  while (position != end && position - start < kBytesAtOnce) {
    const auto* record = reinterpret_cast<const Record*>(&bytes_[position % kBytes]);
    visit(*record, {reinterpret_cast<const uint8_t*>(record + 1), record->captured});
    position = after(position, record->captured);
  }
  taken_.store(position, std::memory_order_release);
  return position != start;
}

}  // namespace urnic::dataplane
