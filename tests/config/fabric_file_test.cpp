// A fabric's file, and the daemon's key that names one.
#include "config/fabric/fabric_file.h"

#include <gmock/gmock.h>

#include "config/fabric/quantities.h"
#include "config_support.h"
#include "fabric/layout.h"
#include "support/settings_text.h"

namespace urnic::config {
namespace {

using namespace std::chrono_literals;
using fabric::LinkSettings;

const std::string kFabricSamples = URNIC_CHECKOUT "/config/fabric-";
constexpr std::string_view kOneSwitch = "[[switch]]\nname = 'leaf0'\nhosts = ['host0']\n";

fabric::Topology fabric_from(std::string_view text) {
  fabric::Topology topology = parse_fabric(text, "f.toml");
  EXPECT_EQ(parse_fabric(list_fabric(topology), "listing.toml"), topology) << list_fabric(topology);
  return topology;
}

fabric::SwitchSettings switch_with(std::string_view lines) {
  return fabric_from(fmt::format("{}{}", kOneSwitch, lines)).switches.at(0);
}

std::string fabric_error(const std::string& text) {
  return error_from([&] { parse_fabric(text, "f.toml"); });
}

LinkSettings link_in(const fabric::Layout& layout, std::string_view port) {
  return layout.ports()[layout.find_port(port).value()].link;
}

TEST(FabricFile, EveryKeyButTheNamesHasADefault) {
  const fabric::SwitchSettings expected{.name = "leaf0",
                                        .hosts = {"host0"},
                                        .host_link = {100, 1us},
                                        .buffer_bytes = 2 << 20,
                                        .pfc = 0,
                                        .ecn = std::nullopt,
                                        .trust = wire::Trust::kDscp};
  EXPECT_EQ(fabric_from(kOneSwitch), (fabric::Topology{{expected}, 0}));
}

TEST(FabricFile, ReadsEachKeyOfASwitch) {
  EXPECT_EQ(fabric_from(fmt::format("version = 1\nseed = 7\n{}", kOneSwitch)).seed, 7U);
  EXPECT_EQ(switch_with("buffer = '1.5MiB'").buffer_bytes, 1536U * 1024);
  EXPECT_EQ(switch_with("buffer = '40001B'").buffer_bytes, 40001U);
  EXPECT_EQ(switch_with("pfc = true").pfc, 0xff);
  EXPECT_EQ(switch_with("pfc = false").pfc, 0);
  EXPECT_EQ(switch_with("pfc = [7, 3]").pfc, 0x88);
  EXPECT_EQ(switch_with("trust = 'pcp'").trust, wire::Trust::kPcp);
  EXPECT_EQ(switch_with("ecn = false").ecn, std::nullopt);
  EXPECT_EQ(switch_with("ecn = true").ecn, (fabric::EcnSettings{40960, 204800, 0.01}));
  EXPECT_EQ(switch_with("ecn = { min = '0B', chance = '12.5%' }").ecn,
            (fabric::EcnSettings{0, 204800, 0.125}));
  EXPECT_EQ(switch_with("[switch.ecn]\nmin = '1MiB'\nmax = '1MiB'").ecn,
            (fabric::EcnSettings{1 << 20, 1 << 20, 0.01}));
}

TEST(FabricFile, ALinkTakesEachValueFromTheMostSpecificPlace) {
  const fabric::Layout layout(fabric_from(R"(
    [link]
    rate = "10gbit"
    delay = "2us"
    [[switch]]
    name = "plain"
    hosts = ["a"]
    uplinks = ["spine", "fast"]
    [[switch]]
    name = "own"
    hosts = ["b"]
    uplinks = ["spine", "fast"]
    rate = "25gbit"
    link = { delay = "3us" }
    [[switch]]
    name = "uneven"
    hosts = ["c"]
    uplinks = [{ to = "spine", rate = "1gbit" }, "fast"]
    uplink = { rate = "50gbit", delay = "4us" }
    [[switch]]
    name = "spine"
    [[switch]]
    name = "fast"
    link.rate = "400gbit")"));
  const std::pair<const char*, LinkSettings> expected[] = {
      {"a:plain", {10, 2us}},  {"plain:spine", {10, 2us}}, {"plain:fast", {400, 2us}},
      {"b:own", {25, 3us}},    {"own:spine", {25, 3us}},   {"own:fast", {400, 3us}},
      {"c:uneven", {10, 2us}}, {"uneven:spine", {1, 4us}}, {"fast:uneven", {50, 4us}}};
  for (const auto& [port, link] : expected) EXPECT_EQ(link_in(layout, port), link) << port;
}

TEST(FabricQuantities, TakeTheSpellingsThatMeanOneThing) {
  for (const char* text : {"2.5gbit", "2500mbit", "2.5 Gbit", "2.5Gbit/s", "2.5Gb/s", "2.5Gbps"}) {
    EXPECT_EQ(parse_rate_gbps(text), 2.5) << text;
  }
  for (const char* text : {"1500ns", "1.5us", "1.5 \u00b5s", "1.5\u03bcs", "0.0015ms", " 1.5US "}) {
    EXPECT_EQ(parse_delay(text), 1500ns) << text;
  }
  EXPECT_EQ(parse_size("0.25GiB"), 256U << 20);
  EXPECT_EQ(parse_chance("0.001 %"), 0.00001);
}

TEST(FabricQuantities, RefuseTheOthers) {
  for (const char* text : {"100", "100G", "100gb", "100GB/s", "100gbps", "100GBps", "1,000mbit",
                           "gbit", "-1gbit", "nangbit", "1e2gbit", "999kbit", "1601gbit", ""}) {
    EXPECT_THROW(parse_rate_gbps(text), abi::Error) << text;
  }
  for (const char* text : {"2", "2M", "2MB", "2mb", "2Mib", "40KB", "257MiB"}) {
    EXPECT_THROW(parse_size(text), abi::Error) << text;
  }
  for (const char* text : {"0", "1m", "-1us", "101ms"}) {
    EXPECT_THROW(parse_delay(text), abi::Error) << text;
  }
  for (const char* text : {"0.01", "101%", "1,5%"}) {
    EXPECT_THROW(parse_chance(text), abi::Error) << text;
  }
}

TEST(FabricFile, AMistakeInASwitchGetsItsLineItsCauseAndAWayOut) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"bufer = '1MiB'", "4: switch.bufer: unknown key; the nearest is switch.buffer"},
      {"seed = 1", "4: switch.seed: unknown key; the nearest is seed, which goes above the first"},
      {"ecn = { mim = '1KiB' }", "4: switch.ecn.mim: unknown key \"mim\"; the nearest is min"},
      {"link = { speed = '1gbit' }", "4: switch.link.speed: unknown key"},
      {"rate = 100",
       "4: switch.rate: expected a rate from 1mbit to 1600gbit such as \"25gbit\", found 100; "
       "write "
       "it with its unit, in quotes"},
      {"rate = '100G'", "found \"100G\"; the units are mbit and gbit"},
      {"buffer = '2MB'", "found \"2MB\"; the units are B, KiB and MiB, since KB and MB have two"},
      {"buffer = '9KiB'", "4: switch.buffer: 9KiB is too small for a few jumbo frames; give at"},
      {"ecn = { chance = 0.01 }", "4: switch.ecn.chance: expected a chance from 0% to 100%"},
      {"ecn = { min = '300KiB' }",
       "4: switch.ecn: `min` is 300KiB, which is above `max` at 200KiB"},
      {"ecn = true\nbuffer = '32KiB'", "4: switch.ecn: no queue can reach `min` at 40KiB"},
      {"pfc = 'true'", "4: switch.pfc: expected true, false or a list of priorities"},
      {"pfc = [8]", "4: switch.pfc: expected an integer from 0 to 7, found 8"},
      {"pfc = [3, 3]", "4: switch.pfc: priority 3 is listed twice"},
      {"rate = '1gbit'\nlink.rate = '2gbit'", "5: switch.link.rate: line 4 sets this too"},
      {"delay = '6ms'",
       "4: switch.delay: a link of 100gbit with a delay of 6ms would have more than 64MiB in "
       "flight; lower the rate, or keep the delay within 5.368ms"},
      {"uplink.rate = '1gbit'", "4: switch.uplink.rate: this has no effect, since this switch has"},
      {"uplinks = ['s']\nuplink.rate = '1gbit'\n[[switch]]\nname = 's'\nrate = '2gbit'",
       "8: switch.rate: this has no effect"},
      {"uplinks = ['spin0']\n[[switch]]\nname = 'spine0'",
       "4: switch.uplinks: no switch is called \"spin0\"; the nearest is \"spine0\""},
      {"uplink = 's'", "a list of the switches above goes in `uplinks`"},
      {"[[switch]]\nname = 's'\nhosts = ['a, b']", "write each name in quotes of its own"},
      {"[[switch]]\nname = 's'\nhosts = ['h[0-3]']", "write each name in quotes of its own"},
      {"uplinks = ['leaf0']", "4: switch.uplinks: a switch cannot be its own uplink"},
      {"uplinks = ['host0']", "4: switch.uplinks: \"host0\" is a host, not a switch"},
      {"uplinks = [{ rate = '1gbit' }]", "4: switch.uplinks: `to` is missing"},
      {"uplinks = ['s',\n's']\n[[switch]]\nname = 's'", "5: switch.uplinks: s is listed twice"},
      {"uplinks = ['s']\n[[switch]]\nname = 's'\nuplinks = ['leaf0']",
       "7: switch.uplinks: leaf0 names this link too, on line 4"},
      {"[[switch]]\nname = 's'", "5: switch.name: there is no path between s and leaf0"},
      {"[[switch]]\nhosts = ['b']", "4: switch: `name` is missing"},
      {"[[switch]]\nname = 'Leaf0'",
       "5: switch.name: the switch on line 2 is called \"leaf0\" too"},
      {"[[switch]]\nname = 's'\nhosts = ['leaf0']", "6: switch.hosts: \"leaf0\" is the switch on"},
      {"[[switch]]\nname = 's'\nhosts = ['Host0']", "6: switch.hosts: \"Host0\" differs only in"},
      {"[[switch]]\nname = 's'\nhosts = ['b', 'b']", "6: switch.hosts: \"b\" is listed twice"}};
  for (const auto& [lines, error] : mistakes) {
    EXPECT_THAT(fabric_error(fmt::format("{}{}", kOneSwitch, lines)),
                testing::AllOf(testing::StartsWith("f.toml:"), testing::HasSubstr(error)));
  }
}

