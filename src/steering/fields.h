// The one table of match fields. A row gives a field's name, its place in the lookup key, the
// header it depends on and how it is read from a packet. Key extraction, parsing, printing, tracing
// and help all come from the rows, so a new field is a new row.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "wire/packet.h"

namespace urnic::steering {

/// A field's value or mask, in host order. The widest field is an IPv6 address.
using Value = __uint128_t;

/// A key is the words of the outer headers, those of the inner headers, then those of the tunnel.
inline constexpr unsigned kLayerWords = 11;
inline constexpr unsigned kTunnelWord = 2 * kLayerWords;
inline constexpr unsigned kKeyWords = kTunnelWord + 2;

enum class Layer : uint8_t { kOuter, kInner };

enum class Format : uint8_t { kFlag, kDecimal, kHex, kMac, kIpv4, kIpv6 };

struct FieldInfo {
  std::string_view name;
  Format format;
  uint8_t bits;
  uint8_t word;  ///< counted from the layer's first word; a 128-bit field fills the next one too
  uint8_t shift;
  /// The field exists only in packets whose field `parent` is `parent_value`. Elsewhere it reads
  /// as zero, and `read` may be called only if this is a flag.
  std::string_view parent;
  uint8_t parent_value;
  Value (*read)(const wire::Packet&, const wire::Headers&);
  std::string_view help;
};

template <size_t Size>
Value big_endian_value(const std::array<uint8_t, Size>& bytes) {
  if constexpr (Size == sizeof(Value)) {
    const auto* halves = reinterpret_cast<const wire::Be64*>(bytes.data());
    return Value{halves[0].get()} << 64 | halves[1].get();
  } else if constexpr (Size == sizeof(uint32_t)) {
    return std::bit_cast<wire::Be32>(bytes).get();
  } else {
    return std::bit_cast<wire::BigEndian<uint64_t, Size>>(bytes).get();
  }
}

#define URNIC_READ(expression)                                                          \
  []([[maybe_unused]] const wire::Packet& p, [[maybe_unused]] const wire::Headers& h) { \
    return static_cast<Value>(expression);                                              \
  }

// A parent comes before its children. Fields that rules tend to use together share a word, because
// a lookup pays by the word. TCP and UDP ports share their bits, as no packet has both.
// clang-format off
inline constexpr auto kFieldRows = std::to_array<FieldInfo>({
  // name        format            bits word shift  parent
  {"tunnel",     Format::kFlag,     1, kTunnelWord, 24, "", 0,
   URNIC_READ(p.vxlan != nullptr || p.gre != nullptr), "has a VXLAN or GRE header"},
  {"vxlan",      Format::kFlag,     1, kTunnelWord, 25, "tunnel", 1,
   URNIC_READ(p.vxlan != nullptr), "has a VXLAN header, on UDP port 4789"},
  {"vxlan.vni",  Format::kDecimal, 24, kTunnelWord, 0, "vxlan", 1,
   URNIC_READ(p.vxlan->vni.get()), "VXLAN network identifier"},
  {"gre",        Format::kFlag,     1, kTunnelWord, 26, "tunnel", 1,
   URNIC_READ(p.gre != nullptr), "has a GRE header"},
  {"gre.flags",  Format::kHex,     16, kTunnelWord + 1, 48, "gre", 1,
   URNIC_READ(p.gre->flags_and_version.get()), "GRE flags and version"},
  {"gre.proto",  Format::kHex,     16, kTunnelWord + 1, 32, "gre", 1,
   URNIC_READ(p.gre->protocol.get()), "EtherType of the GRE payload"},
  {"gre.key",    Format::kHex,     32, kTunnelWord + 1, 0, "gre", 1,
   URNIC_READ(p.gre_key != nullptr ? p.gre_key->get() : 0), "GRE key, or 0 if there is none"},
  {"eth",        Format::kFlag,     1, 0, 56, "", 0,
   URNIC_READ(h.ethernet != nullptr), "has an Ethernet header"},
  {"eth.dst",    Format::kMac,     48, 2, 0, "eth", 1,
   URNIC_READ(big_endian_value(h.ethernet->destination.bytes)), "destination MAC address"},
  {"eth.src",    Format::kMac,     48, 3, 0, "eth", 1,
   URNIC_READ(big_endian_value(h.ethernet->source.bytes)), "source MAC address"},
  {"eth.type",   Format::kHex,     16, 0, 40, "", 0,
   URNIC_READ(h.ether_type), "EtherType after the VLAN tags"},
  {"vlan",       Format::kFlag,     1, 0, 57, "eth", 1,
   URNIC_READ(h.vlan != nullptr), "has a VLAN tag"},
  {"vlan.id",    Format::kDecimal, 12, 2, 48, "vlan", 1,
   URNIC_READ(h.vlan->id()), "id in the outermost VLAN tag"},
  {"vlan.dei",   Format::kDecimal,  1, 2, 60, "vlan", 1,
   URNIC_READ(h.vlan->control.get() >> 12 & 1), "its drop-eligible bit"},
  {"vlan.pcp",   Format::kDecimal,  3, 2, 61, "vlan", 1,
   URNIC_READ(h.vlan->control.get() >> 13), "its priority"},
  {"ip",         Format::kFlag,     1, 0, 58, "", 0,
   URNIC_READ(h.is_ip()), "has a sound IPv4 or IPv6 header"},
  {"ip.version", Format::kDecimal,  3, 0, 59, "ip", 1,
   URNIC_READ(h.ipv4 != nullptr ? 4 : 6), "4 or 6"},
  {"ip.proto",   Format::kDecimal,  8, 0, 32, "ip", 1,
   URNIC_READ(h.protocol), "protocol, after any IPv6 extension headers"},
  {"ip.tos",     Format::kHex,      8, 3, 48, "ip", 1,
   URNIC_READ(h.ipv4 != nullptr ? h.ipv4->tos : h.ipv6->traffic_class()),
   "type of service or traffic class, ECN included"},
  {"ip.frag",    Format::kFlag,     1, 3, 56, "ip", 1,
   URNIC_READ(h.fragment), "is a fragment, the first included"},
  {"ipv4.src",   Format::kIpv4,    32, 1, 32, "ip.version", 4,
   URNIC_READ(big_endian_value(h.ipv4->source)), "IPv4 source address"},
  {"ipv4.dst",   Format::kIpv4,    32, 1, 0, "ip.version", 4,
   URNIC_READ(big_endian_value(h.ipv4->destination)), "IPv4 destination address"},
  {"ipv6.src",   Format::kIpv6,   128, 4, 0, "ip.version", 6,
   URNIC_READ(big_endian_value(h.ipv6->source.bytes)), "IPv6 source address"},
  {"ipv6.dst",   Format::kIpv6,   128, 6, 0, "ip.version", 6,
   URNIC_READ(big_endian_value(h.ipv6->destination.bytes)), "IPv6 destination address"},
  {"ipv6.label", Format::kHex,     20, 8, 0, "ip.version", 6,
   URNIC_READ(h.ipv6->flow_label()), "IPv6 flow label"},
  {"tcp",        Format::kFlag,     1, 0, 62, "ip.proto", wire::kProtocolTcp,
   URNIC_READ(h.tcp != nullptr), "has a TCP header and is not a fragment"},
  {"tcp.sport",  Format::kDecimal, 16, 0, 16, "tcp", 1,
   URNIC_READ(h.tcp->source_port.get()), "TCP source port"},
  {"tcp.dport",  Format::kDecimal, 16, 0, 0, "tcp", 1,
   URNIC_READ(h.tcp->destination_port.get()), "TCP destination port"},
  {"udp",        Format::kFlag,     1, 0, 63, "ip.proto", wire::kProtocolUdp,
   URNIC_READ(h.udp != nullptr), "has a UDP header and is not a fragment"},
  {"udp.sport",  Format::kDecimal, 16, 0, 16, "udp", 1,
   URNIC_READ(h.udp->source_port.get()), "UDP source port"},
  {"udp.dport",  Format::kDecimal, 16, 0, 0, "udp", 1,
   URNIC_READ(h.udp->destination_port.get()), "UDP destination port"},
  {"bth",        Format::kFlag,     1, 9, 56, "udp", 1,
   URNIC_READ(h.is_roce()), "is a well-formed RoCEv2 packet"},
  {"bth.opcode", Format::kHex,      8, 9, 48, "bth", 1,
   URNIC_READ(h.roce.bth->opcode), "RoCE opcode"},
  {"bth.dqp",    Format::kHex,     24, 9, 24, "bth", 1,
   URNIC_READ(h.roce.bth->destination_qp.get()), "destination queue pair"},
  {"bth.psn",    Format::kDecimal, 24, 9, 0, "bth", 1,
   URNIC_READ(h.roce.bth->psn.get()), "packet sequence number"},
  {"bth.pkey",   Format::kHex,     16, 8, 32, "bth", 1,
   URNIC_READ(h.roce.bth->pkey.get()), "partition key"},
  {"deth",       Format::kFlag,     1, 10, 56, "bth", 1,
   URNIC_READ(h.is_roce() && h.roce.info->deth != 0), "is a UD packet"},
  {"deth.qkey",  Format::kHex,     32, 10, 24, "deth", 1,
   URNIC_READ(h.roce.deth().qkey.get()), "Q_Key"},
  {"deth.sqp",   Format::kHex,     24, 10, 0, "deth", 1,
   URNIC_READ(h.roce.deth().source_qp.get()), "source queue pair"},
});
// clang-format on

#undef URNIC_READ

/// A row of the table, outside or inside the tunnel. The tunnel's own fields count as outer.
struct Field {
  uint8_t row;
  Layer layer;

