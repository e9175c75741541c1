#include "fabric/packet.h"

#include <algorithm>
#include <utility>

#include "wire/header_edits.h"
#include "wire/icrc.h"

namespace urnic::fabric {
namespace {

uint32_t hash_of_addresses_and_ports(const wire::Headers& headers) {
  struct {
    wire::IpAddress source;
    wire::IpAddress destination;
    std::array<uint8_t, 4> ports;
  } fields{headers.source(), headers.destination(), {}};
  if (headers.udp != nullptr || headers.tcp != nullptr) {
    std::copy_n(headers.ip_payload.begin(), fields.ports.size(), fields.ports.begin());
  }
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&fields), sizeof(fields)});
}

}  // namespace

uint32_t Packet::bytes_on_wire() const {
  constexpr uint32_t kShortestFrame = 60;
  constexpr uint32_t kPreambleCheckAndGap = 8 + 4 + 12;
  return std::max<uint32_t>(length, kShortestFrame) + kPreambleCheckAndGap;
}

void Packet::describe(const wire::Headers& headers) {
  priorities = {wire::priority_of(headers, wire::Trust::kDscp),
                wire::priority_of(headers, wire::Trust::kPcp)};
  is_pause = headers.ethernet->destination == wire::kPauseDestination;
  if (!headers.is_ip()) return;
  ip_offset = headers.ether_payload.data() - bytes().data();
  is_ecn_capable = (headers.traffic_class() & wire::kEcnMask) != 0;
  hash = hash_of_addresses_and_ports(headers);
  payload_bytes = headers.roce.payload.size();
}

void Packet::mark_congestion() {
  is_marked = true;
  wire::mark_datagram(bytes().subspan(ip_offset));
}

void Packet::finish() {
  if (!std::exchange(lacks_icrc, false)) return;
  wire::write_icrc(bytes().subspan(ip_offset, wire::parse(bytes()).outer.roce.datagram.size()));
}

PacketPointer PacketPool::make(uint16_t length) {
  PacketPointer packet(new (memory_.allocate(sizeof(Packet), alignof(Packet))) Packet);
  packet->pool = this;
  packet->data = static_cast<uint8_t*>(memory_.allocate(length));
  packet->length = length;
  ++in_use_;
  return packet;
}

PacketPointer PacketPool::copy(const Packet& original) {
  PacketPointer packet = make(original.length);
  uint8_t* const data = packet->data;
  std::ranges::copy(original.bytes(), data);
  *packet = original;
  packet->data = data;
  return packet;
}

void PacketPool::free(Packet* packet) {
  --in_use_;
  memory_.deallocate(packet->data, packet->length);
  memory_.deallocate(packet, sizeof(Packet), alignof(Packet));
}

}  // namespace urnic::fabric
