#include "mad/rmpp.h"

#include <algorithm>

namespace urnic::mad {
namespace {

using namespace std::chrono_literals;

constexpr size_t kPayloadOffset = sizeof(Header) + sizeof(RmppHeader);
constexpr size_t kPayloadBytes = kMadBytes - kPayloadOffset;
constexpr uint32_t kWindow = 32;
constexpr unsigned kRetries = 7;
constexpr auto kAckTimeout = 250ms;
/// A receiver waits this long for the next segment, and as long again in case it must repeat its
/// last acknowledgement.
constexpr auto kSegmentTimeout = 3s;
constexpr uint8_t kNoResponseTime = 0x1f << 3;

/// Where the data starts, after the class's own header that each segment repeats. Zero if the class
/// has no RMPP.
size_t data_offset(const Message& message) {
  const uint8_t management_class = message.header().management_class;
  if (management_class == kClassSa) return 56;
  const bool is_device_class =
      management_class == 0x06 || management_class == 0x10 || management_class == 0x12;
  if (is_device_class) return 64;
  return management_class >= 0x30 && management_class <= 0x4f ? 40 : 0;
}

RmppHeader rmpp_header(const Message& message) { return message.read<RmppHeader>(sizeof(Header)); }

Message segment_of(const Message& message, uint32_t number, uint32_t segments) {
  const size_t offset = data_offset(message);
  const size_t room = kMadBytes - offset;
  const wire::Bytes data = wire::Bytes(message.bytes).subspan(offset);
  const wire::Bytes rest = data.subspan((number - 1) * room);
  Message segment(wire::Bytes(message.bytes).first(offset));
  segment.bytes.resize(kMadBytes);
  std::ranges::copy(rest.first(std::min(room, rest.size())), &segment.bytes[offset]);

  RmppHeader header{RmppHeader::kVersion, RmppHeader::kData, kNoResponseTime | RmppHeader::kActive,
                    0, Be32(number)};
  const size_t repeated = offset - kPayloadOffset;
  if (number == segments) {
    header.flags |= RmppHeader::kLast;
    header.length_or_window.set(repeated + rest.size());
  }
  if (number == 1) {
    header.flags |= RmppHeader::kFirst;
    header.length_or_window.set(repeated * segments + data.size());
  }
  segment.write(sizeof(Header), header);
  return segment;
}

}  // namespace

bool Rmpp::is_active(const Message& message) {
  return data_offset(message) != 0 && (rmpp_header(message).flags & RmppHeader::kActive) != 0;
}

void Rmpp::send(const Peer& peer, Message message) {
  if (!can_send()) return;
  const Header& header = message.header();
  const Key key{peer.remote.bytes, header.transaction_id.get(), header.is_response()};
  // A repeated request must not restart an answer that is already on its way.
  const auto [position, is_new] = sending_.try_emplace(key, clock_);
  if (!is_new) return;
  const size_t offset = data_offset(message);
  message.bytes.resize(std::max(message.bytes.size(), offset));
  const size_t room = kMadBytes - offset;
  Sending& transfer = position->second;
  transfer.peer = peer;
  transfer.segments = std::max<size_t>((message.bytes.size() - offset + room - 1) / room, 1);
  transfer.message = std::move(message);
  send_window(key, transfer);
}

void Rmpp::send_window(const Key& key, Sending& transfer) {
  const uint32_t end =
      std::min({transfer.window_end, transfer.segments, transfer.acknowledged + kWindow});
  while (transfer.sent < end) {
    transmit_(transfer.peer,
              segment_of(transfer.message, ++transfer.sent, transfer.segments).bytes);
  }
  transfer.timer.start(kAckTimeout, [this, key, &transfer] {
    if (transfer.retries++ == kRetries) {
      sending_.erase(key);
      return;
    }
    transfer.sent = transfer.acknowledged;
    send_window(key, transfer);
  });
}

std::optional<Received> Rmpp::handle(Received received, bool wanted) {
  const Header& header = received.message.header();
  const RmppHeader rmpp = rmpp_header(received.message);
  if (rmpp.version != RmppHeader::kVersion) return std::nullopt;
  const bool is_data = rmpp.type == RmppHeader::kData;
  // The reply to a segment has the response bit of its method inverted.
  const Key key{received.peer.remote.bytes, header.transaction_id.get(),
                header.is_response() == is_data};
  if (!is_data) {
    handle_control(key, rmpp);
    return std::nullopt;
  }
  if (!receiving_.contains(key)) {
    if (receiving_.size() >= kMaxTransfers) {
      std::erase_if(receiving_, [](const auto& item) { return item.second.finished; });
    }
    if (!wanted || rmpp.segment.get() != 1 || receiving_.size() >= kMaxTransfers)
      return std::nullopt;
  }
  return handle_data(key, receiving_.try_emplace(key, clock_).first->second, std::move(received));
}

void Rmpp::handle_control(const Key& key, const RmppHeader& header) {
  const auto found = sending_.find(key);
  if (found == sending_.end()) return;
  Sending& transfer = found->second;
  const uint32_t number = header.segment.get();
  if (header.type != RmppHeader::kAck || number >= transfer.segments) {
    sending_.erase(found);
    return;
  }
  if (number <= transfer.acknowledged && header.length_or_window.get() <= transfer.window_end)
    return;
  transfer.acknowledged = std::max(transfer.acknowledged, number);
  transfer.sent = std::max(transfer.sent, number);
  transfer.window_end = std::max(transfer.window_end, header.length_or_window.get());
  transfer.retries = 0;
  send_window(key, transfer);
}

std::optional<Received> Rmpp::handle_data(const Key& key, Receiving& transfer, Received received) {
  const RmppHeader header = rmpp_header(received.message);
  if (transfer.finished || header.segment.get() != transfer.received + 1) {
    answer(received, RmppHeader::kAck, transfer.received, transfer.window_end);
    return std::nullopt;
  }
  const size_t offset = data_offset(received.message);
  const size_t stated = header.length_or_window.get();
  transfer.finished = (header.flags & RmppHeader::kLast) != 0;
  const bool is_short =
      transfer.finished && stated < kPayloadBytes && kPayloadOffset + stated >= offset;
  const wire::Bytes used =
      wire::Bytes(received.message.bytes).first(is_short ? kPayloadOffset + stated : kMadBytes);
  if (transfer.received++ == 0) {
    transfer.whole = received;
    transfer.whole.message.bytes.resize(offset);
  }
  std::vector<uint8_t>& bytes = transfer.whole.message.bytes;
  std::ranges::copy(used.subspan(offset), std::back_inserter(bytes));
  if (bytes.size() > kMaxMessageBytes) {
    answer(received, RmppHeader::kStop, 0, 0);
    receiving_.erase(key);
    return std::nullopt;
  }

  transfer.timer.start(kSegmentTimeout, [this, key] { receiving_.erase(key); });
  if (transfer.finished || transfer.received == transfer.window_end) {
    transfer.window_end = transfer.received + kWindow;
    answer(received, RmppHeader::kAck, transfer.received, transfer.window_end);
  }
  return transfer.finished ? std::optional(std::move(transfer.whole)) : std::nullopt;
}

void Rmpp::answer(const Received& segment, RmppHeader::Type type, uint32_t number,
                  uint32_t window_end) {
  constexpr uint8_t kResourcesExhausted = 1;
  Message message(wire::Bytes(segment.message.bytes).first(data_offset(segment.message)));
  message.bytes.resize(kMadBytes);
  message.header().method ^= kMethodResponse;
  message.write(sizeof(Header),
                RmppHeader{RmppHeader::kVersion, type, kNoResponseTime | RmppHeader::kActive,
                           type == RmppHeader::kStop ? kResourcesExhausted : uint8_t{0},
                           Be32(number), Be32(window_end)});
  transmit_(segment.peer, message.bytes);
}

}  // namespace urnic::mad