TEST(FabricFile, AMistakeInTheWholeDoesToo) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"", "f.toml:1: no switch is defined"},
      {"[[switch]]\nname = 's'", "f.toml:2: switch.name: no switch has a host"},
      {"[switch]\nname = 's'", "f.toml:1: switch: expected [[switch]] tables, found a table"},
      {"version = 2\nlinks = 1", "f.toml:1: version: expected 1, found 2"},
      {"rate = '1gbit'", "f.toml:1: rate: unknown key; the nearest is link.rate, which goes under"},
      {"[link]\npfc = true", "the nearest is switch.pfc, which goes under [[switch]]"},
      {"[link]\nrate = 100gbit", "f.toml:2: not valid TOML"},
      {"[[device]]", "f.toml:1: device: this is a daemon's configuration"}};
  for (const auto& [text, error] : mistakes) {
    EXPECT_THAT(fabric_error(text), testing::HasSubstr(error));
  }
}

TEST(FabricFile, ANameMustSuitAHost) {
  const auto as_host = [](const std::string& name) {
    return fabric_error(fmt::format("[[switch]]\nname = 's'\nhosts = ['{}']", name));
  };
  const auto as_switch = [](const std::string& name) {
    return fabric_error(fmt::format("[[switch]]\nhosts = ['h']\nname = '{}'", name));
  };
  for (const std::string& name :
       std::vector<std::string>{"a_1", "a:b", "a.b", "a b", "10", "-a", "a-", "", "LocalHost",
                                "\u00e9", "<b>", std::string(61, 'a')}) {
    EXPECT_THAT(as_host(name), testing::StartsWith("f.toml:3: switch.hosts: ")) << name;
    EXPECT_THAT(as_switch(name), testing::StartsWith("f.toml:3: switch.name: ")) << name;
  }
  for (const std::string& name : std::vector<std::string>{"a", "ToR-1", std::string(60, 'a')}) {
    EXPECT_EQ(as_host(name), "no error");
    EXPECT_EQ(as_switch(name), "no error");
  }
}

