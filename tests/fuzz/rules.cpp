// Rules as text and as ibv_flow_attr, the configuration file with --set, and a fabric's file.
// Whatever is accepted must print in a form that parses back to the same rule or settings.
#include <infiniband/verbs.h>

#include "abi/commands.h"
#include "config/config.h"
#include "config/fabric/fabric_file.h"
#include "fabric/layout.h"
#include "fuzzer.h"
#include "steering/language/language.h"
#include "steering/verbs_rule.h"
#include "support/settings_text.h"

namespace urnic::fuzz {
namespace {

void check_rules(const std::vector<steering::Rule>& rules) {
  steering::FlowTable table;
  std::vector<steering::RuleId> ids;
  for (const steering::Rule& rule : rules) {
    const std::string text = to_string(rule);
    try {
      require(steering::parse_rule(text) == rule, "this parses back to its rule: " + text);
    } catch (const steering::RuleError& error) {
      require(false, "this parses: " + text + ": " + error.what());
    }
    try {
      ids.push_back(table.add(rule));
    } catch (const steering::RuleError& error) {
      require(error.code() == EEXIST || error.code() == ENOSPC, "a table takes a valid rule");
    }
  }
  require(table.list().size() == ids.size(), "a table lists the rules that it took");
  for (const steering::RuleId id : ids) table.remove(id);
  require(table.empty(), "a table lets go of its rules");
}

void read_flow_attrs(Input& input) {
  std::vector<steering::Rule> rules;
  while (!input.empty()) {
    try {
      rules.push_back(steering::rule_from_verbs(make_flow_attr(input, 1), wire::Qpn{0x11}));
    } catch (const steering::RuleError&) {
    }
  }
  check_rules(rules);
}

void read_rule_text(std::string_view text) {
  try {
    check_rules(steering::parse_rule_file(text, "fuzz.rules").rules);
  } catch (const steering::RuleError& error) {
    require(std::string_view(error.what()).starts_with("fuzz.rules:"), "an error names its file");
  }
}

config::HostInterface pretend_interface(const std::string& name) {
  if (!name.starts_with("eth")) throw abi::Error(ENODEV, "there is no such interface");
  return {.mac = {{2, 0, 0, 0, 0, static_cast<uint8_t>(name.back())}},
          .mtu = name == "eth0" ? 1500U : 100U * name.back(),
          .addresses = {{address("192.0.2.1"), 24, true}, {address("2001:db8::1"), 64, true}}};
}

/// The text is a file, and then any arguments of --set, with an '@' before each.
void read_configuration(std::string_view text) {
  // These keys would open any file, and an escape could spell them.
  for (const char* word : {"flow_file", "fabric", "\\u", "\\U", "\\x"}) {
    if (text.find(word) != std::string_view::npos) return;
  }
  config::Overrides overrides;
  for (size_t at = 0; (at = text.rfind('@')) != std::string_view::npos; text = text.substr(0, at)) {
    overrides.assignments.emplace(overrides.assignments.begin(), text.substr(at + 1));
  }
  config::Config config;
  try {
    config = config::parse_config(text, "fuzz.toml", pretend_interface, overrides);
  } catch (const abi::Error& error) {
    const std::string message = error.what();
    return require(message.starts_with("fuzz.toml") || message.starts_with("--set "),
                   "this error names its file or its --set: " + message);
  }
  for (const auto& [device, flows] : config.flows) check_rules(flows.rules());
  const std::string listing = config::list_config(config);
  require(test::settings_text(config::parse_config(listing, "listing.toml", pretend_interface)) ==
              test::settings_text(config),
          "this loads to the settings that it lists: " + listing);
}

void read_fabric(std::string_view text) {
  fabric::Topology topology;
  try {
    topology = config::parse_fabric(text, "fuzz.toml");
  } catch (const abi::Error& error) {
    const std::string message = error.what();
    return require(message.starts_with("fuzz.toml:"), "this error names its line: " + message);
  }
  const std::string listing = config::list_fabric(topology);
  require(config::parse_fabric(listing, "listing.toml") == topology,
          "this loads to the topology that it lists: " + listing);
  const fabric::Layout layout(topology);
  for (fabric::PortId port = 0; port < layout.ports().size(); ++port) {
    require(layout.find_port(layout.ports()[port].name) == port, "a port's name is its own");
  }
}

}  // namespace

Data make_flow_attr(Input& input, uint32_t counters) {
  const ibv_flow_attr attr{.priority = static_cast<uint16_t>(input.below(3)),
                           .num_of_specs = static_cast<uint8_t>(input.below(5)),
                           .port = 1};
  Data bytes(abi::bytes_of(attr).begin(), abi::bytes_of(attr).end());
  const auto add = [&](auto spec, uint32_t type) {
    spec.type = static_cast<ibv_flow_spec_type>(type);
    spec.size = sizeof(spec);
    input.damage_object(spec);
    std::ranges::copy(abi::bytes_of(spec), std::back_inserter(bytes));
  };
  const auto add_match = [&](auto spec, uint32_t type) {
    auto* mask = reinterpret_cast<uint8_t*>(&spec.mask);
    const wire::Bytes value = input.bytes(input.below(sizeof(spec.val) + 1));
    std::ranges::copy(value, reinterpret_cast<uint8_t*>(&spec.val));
    std::fill_n(mask, value.size(), 0xff);
    add(spec, input.flag() ? type | IBV_FLOW_SPEC_INNER : type);
  };
  for (unsigned index = 0; index < attr.num_of_specs; ++index) {
    switch (input.below(11)) {
      case 0: add_match(ibv_flow_spec_eth{}, IBV_FLOW_SPEC_ETH); break;
      case 1: add_match(ibv_flow_spec_ipv4{}, IBV_FLOW_SPEC_IPV4); break;
      case 2: add_match(ibv_flow_spec_ipv4_ext{}, IBV_FLOW_SPEC_IPV4_EXT); break;
      case 3: add_match(ibv_flow_spec_ipv6{}, IBV_FLOW_SPEC_IPV6); break;
      case 4: add_match(ibv_flow_spec_tcp_udp{}, IBV_FLOW_SPEC_TCP); break;
      case 5: add_match(ibv_flow_spec_tcp_udp{}, IBV_FLOW_SPEC_UDP); break;
      case 6: add_match(ibv_flow_spec_tunnel{}, IBV_FLOW_SPEC_VXLAN_TUNNEL); break;
      case 7: add_match(ibv_flow_spec_gre{}, IBV_FLOW_SPEC_GRE); break;
      case 8: add(ibv_flow_spec_action_tag{}, IBV_FLOW_SPEC_ACTION_TAG); break;
      case 9: add(ibv_flow_spec_action_drop{}, IBV_FLOW_SPEC_ACTION_DROP); break;
      default:
        add(ibv_flow_spec_counter_action{.counters =
                                             reinterpret_cast<ibv_counters*>(uintptr_t{counters})},
            IBV_FLOW_SPEC_ACTION_COUNT);
    }
  }
  input.damage(bytes);
  // A copy has no spare capacity in which a read past the end could hide.
  return {bytes.begin(), bytes.end() - (input.below(16) == 1 ? input.below(bytes.size()) : 0)};
}

void fuzz_rules(Input input) {
  if (input.text().starts_with('!')) {
    input.byte();
    read_flow_attrs(input);
  } else if (input.text().find("[switch") != std::string_view::npos) {
    read_fabric(input.text());
  } else if (input.text().find('[') != std::string_view::npos) {
    read_configuration(input.text());
  } else {
    read_rule_text(input.text());
  }
}

}  // namespace urnic::fuzz
