#include "dataplane/links/unfinished_frame.h"

#include <utility>

#include "wire/icrc.h"
#include "wire/packet.h"

namespace urnic::dataplane {
namespace {

/// The places of a RoCE frame's parts.
struct RoceParts {
  explicit RoceParts(const rte_mbuf* buffer) {
    const wire::MutableBytes frame = bytes_in(buffer);
    const wire::RocePacket packet = wire::parse(frame).outer.roce;
    datagram = frame.subspan(packet.datagram.data() - frame.data(), packet.datagram.size());
    payload = frame.subspan(packet.payload.data() - frame.data(), packet.payload.size());
  }

  wire::MutableBytes datagram;
  wire::MutableBytes payload;
};

}  // namespace

void finish_frame(rte_mbuf* frame) {
  FrameSource& source = source_of(frame);
  if (!source.lacks_icrc) return;
  source.lacks_icrc = false;
  const RoceParts parts(frame);
  const uint8_t* lent = std::exchange(source.lent_payload, nullptr);
  if (lent == nullptr) return wire::write_icrc(parts.datagram);
  wire::copy_payload_and_write_icrc(parts.datagram, parts.payload.data(),
                                    {lent, parts.payload.size()});
}

void copy_lent_payload(rte_mbuf* frame) {
  FrameSource& source = source_of(frame);
  if (source.lent_payload == nullptr) return;
  const wire::MutableBytes payload = RoceParts(frame).payload;
  std::memcpy(payload.data(), std::exchange(source.lent_payload, nullptr), payload.size());
}

void copy_lent_payloads(std::span<rte_mbuf* const> frames) {
  for (rte_mbuf* frame : frames) copy_lent_payload(frame);
}

void copy_with_lent_payload(rte_mbuf* frame, uint8_t* destination) {
  wire::Bytes rest = bytes_in(frame);
  if (const uint8_t* lent = source_of(frame).lent_payload) {
    const wire::Bytes room = RoceParts(frame).payload;
    wire::put_bytes(destination, {rest.data(), room.data()});
    wire::put_bytes(destination, {lent, room.size()});
    rest = {room.data() + room.size(), rest.data() + rest.size()};
  }
  wire::put_bytes(destination, rest);
}

}  // namespace urnic::dataplane
