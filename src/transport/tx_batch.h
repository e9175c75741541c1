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
    bool wants_checksums;
    /// A payload that is copied only as the ICRC is worked out, and where in the frame it goes.
    uint8_t payload_offset;
    uint16_t payload_bytes;
    const uint8_t* payload_source;
  };

  static_assert(std::is_trivial_v<Frame>,
                "a batch must not have to clear the frames it leaves unused");

  /// Each buffer holds the port's largest frame.
  explicit TxBatch(std::span<uint8_t* const> buffers)
      : buffers_(buffers.first(std::min<size_t>(buffers.size(), kMaxFrames))) {}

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
    // Clears the pad. What spills over is the ICRC's place.
    std::memset(packet.payload() + payload_bytes, 0, wire::kIcrcBytes);
    return packet;
  }

 private:
  Frame& add(const QueuePair* sender, uint32_t length) {
    uint8_t* data = buffers_[size_];
    return frames_[size_++] = {data, sender, static_cast<uint16_t>(length)};
  }

  std::span<uint8_t* const> buffers_;
  std::array<Frame, kMaxFrames> frames_;
  uint32_t size_ = 0;
  uint32_t bytes_ = 0;
};

}  // namespace urnic::transport