TEST(FabricFile, HasAtMost64NicsAnd64Switches) {
  const auto chain = [](unsigned switches, std::string_view first_hosts) {
    std::string text = fmt::format("[[switch]]\nname = 's0'\nhosts = [{}]\n", first_hosts);
    for (unsigned at = 1; at < switches; ++at) {
      text +=
          fmt::format("[[switch]]\nname = 's{}'\nhosts = ['h']\nuplinks = ['s{}']\n", at, at - 1);
    }
    return text;
  };
  EXPECT_EQ(fabric_from(chain(64, "'h'")).nics().back().name, "h_63");
  EXPECT_THAT(fabric_error(chain(64, "'h', 'g'")), testing::HasSubstr("at most 64 NICs"));
  EXPECT_THAT(fabric_error(chain(65, "")), testing::HasSubstr("at most 64 entries, found 65"));
}

TEST(FabricFile, ReadsWhatWindowsSaves) {
  EXPECT_EQ(fabric_from("\xef\xbb\xbf[[switch]]\r\nname = 'leaf0'\r\nhosts = ['host0']\r\n"),
            fabric_from(kOneSwitch));
}

TEST(FabricSamples, AreLosslessAndHaveTheirShapes) {
  const std::tuple<const char*, size_t, size_t> samples[] = {
      {"single-switch", 8, 1}, {"leaf-spine", 8, 4}, {"rail-optimised", 4, 4}};
  for (const auto& [name, hosts, switches] : samples) {
    const fabric::Topology topology = fabric_from(contents_of(kFabricSamples + name + ".toml"));
    EXPECT_EQ(topology.hosts().size(), hosts) << name;
    EXPECT_EQ(topology.nics().size(), 8U) << name;
    EXPECT_EQ(topology.switches.size(), switches) << name;
    for (const fabric::SwitchSettings& one : topology.switches) {
      EXPECT_TRUE(one.pfc == wire::kAllPriorities && one.ecn) << name << " " << one.name;
    }
  }
}

