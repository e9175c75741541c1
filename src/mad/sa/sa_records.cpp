#include "mad/sa/sa_records.h"

#include <fmt/format.h>

#include "wire/roce_headers.h"

namespace urnic::mad {
namespace {

constexpr uint8_t kLinkScope = 2 << 4;

/// The bits of a byte that belong to a component.
uint8_t bits_in_byte(const Component& component, size_t byte) {
  const size_t first = std::max<size_t>(component.first_bit, byte * 8) - byte * 8;
  const size_t end =
      std::min<size_t>(component.first_bit + component.bits, byte * 8 + 8) - byte * 8;
  return (0xffU >> first) & ~(0xffU >> end);
}

template <typename Visit>
void for_each_byte(const Component& component, const Visit& visit) {
  for (size_t byte = component.first_bit / 8;
       byte * 8 < size_t{component.first_bit} + component.bits; ++byte) {
    visit(byte, bits_in_byte(component, byte));
  }
}

bool satisfies(Selected have, Selected want, bool has_selector, Component::Kind kind) {
  const auto size = [&](Selected field) {
    return kind == Component::kRate ? gigabits_of(field.value()) : field.value();
  };
  switch (has_selector ? want.bits >> 6 : Selected::kExactly) {
    case Selected::kGreater: return size(have) > size(want);
    case Selected::kLess: return size(have) < size(want);
    case Selected::kExactly: return have.value() == want.value();
    default: return true;
  }
}

}  // namespace

double gigabits_of(uint8_t rate) {
  for (const auto& [gigabits, code] : kRates) {
    if (code == rate) return gigabits;
  }
  return 0;
}

std::string describe_status(uint16_t status) {
  constexpr std::string_view kReasons[] = {"the request is not supported",
                                           "no resources",
                                           "invalid request",
                                           "no records",
                                           "too many records",
                                           "bad GID",
                                           "too few components",
                                           "denied"};
  const size_t index = status >> 8;
  return fmt::format("{} (status {:#06x})",
                     index < std::size(kReasons) ? kReasons[index] : "unknown", status);
}

std::span<const Component> PathRecord::components() {
  static constexpr Component kComponents[] = {{2, 64, 128},
                                              {3, 192, 128},
                                              {8, 356, 20},
                                              {9, 376, 8},
                                              {10, 384, 8},
                                              {13, 400, 16},
                                              {15, 428, 4},
                                              {17, 432, 8, Component::kSelected},
                                              {19, 440, 8, Component::kRate},
                                              {21, 448, 8, Component::kSelected}};
  return kComponents;
}

PathRecord PathRecord::between(const wire::IpAddress& source, const wire::IpAddress& destination,
                               const BroadcastGroup& group) {
  constexpr uint8_t kReversibleAndSingle = 0x80 | 1;
  return {.destination = destination,
          .source = source,
          .label_and_hops = Be32(group.flow_label << 8 | group.hop_limit),
          .traffic_class = group.traffic_class,
          .reversible_and_count = kReversibleAndSingle,
          .pkey = Be16(wire::kDefaultPkey),
          .class_and_level = Be16(group.service_level),
          .mtu = Selected::exactly(group.mtu),
          .rate = Selected::exactly(group.rate),
          .packet_lifetime = Selected::exactly(source == destination ? 0 : group.packet_lifetime)};
}

std::span<const Component> McMemberRecord::components() {
  static constexpr Component kComponents[] = {{0, 0, 128},
                                              {1, 128, 128},
                                              {2, 256, 32},
                                              {3, 288, 16},
                                              {5, 304, 8, Component::kSelected},
                                              {6, 312, 8},
                                              {7, 320, 16},
                                              {9, 336, 8, Component::kRate},
                                              {11, 344, 8, Component::kSelected},
                                              {12, 352, 4},
                                              {13, 356, 20},
                                              {14, 376, 8},
                                              {15, 384, 4},
                                              {16, 388, 4}};
  return kComponents;
}

McMemberRecord McMemberRecord::for_group(const wire::IpAddress& group,
                                         const BroadcastGroup& settings) {
  return {
      .group = group,
      .qkey = Be32(kDefaultQkey),
      .mtu = Selected::exactly(settings.mtu),
      .traffic_class = settings.traffic_class,
      .pkey = Be16(wire::kDefaultPkey),
      .rate = Selected::exactly(settings.rate),
      .packet_lifetime = Selected::exactly(settings.packet_lifetime),
      .level_label_hops = Be32(uint32_t{settings.service_level} << 28 | settings.flow_label << 8 |
                               settings.hop_limit),
      .scope_and_state = group.is_ipv4() ? kLinkScope : static_cast<uint8_t>(group.bytes[1] << 4)};
}

McMemberRecord McMemberRecord::with_member(const wire::IpAddress& member, uint8_t state) const {
  McMemberRecord record = *this;
  record.port = member;
  record.scope_and_state = (scope_and_state & 0xf0) | state;
  return record;
}

bool matches(wire::Bytes record, wire::Bytes wanted, uint64_t mask,
             std::span<const Component> components) {
  const auto has = [&](unsigned bit) { return (mask >> bit & 1) != 0; };
  bool all = true;
  for (const Component& component : components) {
    if (!has(component.mask_bit)) continue;
    for_each_byte(component, [&](size_t byte, uint8_t bits) {
      all &= component.kind == Component::kExact
                 ? ((record[byte] ^ wanted[byte]) & bits) == 0
                 : satisfies({record[byte]}, {wanted[byte]}, has(component.mask_bit - 1),
                             component.kind);
    });
  }
  return all;
}

void copy_components(wire::MutableBytes record, wire::Bytes wanted, uint64_t mask,
                     std::span<const Component> components) {
  for (const Component& component : components) {
    if ((mask >> component.mask_bit & 1) == 0) continue;
    for_each_byte(component, [&](size_t byte, uint8_t bits) {
      record[byte] = (record[byte] & ~bits) | (wanted[byte] & bits);
    });
  }
}

}  // namespace urnic::mad
