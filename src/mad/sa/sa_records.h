// The subnet administrator's messages and records, laid out as on the wire.
#pragma once

#include <span>
#include <string>

#include "mad/rmpp.h"
#include "mad/sa/broadcast_group.h"

namespace urnic::mad {

inline constexpr uint8_t kSaVersion = 2;

inline constexpr uint16_t kSaNoResources = 0x0100;
inline constexpr uint16_t kSaInvalidRequest = 0x0200;
inline constexpr uint16_t kSaNoRecords = 0x0300;
inline constexpr uint16_t kSaTooManyRecords = 0x0400;
inline constexpr uint16_t kSaBadGid = 0x0500;
inline constexpr uint16_t kSaTooFewComponents = 0x0600;
inline constexpr uint16_t kSaDenied = 0x0700;

/// The status in words, with its number.
std::string describe_status(uint16_t status);

struct SaHeader {
  Header header;
  RmppHeader rmpp;
  Be64 sm_key;
  Be16 record_stride;  ///< in units of 8 bytes
  Be16 reserved;
  Be64 component_mask;
};
static_assert(sizeof(SaHeader) == 56);

/// The speed of an ibv_rate. The codes are not in order of speed.
double gigabits_of(uint8_t rate);

/// A selector in the top two bits, and a value.
struct Selected {
  enum Selector : uint8_t { kGreater, kLess, kExactly, kBest };

  static Selected exactly(uint8_t value) { return {static_cast<uint8_t>(kExactly << 6 | value)}; }
  [[nodiscard]] uint8_t value() const { return bits & 0x3f; }

  uint8_t bits;
};

/// A field that a bit of the component mask stands for.
struct Component {
  enum Kind : uint8_t { kExact, kSelected, kRate };

  uint8_t mask_bit;  ///< the selector's bit is the one before
  uint16_t first_bit;
  uint16_t bits;
  Kind kind = kExact;
};

struct PathRecord {
  static constexpr uint16_t kAttribute = 0x0035;
  static constexpr uint64_t kHasDestination = 1 << 2;
  static constexpr uint64_t kHasSource = 1 << 3;
  static std::span<const Component> components();

  /// A path from a port to itself has no lifetime.
  static PathRecord between(const wire::IpAddress& source, const wire::IpAddress& destination,
                            const BroadcastGroup& group);

  [[nodiscard]] uint32_t flow_label() const { return label_and_hops.get() >> 8 & 0xfffff; }
  [[nodiscard]] uint8_t hop_limit() const { return label_and_hops.get(); }
  [[nodiscard]] uint8_t service_level() const { return class_and_level.get() & 0xf; }

  Be64 service_id;
  wire::IpAddress destination;
  wire::IpAddress source;
  Be16 destination_lid;
  Be16 source_lid;
  Be32 label_and_hops;  // raw(1) reserved(3) flow label(20) hop limit(8)
  uint8_t traffic_class;
  uint8_t reversible_and_count;
  Be16 pkey;
  Be16 class_and_level;  // QoS class(12) service level(4)
  Selected mtu;
  Selected rate;
  Selected packet_lifetime;
  uint8_t preference;
  std::array<uint8_t, 6> reserved;
};
static_assert(sizeof(PathRecord) == 64);

struct McMemberRecord {
  static constexpr uint16_t kAttribute = 0x0038;
  static constexpr uint64_t kHasGroup = 1 << 0;
  static constexpr uint64_t kHasPort = 1 << 1;
  static constexpr uint64_t kHasJoinState = 1 << 16;
  static constexpr uint64_t kMembership = kHasGroup | kHasPort | kHasJoinState;
  /// The Q_Key, traffic class, service level, flow label and hop limit: what a creator may choose.
  static constexpr uint64_t kChoices = 1 << 2 | 1 << 6 | 1 << 12 | 1 << 13 | 1 << 14;
  static constexpr uint8_t kFullMember = 1;
  static constexpr uint8_t kSendOnlyFullMember = 8;
  /// The Q_Key that rdma_cm uses for its datagrams.
  static constexpr uint32_t kDefaultQkey = 0x01234567;
  static std::span<const Component> components();

  static McMemberRecord for_group(const wire::IpAddress& group, const BroadcastGroup& settings);

  [[nodiscard]] uint8_t join_state() const { return scope_and_state & 0xf; }
  [[nodiscard]] uint8_t service_level() const { return level_label_hops.get() >> 28; }
  [[nodiscard]] uint32_t flow_label() const { return level_label_hops.get() >> 8 & 0xfffff; }
  [[nodiscard]] uint8_t hop_limit() const { return level_label_hops.get(); }
  [[nodiscard]] McMemberRecord with_member(const wire::IpAddress& member, uint8_t state) const;

  wire::IpAddress group;
  wire::IpAddress port;
  Be32 qkey;
  Be16 mlid;
  Selected mtu;
  uint8_t traffic_class;
  Be16 pkey;
  Selected rate;
  Selected packet_lifetime;
  Be32 level_label_hops;  // service level(4) flow label(20) hop limit(8)
  uint8_t scope_and_state;
  uint8_t proxy_join;
  std::array<uint8_t, 6> reserved;
};
static_assert(sizeof(McMemberRecord) == 56);

/// Whether `record` is what `wanted` asks for in the components of `mask`.
bool matches(wire::Bytes record, wire::Bytes wanted, uint64_t mask,
             std::span<const Component> components);
void copy_components(wire::MutableBytes record, wire::Bytes wanted, uint64_t mask,
                     std::span<const Component> components);

template <typename Record>
bool matches(const Record& record, const Record& wanted, uint64_t mask) {
  return matches(wire::bytes_of(record), wire::bytes_of(wanted), mask, Record::components());
}

template <typename Record>
Message sa_request(uint8_t method, uint64_t mask, const Record& record) {
  Message message;
  message.write(0, SaHeader{.header = {.base_version = kBaseVersion,
                                       .management_class = kClassSa,
                                       .class_version = kSaVersion,
                                       .method = method,
                                       .attribute = Be16(Record::kAttribute)},
                            .record_stride = Be16(sizeof(Record) / 8),
                            .component_mask = Be64(mask)});
  message.write(sizeof(SaHeader), record);
  return message;
}

}  // namespace urnic::mad
