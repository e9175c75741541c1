// Management datagrams: the common header, and a message with its sender or destination.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "wire/address.h"
#include "wire/bytes.h"
#include "wire/psn.h"

namespace urnic::mad {

using wire::Be16;
using wire::Be24;
using wire::Be32;
using wire::Be64;

inline constexpr size_t kMadBytes = 256;
inline constexpr wire::Qpn kQp1{1};
inline constexpr uint32_t kQp1Qkey = 0x80010000;
inline constexpr uint8_t kBaseVersion = 1;

inline constexpr uint8_t kClassSa = 0x03;
inline constexpr uint8_t kClassPerformance = 0x04;
inline constexpr uint8_t kClassCm = 0x07;

inline constexpr uint8_t kMethodGet = 0x01;
inline constexpr uint8_t kMethodSet = 0x02;
inline constexpr uint8_t kMethodSend = 0x03;
inline constexpr uint8_t kMethodTrap = 0x05;
inline constexpr uint8_t kMethodTrapRepress = 0x07;
inline constexpr uint8_t kMethodGetTable = 0x12;
inline constexpr uint8_t kMethodDelete = 0x15;
inline constexpr uint8_t kMethodResponse = 0x80;

inline constexpr uint16_t kClassPortInfo = 0x0001;

inline constexpr uint16_t kStatusBadVersion = 0x0004;
inline constexpr uint16_t kStatusBadMethod = 0x0008;
inline constexpr uint16_t kStatusBadAttribute = 0x000c;
inline constexpr uint16_t kStatusBadValue = 0x001c;

struct Header {
  uint8_t base_version;
  uint8_t management_class;
  uint8_t class_version;
  uint8_t method;
  Be16 status;
  Be16 class_specific;
  Be64 transaction_id;
  Be16 attribute;
  Be16 reserved;
  Be32 modifier;

  [[nodiscard]] bool is_response() const {
    return (method & kMethodResponse) != 0 || method == kMethodTrapRepress;
  }
};
static_assert(sizeof(Header) == 24);

/// The start of the attribute that every class has. The rest is for redirection and traps.
struct ClassPortInfo {
  uint8_t base_version;
  uint8_t class_version;
  Be16 capabilities;
  Be32 response_time;  // more capabilities(27) timeout code(5)
};

/// One MAD, or with RMPP the headers and then data of any length. It always holds a Header.
class Message {
 public:
  Message() : bytes(kMadBytes) {}
  explicit Message(wire::Bytes from) : bytes(from.begin(), from.end()) {
    if (bytes.size() < sizeof(Header)) bytes.resize(sizeof(Header));
  }

  /// A copy of what is at `offset`, with zeros for any part past the end.
  template <typename Part>
  [[nodiscard]] Part read(size_t offset = 0) const {
    Part part{};
    if (offset < bytes.size()) {
      std::memcpy(&part, &bytes[offset], std::min(sizeof(Part), bytes.size() - offset));
    }
    return part;
  }
  /// Grows the message if it must.
  template <typename Part>
  void write(size_t offset, const Part& part) {
    bytes.resize(std::max(bytes.size(), offset + sizeof(Part)));
    std::memcpy(&bytes[offset], &part, sizeof(Part));
  }
  [[nodiscard]] const Header& header() const {
    return *reinterpret_cast<const Header*>(bytes.data());
  }
  Header& header() { return *reinterpret_cast<Header*>(bytes.data()); }

  std::vector<uint8_t> bytes;
};

struct Peer {
  wire::IpAddress local{};
  wire::IpAddress remote{};
  wire::Qpn qp = kQp1;
  std::optional<wire::MacAddress> mac;  ///< to be looked up if it is not known
};

struct Received {
  Peer peer;
  Message message;
  /// As in any UD receive: an IPv6 header, or an IPv4 header in the second half.
  std::array<uint8_t, 40> header_area{};
  bool is_ipv6 = false;
};

/// Keeps a service, a transaction or a membership going for as long as it is held.
using Hold = std::shared_ptr<void>;

template <typename Release>
Hold hold_until(Release release) {
  return {nullptr, [release](void* /*nothing*/) { release(); }};
}

}  // namespace urnic::mad
