#include "config/fabric/keys.h"

#include <strings.h>

#include "config/fabric/quantities.h"

namespace urnic::config {
namespace {

/// With "_63" after it, a host's name must still fit in ibv_device::name.
constexpr size_t kMaxNodeNameLength = 60;
constexpr std::string_view kNodeNameValues =
    "a name of up to 60 letters, digits and '-' that starts with a letter";
constexpr std::string_view kLinkTableValues =
    R"(a table such as { rate = "25gbit", delay = "2us" })";
/// It holds three of the largest frames.
constexpr uint64_t kMinBufferBytes = 32 << 10;

template <typename Parse>
auto read_quantity(const Value& value, std::string_view values, const Parse& parse) {
  if (!value.is_text()) value.expected(values, "write it with its unit, in quotes");
  const std::string& text = value.text(values);
  return value.blame([&] { return parse(text); });
}

uint64_t read_size(const Value& value) { return read_quantity(value, kSizeValues, parse_size); }

void set_once(std::optional<Value>& variable, const Value& value) {
  if (variable) {
    value.fail(fmt::format("line {} sets this too, as {}; keep one of the two",
                           variable->origin().line, variable->key()));
  }
  variable = value;
}

void read_link_members(const Value& table, WrittenLink& link) {
  if (const auto rate = table["rate"]) {
    read_rate(*rate);
    set_once(link.rate, *rate);
  }
  if (const auto delay = table["delay"]) {
    read_delay(*delay);
    set_once(link.delay, *delay);
  }
}

/// The listing has the links in another form, so these keys are never shown.
Type unlisted(std::string_view values, const std::function<void(const Value&)>& read) {
  return {.values = std::string(values), .read = read, .show = [] { return std::nullopt; }};
}

Type link_rate(WrittenLink& link) {
  return unlisted(kRateValues, read_rate).then([&](const Value& value) { link.rate = value; });
}

Type link_delay(WrittenLink& link) {
  return unlisted(kDelayValues, read_delay).then([&](const Value& value) { link.delay = value; });
}

Type link_table(WrittenLink& link) {
  return unlisted(kLinkTableValues, [&link](const Value& table) {
    if (!table.is_table() && table.key().ends_with("uplink")) {
      table.expected(kLinkTableValues, "a list of the switches above goes in `uplinks`");
    }
    table.check_table(kLinkTableValues, {"rate", "delay"});
    read_link_members(table, link);
  });
}

Type switch_name(WrittenSwitch& written) {
  Type type = text(written.settings.name, std::string(kNodeNameValues));
  type.read = [&written](const Value& value) {
    written.settings.name = read_node_name(value);
    written.name = value;
  };
  return type;
}

Type host_list(WrittenSwitch& written) {
  const auto read_item = [&written](const Value& item) {
    written.hosts.push_back(item);
    return read_node_name(item);
  };
  return list(written.settings.hosts, kMaxNics, R"(names such as ["host0", "host1"])", read_item,
              toml_string);
}

Type uplink_list(WrittenSwitch& written) {
  constexpr std::string_view kValues =
      R"(a list of switches such as ["spine0", { to = "spine1", rate = "25gbit" }])";
  return unlisted(kValues, [&written, kValues](const Value& value) {
    for (const Value& item : value.list(kValues, kMaxSwitches - 1)) {
      WrittenUplink uplink{item};
      if (item.is_table()) {
        item.check_table(kValues, {"to", "rate", "delay"});
        uplink.to = item.needed("to");
        read_link_members(item, uplink.link);
      }
      written.uplinks.push_back(uplink);
    }
  });
}

Type buffer_size(uint64_t& bytes) {
  const auto read = [&bytes](const Value& value) {
    bytes = read_size(value);
    if (bytes >= kMinBufferBytes) return;
    value.fail(fmt::format("{} is too small for a few jumbo frames; give at least {}",
                           size_text(bytes), size_text(kMinBufferBytes)));
  };
  return {.values = "a size from 32KiB to 256MiB", .read = read, .show = [&bytes] {
            return toml_string(size_text(bytes));
          }};
}

Type lossless_priorities(wire::PrioritySet& set) {
  constexpr std::string_view kValues = "true, false or a list of priorities such as [3, 4]";
  const auto read = [&set, kValues](const Value& value) {
    if (value.is_boolean()) {
      set = value.boolean() ? wire::kAllPriorities : 0;
      return;
    }
    for (const Value& item : value.list(kValues, wire::kPriorities)) {
      const int64_t priority = item.integer(0, wire::kPriorities - 1);
      if ((set & wire::set_of(priority)) != 0) {
        item.fail(fmt::format("priority {} is listed twice; remove one", priority));
      }
      set |= wire::set_of(priority);
    }
  };
  const auto show = [&set] {
    if (set == 0 || set == wire::kAllPriorities) return fmt::format("{}", set != 0);
    std::vector<unsigned> priorities;
    for (unsigned priority = 0; priority < wire::kPriorities; ++priority) {
      if ((set & wire::set_of(priority)) != 0) priorities.push_back(priority);
    }
    return fmt::format("[{}]", fmt::join(priorities, ", "));
  };
  return {.values = std::string(kValues), .read = read, .show = show};
}

Type ecn_marking(std::optional<fabric::EcnSettings>& ecn) {
  constexpr std::string_view kValues =
      R"(true, false or a table such as { min = "40KiB", max = "200KiB", chance = "1%" })";
  const auto read = [&ecn, kValues](const Value& value) {
    if (value.is_boolean()) {
      if (value.boolean()) ecn = fabric::EcnSettings{};
      return;
    }
    value.check_table(kValues, {"min", "max", "chance"});
    ecn = fabric::EcnSettings{};
    if (const auto min = value["min"]) ecn->min_bytes = read_size(*min);
    if (const auto max = value["max"]) ecn->max_bytes = read_size(*max);
    if (const auto chance = value["chance"]) {
      ecn->chance = read_quantity(*chance, kChanceValues, parse_chance);
    }
  };
  const auto show = [&ecn]() -> std::string {
    if (!ecn) return "false";
    return fmt::format(R"({{ min = "{}", max = "{}", chance = "{}" }})", size_text(ecn->min_bytes),
                       size_text(ecn->max_bytes), chance_text(ecn->chance));
  };
  return {.values = std::string(kValues), .read = read, .show = show};
}

}  // namespace

Keys fabric_keys(FabricDraft& draft) {
  WrittenSwitch& written = draft.current;
  fabric::SwitchSettings& settings = written.settings;

  // clang-format off
  return {
    {"version", integer(draft.version, kFabricVersion, kFabricVersion),
     "The file's format"},
    {"seed", integer(draft.seed, 0, UINT32_MAX),
     "It decides ECMP's hashes, which packets get ECN marks, and which a fault loses"},

    {"link", table_type()},
    {"link.rate", link_rate(draft.link),
     "The rate in each direction", R"(`"100gbit"`)"},
    {"link.delay", link_delay(draft.link),
     "The time that a bit takes from one end to the other", R"(`"1us"`)"},

    {"switch", table_type(Shape::kTableList)},
    {"switch.name", switch_name(written),
     "See [Names](#names)", kRequired},
    {"switch.hosts", host_list(written),
     "Each has a NIC with a link to this switch", "none"},
    {"switch.uplinks", uplink_list(written),
     "Each has a link to this switch. A table can have the `rate` and `delay` of that one link",
     "none"},
    {"switch.buffer", buffer_size(settings.buffer_bytes),
     "All of its ports share it. The headroom that PFC needs comes on top"},
    {"switch.pfc", lossless_priorities(settings.pfc),
     "The priorities for which it pauses the sender rather than drop. `true` is all eight"},
    {"switch.ecn", ecn_marking(settings.ecn),
     "The chance of a mark rises from nothing to `chance` as a queue grows from `min` to `max`. "
     "Beyond that, every packet is marked. `true` and any missing member have the example's values"},
    {"switch.trust", choice(settings.trust, {"dscp", "pcp"}),
     "Whether a frame's priority is the top three bits of its DSCP, or the PCP of its VLAN tag. "
     "Its hosts' NICs do the same"},
    {"switch.rate", link_rate(written.link),
     "For [its links](#what-a-link-gets)", "that of `[link]`"},
    {"switch.delay", link_delay(written.link),
     "For its links", "that of `[link]`"},
    {"switch.link", link_table(written.link),
     "Another way to write those two", "none"},
    {"switch.uplink", link_table(written.uplink),
     "For its uplinks alone", "none"},
  };
  // clang-format on
}

void check_buffer(const fabric::SwitchSettings& settings, const Value& table) {
  if (!settings.ecn) return;
  const Value ecn = table.needed("ecn");
  const std::string min = size_text(settings.ecn->min_bytes);
  if (settings.ecn->min_bytes > settings.ecn->max_bytes) {
    ecn.fail(fmt::format("`min` is {}, which is above `max` at {}; lower `min` or raise `max`", min,
                         size_text(settings.ecn->max_bytes)));
  }
  if (settings.ecn->min_bytes > settings.buffer_bytes) {
    ecn.fail(
        fmt::format("no queue can reach `min` at {}, since the buffer is {}; lower `min` or "
                    "raise `buffer`",
                    min, size_text(settings.buffer_bytes)));
  }
}

const std::string& read_node_name(const Value& value) {
  const std::string& name = value.text(kNodeNameValues);
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const auto is_allowed = [&](char c) {
    return is_letter(c) || (c >= '0' && c <= '9') || c == '-';
  };
  // A resolver takes a name such as "10" or "0xa" for an address.
  if (name.size() > kMaxNodeNameLength || !is_letter(name.front()) ||
      !std::ranges::all_of(name, is_allowed)) {
    const auto has_any = [&](const char* marks) {
      return name.find_first_of(marks) != std::string::npos;
    };
    if (has_any(",[{")) value.expected(kNodeNameValues, "write each name in quotes of its own");
    value.expected(kNodeNameValues, has_any("_:. ") ? "join words with '-'" : "");
  }
  if (name.ends_with('-')) value.expected("a name that ends with a letter or a digit");
  for (const char* own : {"localhost", "ip6-localhost", "ip6-loopback"}) {
    if (::strcasecmp(name.c_str(), own) != 0) continue;
    value.fail(
        fmt::format("to every host, {:?} means that host itself; choose another name", name));
  }
  return name;
}

double read_rate(const Value& value) { return read_quantity(value, kRateValues, parse_rate_gbps); }

fabric::Time read_delay(const Value& value) {
  return read_quantity(value, kDelayValues, parse_delay);
}

}  // namespace urnic::config