/// A daemon whose eight devices, on lines 2 to 9, are the NICs of the rail-optimised sample.
std::string daemon_on_rails() {
  std::string text = fmt::format("fabric = '{}rail-optimised.toml'\ndevice = [", kFabricSamples);
  for (unsigned host = 0; host < 4; ++host) {
    text += fmt::format("{{ name = 'host{0}' }},\n{{ name = 'host{0}_1' }},\n", host);
  }
  return text + "]";
}

TEST(DaemonOnAFabric, TakesEachLineRateFromTheLink) {
  const Config config = parse(daemon_on_rails(), {"device.host1.congestion.line_rate=0.002",
                                                  "device.host2.congestion.min_rate=100",
                                                  "device+={name=outer, interface=eth0}"});
  EXPECT_EQ(config.dataplane.fabric, load_fabric(config.fabric_file));
  std::vector<double> rates;
  for (const DeviceSettings& device : config.dataplane.devices) {
    rates.push_back(device.congestion.line_rate_gbps);
  }
  EXPECT_THAT(rates, testing::ElementsAre(400, 400, 0.002, 400, 400, 400, 400, 400, 25));
  EXPECT_EQ(test::settings_text(parse(list_config(config))), test::settings_text(config));
}

TEST(DaemonOnAFabric, NeedsExactlyItsNicsAndOneLcore) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"dataplane.lcores=2", "expected 1, found 2; a fabric runs on one lcore"},
      {"device.host3.name=hots3", "no NIC called hots3; the nearest without a device is host3"},
      {"device+={name=host4}", "no NIC called host4; add it to a switch's `hosts`"},
      {"device.host1.interface=eth0", "a.toml:4: device.name: host1 is a NIC of the fabric"},
      {"device={name=host0}", "a.toml:1: fabric: its NIC host0_1 has no device; add a [[device]]"},
      {"fabric=/nonexistent.toml", "cannot read the fabric file /nonexistent.toml"}};
  for (const auto& [assignment, error] : mistakes) {
    const std::vector<std::string> assignments{assignment};
    EXPECT_THAT(error_from([&] { parse(daemon_on_rails(), assignments); }),
                testing::HasSubstr(error));
  }
}

}  // namespace
}  // namespace urnic::config
