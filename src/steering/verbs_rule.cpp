#include "steering/verbs_rule.h"

#include <endian.h>
#include <fmt/format.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <cstring>

namespace urnic::steering {
namespace {

constexpr unsigned kMaxSpecs = 10;
constexpr uint8_t kOnlyPort = 1;
constexpr uint16_t kEtherTypeMplsUnicast = 0x8847;
constexpr uint16_t kEtherTypeMplsMulticast = 0x8848;

template <typename... Args>
[[noreturn]] void refuse_flow(int code, fmt::format_string<Args...> format, Args&&... args) {
  throw RuleError(code, fmt::format(format, std::forward<Args>(args)...));
}

/// The caller has checked the size. Enumerations are loaded as integers: they may hold anything.
template <typename Struct>
Struct load(wire::Bytes bytes, size_t offset = 0) {
  Struct loaded;
  std::memcpy(&loaded, &bytes[offset], sizeof(loaded));
  return loaded;
}

/// The start of every spec.
struct SpecHeader {
  uint32_t type;
  uint16_t size;
};

Value host_order(uint8_t value) { return value; }
Value host_order(uint16_t value) { return be16toh(value); }
Value host_order(uint32_t value) { return be32toh(value); }
template <size_t Size>
Value host_order(const uint8_t (&bytes)[Size]) {
  return big_endian_value(std::to_array(bytes));
}

/// Folds specs into a rule, one at a time.
class SpecReader {
 public:
  explicit SpecReader(Rule& rule) : rule_(rule) {}

  void read(uint32_t type, wire::Bytes spec);
  /// The checks that involve more than one spec.
  void finish() const;
  [[nodiscard]] bool multicast_only() const { return multicast_only_; }

 private:
  template <typename Spec>
  [[nodiscard]] Spec as() const {
    if (spec_.size() != sizeof(Spec)) {
      refuse_flow(EINVAL, "flow spec {} (type {:#x}) has size {}; expected {}", index_,
                  load<SpecHeader>(spec_).type, spec_.size(), sizeof(Spec));
    }
    return load<Spec>(spec_);
  }

  /// In verbs a field with a zero mask says nothing, not even that its header is there.
  void match_bits(Field field, Value value, Value mask) {
    if ((value | mask) != 0) rule_.match.require(field.in(layer_), value, mask);
  }
  template <typename Member>
  void match(Field field, const Member& value, const Member& mask) {
    match_bits(field, host_order(value), host_order(mask));
  }
  void imply(Field field, Value value) { rule_.match.require(field.in(layer_), value); }

  void refuse_if_matched(const char* name, uint16_t value, uint16_t mask) const;
  void refuse_if_inner(const char* name) const;
  void read_ethernet();
  void read_ipv4_addresses(const auto& spec);
  void read_ipv4_ext();
  void read_ipv6();
  void read_ports(uint8_t protocol, Field source, Field destination);
  void read_vxlan();
  void read_gre();
  void read_action(uint32_t type);

