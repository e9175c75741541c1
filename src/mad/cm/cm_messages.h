// The connection manager's messages as they follow the MAD header, laid out as on the wire.
#pragma once

#include "mad/message.h"

namespace urnic::mad::cm {

inline constexpr uint8_t kVersion = 2;
/// The only extended transport that a REQ can name.
inline constexpr uint8_t kExtendedXrc = 1;
inline constexpr size_t kBodyBytes = kMadBytes - sizeof(Header);

template <size_t Size>
using Data = std::array<uint8_t, Size>;

/// What a REJ or an MRA is about, in the top two bits of its byte.
enum class Subject : uint8_t { kRequest = 0 << 6, kReply = 1 << 6, kOther = 2 << 6 };

enum Reason : uint16_t {
  kTimeout = 4,
  kBadCommId = 6,
  kNoListener = 8,
  kBadTransport = 9,
  kStale = 10,
  kBadGid = 12,
  kBadMtu = 26,
  kByApplication = 28,
  kBadClassVersion = 31,
  kBadVendorOption = 35,
};

enum SidrStatus : uint8_t { kSidrOk = 0, kSidrNoListener = 1, kSidrRejected = 2 };

/// How every message but the REQ and those of SIDR starts.
struct Ids {
  Be32 sender;
  Be32 receiver;
};

struct Path {
  Be16 sender_lid;
  Be16 receiver_lid;
  wire::IpAddress sender_gid;
  wire::IpAddress receiver_gid;
  Be32 label_and_rate;  // flow label(20) reserved(6) rate(6)
  uint8_t traffic_class;
  uint8_t hop_limit;
  uint8_t level;        // service level(4) subnet-local(1) reserved(3)
  uint8_t ack_timeout;  // timeout(5) reserved(3)
};

struct Req {
  static constexpr uint16_t kAttribute = 0x10;

  Be32 sender;
  Be32 vendor;  // reserved(8) vendor id(24)
  Be64 service_id;
  Be64 guid;
  Be32 reserved;
  Be32 qkey;
  Be24 qpn;
  uint8_t responder_resources;
  Be24 sender_eecn;
  uint8_t initiator_depth;
  Be24 receiver_eecn;
  uint8_t timeout_transport_flow;  // receiver's CM timeout(5) transport(2) flow control(1)
  Be24 starting_psn;
  uint8_t timeout_and_retries;  // sender's CM timeout(5) retry count(3)
  Be16 pkey;
  uint8_t mtu_and_rnr;           // MTU(4) RDC(1) RNR retry(3)
  uint8_t retries_srq_extended;  // CM retries(4) SRQ(1) extended transport(3)
  Path path;
  Path alternate;
  Data<92> private_data;
};

struct Mra {
  static constexpr uint16_t kAttribute = 0x11;

  Ids ids;
  Subject subject;
  uint8_t timeout;  // service timeout(5) reserved(3)
  Data<222> private_data;
};

struct Rej {
  static constexpr uint16_t kAttribute = 0x12;

  Ids ids;
  Subject subject;
  uint8_t info_length;  // length(7) reserved(1)
  Be16 reason;
  Be64 info_guid;  ///< the sender's, if the reason is kTimeout
  Data<64> more_info;
  Data<148> private_data;
};

struct Rep {
  static constexpr uint16_t kAttribute = 0x13;

  Ids ids;
  Be32 qkey;
  Be24 qpn;
  uint8_t vendor_high;
  Be24 eecn;  ///< the QP number, for XRC
  uint8_t vendor_middle;
  Be24 starting_psn;
  uint8_t vendor_low;
  uint8_t responder_resources;
  uint8_t initiator_depth;
  uint8_t delay_failover_flow;  // target ACK delay(5) failover(2) flow control(1)
  uint8_t rnr_and_srq;          // RNR retry(3) SRQ(1) reserved(4)
  Be64 guid;
  Data<196> private_data;
};

template <uint16_t Attribute>
struct Plain {
  static constexpr uint16_t kAttribute = Attribute;

  Ids ids;
  Data<224> private_data;
};
using Rtu = Plain<0x14>;
using Drep = Plain<0x16>;

struct Dreq {
  static constexpr uint16_t kAttribute = 0x15;

  Ids ids;
  Be24 receiver_qpn;
  uint8_t reserved;
  Data<220> private_data;
};

struct SidrReq {
  static constexpr uint16_t kAttribute = 0x17;

  Be32 request_id;
  Be16 pkey;
  Be16 reserved;
  Be64 service_id;
  Data<216> private_data;
};

struct SidrRep {
  static constexpr uint16_t kAttribute = 0x18;

  Be32 request_id;
  uint8_t status;
  uint8_t info_length;
  Be16 vendor;
  Be24 qpn;
  uint8_t reserved;
  Be64 service_id;
  Be32 qkey;
  Data<72> info;
  Data<136> private_data;
};

template <typename Body>
Message message_of(uint64_t transaction_id, const Body& body) {
  static_assert(sizeof(Body) == kBodyBytes);
  Message message;
  message.header() = {.base_version = kBaseVersion,
                      .management_class = kClassCm,
                      .class_version = kVersion,
                      .method = kMethodSend,
                      .transaction_id = Be64(transaction_id),
                      .attribute = Be16(Body::kAttribute)};
  message.write(sizeof(Header), body);
  return message;
}

template <typename Body>
Body body_of(const Message& message) {
  return message.read<Body>(sizeof(Header));
}

}  // namespace urnic::mad::cm
