// A burst of frames being built, in buffers that the caller lends.
#pragma once

#include <array>
#include <cstdint>
#include <new>
#include <span>

#include "wire/opcode.h"
#include "wire/route.h"

namespace urnic::transport {

class QueuePair;

/// The BTH fields that change from packet to packet.
struct PacketHead {
  uint8_t opcode;
  wire::Qpn destination;
  wire::Psn psn;
  bool solicited = false;
  bool ack_request = false;
};

/// A RoCE packet that still needs its extension headers and payload.
struct OpenPacket {
  uint8_t* bth;
  const wire::OpcodeInfo& info;

  /// Does nothing if `offset`, from `info`, says that the opcode has no such header.
  template <typename Header>
  void set(uint8_t offset, const Header& header) const {
    if (offset != 0) std::memcpy(bth + offset, &header, sizeof(Header));
  }
  /// Makes a header that the opcode has in place, since a copy would wait for its small stores.
  template <typename Header, typename... Fields>
  void emplace(uint8_t offset, const Fields&... fields) const {
    new (bth + offset) Header{fields...};
  }
  [[nodiscard]] uint8_t* payload() const { return bth + info.header_bytes; }
};

class TxBatch {
 public:
  static constexpr uint32_t kMaxFrames = 64;

  struct Frame {
    uint8_t* data;
    const QueuePair* sender;  ///< null if it has been destroyed or reset
    uint16_t length;          ///< zero if the frame was withdrawn and must not be sent
    uint8_t ip_offset;        ///< zero for a raw frame, which gets no ICRC
    bool wants_checksums : 1;
    bool lacks_icrc : 1;  ///< the engine has left it unfinished
    bool may_lend : 1;    ///< its request cannot complete before the frame has been received
    /// A payload that is yet to be copied, and where in the frame it goes. If the engine leaves one
    /// here, it is lent, and the bytes are valid as Engine::poll_transmit() says.
    uint8_t payload_offset;
    uint16_t payload_bytes;
    const uint8_t* payload_source;
  };

  /// Which RoCE frames the engine leaves without an ICRC, and where it can, without their payload.
  enum class Unfinished : uint8_t { kNone, kToOwnMac, kAll };

  /// The headers of a RoCE frame, from which others of the same size are made.
  struct Pattern {
    /// Enough for the longest route and a BTH, and a whole number of vector stores.
    std::array<uint8_t, 80> bytes;
    const QueuePair* sender;
    const wire::OpcodeInfo* info;
    uint16_t length;
    uint8_t ip_offset;
    uint8_t bth_offset;
    bool has_pad;
  };
  static_assert(sizeof(Pattern::bytes) >= wire::RoceRoute::kMaxBytes + sizeof(wire::Bth));

  static_assert(std::is_trivial_v<Frame>,
                "a batch must not have to clear the frames it leaves unused");

  /// Each buffer holds the port's largest frame.
  explicit TxBatch(std::span<uint8_t* const> buffers, Unfinished unfinished = Unfinished::kNone)
      : buffers_(buffers.first(std::min<size_t>(buffers.size(), kMaxFrames))),
        unfinished_(unfinished) {}

  [[nodiscard]] Unfinished unfinished() const { return unfinished_; }
  [[nodiscard]] uint32_t size() const { return size_; }
  [[nodiscard]] uint32_t room() const { return buffers_.size() - size_; }
  /// Of the RoCE frames.
  [[nodiscard]] uint32_t bytes() const { return bytes_; }
  /// Frame i is in buffer i.
  [[nodiscard]] std::span<Frame> frames() { return {frames_.data(), size_}; }

  Frame& add_raw(const QueuePair& sender, uint32_t length) { return add(&sender, length); }

  OpenPacket add_roce(const QueuePair& sender, const wire::RoceRoute& route, const PacketHead& head,
                      uint32_t payload_bytes) {
    return add_roce(&sender, route, head, payload_bytes);
  }

  OpenPacket add_roce(const QueuePair* sender, const wire::RoceRoute& route, const PacketHead& head,
                      uint32_t payload_bytes) {
    using wire::Bth;
    const wire::OpcodeInfo& info = wire::opcode_info(head.opcode);
    const uint32_t pad = -payload_bytes % 4;
    const uint32_t body = info.header_bytes + payload_bytes + pad + wire::kIcrcBytes;
    Frame& frame = add(sender, 0);
    const OpenPacket packet{route.stamp(frame.data, body), info};
    frame.length = packet.bth - frame.data + body;
    bytes_ += frame.length;
    frame.ip_offset = route.ip_offset();

    // In place, since a copy would have to wait for these small stores.
    new (packet.bth) Bth{.opcode = head.opcode,
                         .flags = static_cast<uint8_t>((head.solicited ? Bth::kSolicited : 0) |
                                                       Bth::kMigrated | pad << Bth::kPadShift),
                         .pkey = wire::Be16(wire::kDefaultPkey),
                         .destination_qp = wire::Be24(value_of(head.destination)),
                         .ack_flags = head.ack_request ? Bth::kAckRequest : uint8_t{0},
                         .psn = wire::Be24(head.psn.value())};
    if (pad != 0) clear_pad(frame);
    return packet;
  }

  /// Requires that the newest frame was made by add_roce() with this route.
  [[nodiscard]] Pattern pattern_of_newest(const wire::RoceRoute& route) const {
    const Frame& frame = frames_[size_ - 1];
    const auto& bth = *reinterpret_cast<const wire::Bth*>(frame.data + route.size());
    Pattern pattern{.sender = frame.sender,
                    .info = &wire::opcode_info(bth.opcode),
                    .length = frame.length,
                    .ip_offset = frame.ip_offset,
                    .bth_offset = route.size(),
                    .has_pad = bth.pad_bytes() != 0};
    std::memcpy(pattern.bytes.data(), frame.data, pattern.bytes.size());
    return pattern;
  }

  /// Adds a packet that has the pattern's route, size and BTH, but for its PSN.
  OpenPacket add_roce(const Pattern& pattern, wire::Psn psn) {
    Frame& frame = add(pattern.sender, pattern.length);
    frame.ip_offset = pattern.ip_offset;
    bytes_ += pattern.length;
    uint8_t* const bth = frame.data + pattern.bth_offset;
    std::memcpy(frame.data, pattern.bytes.data(), pattern.bytes.size());
    reinterpret_cast<wire::Bth*>(bth)->psn.set(psn.value());
    if (pattern.has_pad) clear_pad(frame);
    return {bth, *pattern.info};
  }

 private:
  /// The payload is written afterwards, over the rest of the word.
  static void clear_pad(const Frame& frame) {
    std::memset(frame.data + frame.length - wire::kIcrcBytes - sizeof(uint32_t), 0,
                sizeof(uint32_t));
  }

  Frame& add(const QueuePair* sender, uint32_t length) {
    uint8_t* data = buffers_[size_];
    return frames_[size_++] = {data, sender, static_cast<uint16_t>(length)};
  }

  std::span<uint8_t* const> buffers_;
  Unfinished unfinished_;
  std::array<Frame, kMaxFrames> frames_;
  uint32_t size_ = 0;
  uint32_t bytes_ = 0;
};

}  // namespace urnic::transport