  [[nodiscard]] constexpr const FieldInfo& info() const { return kFieldRows[row]; }
  [[nodiscard]] constexpr bool has_inner_form() const { return info().word < kTunnelWord; }
  [[nodiscard]] constexpr unsigned word() const {
    return info().word + (layer == Layer::kInner ? kLayerWords : 0);
  }
  [[nodiscard]] constexpr Value full_mask() const { return ~Value{0} >> (128 - info().bits); }
  [[nodiscard]] constexpr Field in(Layer other) const { return {row, other}; }
  [[nodiscard]] std::string name() const {
    return (layer == Layer::kInner ? "inner." : "") + std::string(info().name);
  }

  bool operator==(const Field&) const = default;
};

/// The outer field of this name. A name that is not in the table does not compile.
consteval Field field(std::string_view name) {
  for (size_t row = 0; row < kFieldRows.size(); ++row) {
    if (kFieldRows[row].name == name) return {static_cast<uint8_t>(row), Layer::kOuter};
  }
  throw std::invalid_argument("no such field");
}

namespace detail {

inline constexpr uint8_t kNoParent = 0xff;

inline constexpr auto kParentRows = [] {
  std::array<uint8_t, kFieldRows.size()> parents{};
  for (size_t row = 0; row < kFieldRows.size(); ++row) {
    parents[row] = kNoParent;
    for (size_t earlier = 0; earlier < row; ++earlier) {
      if (kFieldRows[earlier].name == kFieldRows[row].parent) parents[row] = earlier;
    }
  }
  return parents;
}();

}  // namespace detail

struct Prerequisite {
  Field field;
  Value value;
};

/// What a packet must have for `child` to exist. Every inner field needs a tunnel in the end.
constexpr std::optional<Prerequisite> prerequisite_of(Field child) {
  if (const uint8_t row = detail::kParentRows[child.row]; row != detail::kNoParent) {
    return Prerequisite{{row, child.layer}, child.info().parent_value};
  }
  if (child.layer == Layer::kInner) return Prerequisite{field("tunnel"), 1};
  return std::nullopt;
}

/// Every field, in the order of the headers in a frame.
inline constexpr auto kAllFields = [] {
  constexpr size_t kTunnelRows = field("eth").row;
  std::array<Field, 2 * kFieldRows.size() - kTunnelRows> fields{};
  size_t count = 0;
  const auto append = [&](size_t first, size_t end, Layer layer) {
    for (size_t row = first; row < end; ++row) fields[count++] = {static_cast<uint8_t>(row), layer};
  };
  append(kTunnelRows, kFieldRows.size(), Layer::kOuter);
  append(0, kTunnelRows, Layer::kOuter);
  append(kTunnelRows, kFieldRows.size(), Layer::kInner);
  return fields;
}();

}  // namespace urnic::steering