  Rule& rule_;
  wire::Bytes spec_;
  Layer layer_ = Layer::kOuter;
  unsigned index_ = 0;
  bool multicast_only_ = false;
};

void SpecReader::read(uint32_t type, wire::Bytes spec) {
  spec_ = spec;
  layer_ = (type & IBV_FLOW_SPEC_INNER) != 0 ? Layer::kInner : Layer::kOuter;
  switch (type & ~uint32_t{IBV_FLOW_SPEC_INNER}) {
    case IBV_FLOW_SPEC_ETH: read_ethernet(); break;
    case IBV_FLOW_SPEC_IPV4: read_ipv4_addresses(as<ibv_flow_spec_ipv4>()); break;
    case IBV_FLOW_SPEC_IPV4_EXT: read_ipv4_ext(); break;
    case IBV_FLOW_SPEC_IPV6: read_ipv6(); break;
    case IBV_FLOW_SPEC_TCP:
      read_ports(wire::kProtocolTcp, field("tcp.sport"), field("tcp.dport"));
      break;
    case IBV_FLOW_SPEC_UDP:
      read_ports(wire::kProtocolUdp, field("udp.sport"), field("udp.dport"));
      break;
    case IBV_FLOW_SPEC_VXLAN_TUNNEL: read_vxlan(); break;
    case IBV_FLOW_SPEC_GRE: read_gre(); break;
    case IBV_FLOW_SPEC_ESP: refuse_flow(EOPNOTSUPP, "flow spec {}: ESP cannot be matched", index_);
    case IBV_FLOW_SPEC_MPLS:
      refuse_flow(EOPNOTSUPP, "flow spec {}: MPLS cannot be matched", index_);
    default: read_action(type);
  }
  ++index_;
}

void SpecReader::refuse_if_matched(const char* name, uint16_t value, uint16_t mask) const {
  if ((value & ~mask) != 0) {
    refuse_flow(EINVAL, "flow spec {}: {} {:#x} has bits outside its mask {:#x}", index_, name,
                value, mask);
  }
  if (mask != 0) {
    refuse_flow(EOPNOTSUPP, "flow spec {}: {} cannot be matched; its mask is {:#x} and must be 0",
                index_, name, mask);
  }
}

void SpecReader::refuse_if_inner(const char* name) const {
  if (layer_ == Layer::kInner) {
    refuse_flow(EINVAL, "flow spec {}: a {} spec cannot be INNER, as one level of tunnel is opened",
                index_, name);
  }
}

void SpecReader::read_ethernet() {
  const auto spec = as<ibv_flow_spec_eth>();
  if (layer_ == Layer::kInner) rule_.match.require(field("tunnel"), 1);
  match(field("eth.dst"), spec.val.dst_mac, spec.mask.dst_mac);
  match(field("eth.src"), spec.val.src_mac, spec.mask.src_mac);
  match(field("eth.type"), spec.val.ether_type, spec.mask.ether_type);
  const Value tag = host_order(spec.val.vlan_tag);
  const Value tag_mask = host_order(spec.mask.vlan_tag);
  match_bits(field("vlan.id"), tag & 0xfff, tag_mask & 0xfff);
  match_bits(field("vlan.dei"), tag >> 12 & 1, tag_mask >> 12 & 1);
  match_bits(field("vlan.pcp"), tag >> 13, tag_mask >> 13);
  if (index_ == 0 && layer_ == Layer::kOuter) {
    multicast_only_ = (spec.val.dst_mac[0] & spec.mask.dst_mac[0] & 1) != 0;
  }
}

/// For IPV4 and IPV4_EXT, which libibverbs gives to the kernel as one type of spec.
void SpecReader::read_ipv4_addresses(const auto& spec) {
  imply(field("ip.version"), 4);
  match(field("ipv4.src"), spec.val.src_ip, spec.mask.src_ip);
  match(field("ipv4.dst"), spec.val.dst_ip, spec.mask.dst_ip);
  if (index_ == 0 && layer_ == Layer::kOuter) {
    const auto destination = std::bit_cast<wire::Ipv4Bytes>(spec.val.dst_ip);
    multicast_only_ = wire::IpAddress::from_ipv4(destination).is_multicast();
  }
}

void SpecReader::read_ipv4_ext() {
  const auto spec = as<ibv_flow_spec_ipv4_ext>();
  refuse_if_matched("ttl", spec.val.ttl, spec.mask.ttl);
  refuse_if_matched("flags", spec.val.flags, spec.mask.flags);
  read_ipv4_addresses(spec);
  match(field("ip.proto"), spec.val.proto, spec.mask.proto);
  match(field("ip.tos"), spec.val.tos, spec.mask.tos);
}

void SpecReader::read_ipv6() {
  const auto spec = as<ibv_flow_spec_ipv6>();
  refuse_if_matched("hop_limit", spec.val.hop_limit, spec.mask.hop_limit);
  imply(field("ip.version"), 6);
  match(field("ipv6.src"), spec.val.src_ip, spec.mask.src_ip);
  match(field("ipv6.dst"), spec.val.dst_ip, spec.mask.dst_ip);
  match(field("ipv6.label"), spec.val.flow_label, spec.mask.flow_label);
  match(field("ip.proto"), spec.val.next_hdr, spec.mask.next_hdr);
  match(field("ip.tos"), spec.val.traffic_class, spec.mask.traffic_class);
}

void SpecReader::read_ports(uint8_t protocol, Field source, Field destination) {
  const auto spec = as<ibv_flow_spec_tcp_udp>();
  imply(field("ip.proto"), protocol);
  match(source, spec.val.src_port, spec.mask.src_port);
  match(destination, spec.val.dst_port, spec.mask.dst_port);
}

void SpecReader::read_vxlan() {
  refuse_if_inner("VXLAN");
  const auto spec = as<ibv_flow_spec_tunnel>();
  imply(field("vxlan"), 1);
  match(field("vxlan.vni"), spec.val.tunnel_id, spec.mask.tunnel_id);
}

void SpecReader::read_gre() {
  refuse_if_inner("GRE");
  const auto spec = as<ibv_flow_spec_gre>();
  refuse_if_matched("c_ks_res0_ver", be16toh(spec.val.c_ks_res0_ver),
                    be16toh(spec.mask.c_ks_res0_ver));
  imply(field("ip.proto"), wire::kProtocolGre);
  match(field("gre.proto"), spec.val.protocol, spec.mask.protocol);
  match(field("gre.key"), spec.val.key, spec.mask.key);
}

void SpecReader::read_action(uint32_t type) {
  switch (type) {
    case IBV_FLOW_SPEC_ACTION_TAG: rule_.actions.tag = as<ibv_flow_spec_action_tag>().tag_id; break;
    case IBV_FLOW_SPEC_ACTION_DROP:
      static_cast<void>(as<ibv_flow_spec_action_drop>());
      rule_.actions.drop = true;
      break;
    case IBV_FLOW_SPEC_ACTION_COUNT: {
      const auto handle = reinterpret_cast<uintptr_t>(as<ibv_flow_spec_counter_action>().counters);
      if (handle == 0 || handle > UINT32_MAX || rule_.counters != 0) {
        refuse_flow(EINVAL,
                    "flow spec {}: a rule takes one valid counters object; got handle {:#x}",
                    index_, handle);
      }
      rule_.counters = handle;
      break;
    }
    case IBV_FLOW_SPEC_ACTION_HANDLE:
      refuse_flow(EOPNOTSUPP, "flow spec {}: ibv_flow_action objects are not supported", index_);
    default: refuse_flow(EINVAL, "flow spec {} has the unknown type {:#x}", index_, type);
  }
}

void SpecReader::finish() const {
  for (const Layer layer : {Layer::kOuter, Layer::kInner}) {
    const Field type_field = field("eth.type").in(layer);
    const Value version = rule_.match.value().get(field("ip.version").in(layer));
    const Value type = rule_.match.value().get(type_field);
    const Value mask = rule_.match.mask().get(type_field);
    if (version == 0 || mask == 0) continue;
    const uint16_t expected = version == 4 ? wire::kEtherTypeIpv4 : wire::kEtherTypeIpv6;
    const bool fits =
        type == expected || type == kEtherTypeMplsUnicast || type == kEtherTypeMplsMulticast;
    if (!fits || mask != type_field.full_mask()) {
      refuse_flow(
          EINVAL,
          "ether_type {:#x} with mask {:#x} contradicts the IPv{} spec; use {:#x} with mask "
          "0xffff, or a zero mask",
          type, mask, version, expected);
    }
  }
}

Kind kind_of(uint32_t type) {
  switch (type) {
    case IBV_FLOW_ATTR_NORMAL: return Kind::kNormal;
    case IBV_FLOW_ATTR_ALL_DEFAULT: return Kind::kAllDefault;
    case IBV_FLOW_ATTR_MC_DEFAULT: return Kind::kMulticastDefault;
    case IBV_FLOW_ATTR_SNIFFER: return Kind::kSniffer;
    default: refuse_flow(EINVAL, "ibv_flow_attr.type {} is unknown; expected 0 to 3", type);
  }
}

void check_attr(const ibv_flow_attr& attr) {
  constexpr uint32_t kKnownFlags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP | IBV_FLOW_ATTR_FLAGS_EGRESS;
  if (attr.comp_mask != 0) {
    refuse_flow(EINVAL, "ibv_flow_attr.comp_mask is {:#x}; expected 0", attr.comp_mask);
  }
  if ((attr.flags & ~kKnownFlags) != 0) {
    refuse_flow(EINVAL, "ibv_flow_attr.flags is {:#x}; only DONT_TRAP and EGRESS are known",
                attr.flags);
  }
  if (attr.port != kOnlyPort) {
    refuse_flow(EINVAL, "ibv_flow_attr.port is {}; the device has only port {}", attr.port,
                kOnlyPort);
  }
  if (attr.num_of_specs > kMaxSpecs) {
    refuse_flow(EINVAL, "the rule has {} specs; the limit is {}", attr.num_of_specs, kMaxSpecs);
  }
}

/// Steps by each spec's own size, as libibverbs does. Returns whether the rule is multicast-only.
bool read_specs(wire::Bytes rest, unsigned count, Rule& rule) {
  SpecReader reader(rule);
  for (unsigned index = 0; index < count; ++index) {
    const auto header = rest.size() < sizeof(SpecHeader) ? SpecHeader{} : load<SpecHeader>(rest);
    if (header.size < sizeof(SpecHeader) || header.size > rest.size()) {
      refuse_flow(EINVAL,
                  "flow spec {} of {} has size {}, with {} bytes left; set each spec's size", index,
                  count, header.size, rest.size());
    }
    reader.read(header.type, rest.first(header.size));
    rest = rest.subspan(header.size);
  }
  reader.finish();
  return reader.multicast_only();
}

}  // namespace

Rule rule_from_verbs(wire::Bytes attr_and_specs, wire::Qpn qpn) {
  if (attr_and_specs.size() < sizeof(ibv_flow_attr)) {
    refuse_flow(EINVAL, "a flow rule of {} bytes is shorter than ibv_flow_attr",
                attr_and_specs.size());
  }
  const auto attr = load<ibv_flow_attr>(attr_and_specs);
  check_attr(attr);
  const Kind kind = kind_of(load<uint32_t>(attr_and_specs, offsetof(ibv_flow_attr, type)));
  Rule rule{.priority = attr.priority,
            .flags = {.dont_trap = (attr.flags & IBV_FLOW_ATTR_FLAGS_DONT_TRAP) != 0,
                      .egress = (attr.flags & IBV_FLOW_ATTR_FLAGS_EGRESS) != 0}};
  validate(rule);  // the priority is checked even where it is then ignored

  rule.kind = kind;
  if (kind == Kind::kSniffer) rule.flags = {};
  if (kind == Kind::kNormal) {
    const bool multicast_only =
        read_specs(attr_and_specs.subspan(sizeof(attr)), attr.num_of_specs, rule);
    if (multicast_only && !rule.flags.dont_trap) rule.kind = Kind::kMulticast;
  }
  if (rule.kind != Kind::kNormal) rule.priority = 0;
  if (!rule.actions.drop) {
    rule.actions.pass = rule.flags.egress;
    if (!rule.flags.egress) rule.actions.qp = qpn;
  }
  validate(rule);
  return rule;
}

}  // namespace urnic::steering
