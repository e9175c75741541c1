// Packets that came one after another for the same queue pair, with the same length and the same
// headers up to the BTH's QP number. Whatever those headers decide is decided once, for the first.
#pragma once

#include <array>

#include "wire/icrc.h"
#include "wire/packet.h"

namespace urnic::transport {

class PacketRun {
 public:
  static constexpr uint32_t kMaxPackets = 64;

  /// What one packet has of its own.
  struct Member {
    const uint8_t* frame;
    const uint8_t* lent_payload;  ///< in the sender's memory; null if the frame has the payload
    bool lacks_icrc;              ///< it has not left the process, so it has no ICRC to check
  };

  /// Starts an empty run of packets like `first`, which was parsed from the frame at `frame`.
  void start(const wire::RocePacket& first, const uint8_t* frame) {
    info_ = first.info;
    datagram_offset_ = first.datagram.data() - frame;
    bth_offset_ = wire::bytes_of(*first.bth).data() - frame;
    datagram_bytes_ = first.datagram.size();
    payload_bytes_ = first.payload.size();
    next_ = end_ = 0;
  }
  void add(const Member& member) { members_[end_++] = member; }

  /// Of the packets that have not been taken.
  [[nodiscard]] uint32_t size() const { return end_ - next_; }
  [[nodiscard]] bool empty() const { return next_ == end_; }

  [[nodiscard]] wire::RocePacket front() const {
    const Member& member = members_[next_];
    const uint8_t* bth = member.frame + bth_offset_;
    return {.datagram = {member.frame + datagram_offset_, datagram_bytes_},
            .bth = reinterpret_cast<const wire::Bth*>(bth),
            .info = info_,
            .payload = {
                member.lent_payload != nullptr ? member.lent_payload : bth + info_->header_bytes,
                payload_bytes_}};
  }
  /// False if the front packet has a wrong ICRC. `next` is as for wire::icrc_is_valid().
  [[nodiscard]] bool front_is_sound(const uint8_t* next) const {
    return members_[next_].lacks_icrc || wire::icrc_is_valid(front().datagram, next);
  }
  void pop() { ++next_; }
  /// Drops the packets that have not been taken. It is for a thread that suspends the run's burst.
  void clear() { end_ = next_; }

 private:
  const wire::OpcodeInfo* info_ = nullptr;
  uint32_t datagram_offset_ = 0;
  uint32_t bth_offset_ = 0;
  uint32_t datagram_bytes_ = 0;
  uint32_t payload_bytes_ = 0;
  uint32_t next_ = 0;
  uint32_t end_ = 0;
  std::array<Member, kMaxPackets> members_{};
};

}  // namespace urnic::transport
