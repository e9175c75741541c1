// --set, against the file that says the same.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "config_support.h"
#include "support/settings_text.h"

namespace urnic::config {
namespace {

using test::settings_text;
using Words = std::vector<std::string>;

/// Two devices, with more keys at the top and in each.
std::string two_devices(std::string_view top = "", std::string_view first = "",
                        std::string_view second = "") {
  return fmt::format(
      "{}\n[[device]]\naddresses = ['192.0.2.1/24']\n{}\n"
      "[[device]]\naddresses = ['192.0.2.2/24']\n{}\n",
      top, first, second);
}

std::string in_both(std::string_view keys) { return two_devices("", keys, keys); }

TEST(ConfigSet, MeansWhatTheFileWouldSay) {
  const std::pair<Words, std::string> cases[] = {
      {{"log_level=debug"}, two_devices("log_level = 'debug'")},
      {{"log_level='debug'"}, two_devices("log_level = 'debug'")},
      {{R"( log_level = "\u0064ebug" )"}, two_devices("log_level = 'debug'")},
      {{"log_level=off", "log_level=warn"}, two_devices("log_level = 'warn'")},
      {{"dataplane.lcores=2", "dataplane.cpu=3,1"},
       two_devices("dataplane = {lcores = 2, cpu = [3, 1]}")},
      {{"dataplane.poll=never", "dataplane={lcores=2, cpu=[0,1]}"},
       two_devices("dataplane = {poll = 'never', lcores = 2, cpu = [0, 1]}")},
      {{"dataplane.telemetry=123"}, two_devices("dataplane.telemetry = '123'")},
      {{"access.mode=640", "access.group=rdma", "access.owner=5"},
       two_devices("access = {mode = '0640', group = 901, owner = 5}")},
      {{"device.mtu=1500"}, in_both("mtu = 1500")},
      {{"device.offloads=false"}, in_both("offloads = false")},
      {{"device.offloads=false", "device.urnic0={offloads=true}"},
       two_devices("", "", "offloads = false")},
      {{"device.part_id=0x1_017"}, in_both("part_id = 4119")},
      {{"device.mtu=1500", "device.urnic1.mtu=9000"}, two_devices("", "mtu = 1500", "mtu = 9000")},
      {{"device.urnic1.mtu=9000", "device.mtu=1500"}, in_both("mtu = 1500")},
      {{"device.urnic0.name=mlx5_0", "device.mlx5_0.dscp=3"},
       two_devices("", "name = 'mlx5_0'\ndscp = 3")},
      {{"device.urnic0.name=device", "device.device.dscp=3"},
       two_devices("", "name = 'device'\ndscp = 3")},
      {{"device.congestion.line_rate=.5", "device.broadcast.rate=2.5"},
       in_both("congestion.line_rate = 0.5\nbroadcast.rate = 2.5")},
      {{"device.urnic1={vlan=5, broadcast.mtu=1024}", "device.urnic1.broadcast.hop_limit=2"},
       two_devices("", "", "vlan = 5\nbroadcast = {mtu = 1024, hop_limit = 2}")},
      {{"device.urnic1.dpdk=net_memif0,role=server"},
       two_devices("", "", "dpdk = 'net_memif0,role=server'")},
      {{"device.urnic1.vxlan={underlay=urnic0, vni=7, remotes=192.0.2.8}",
        "device.urnic1.vxlan.remotes+=192.0.2.9"},
       two_devices("", "",
                   "vxlan = {underlay = 'urnic0', vni = 7, remotes = ['192.0.2.8', '192.0.2.9']}")},
      {{"device.gateways=192.0.2.9,fe80::1"}, in_both("gateways = ['192.0.2.9', 'fe80::1']")},
      {{R"(device.gateways=["192.0.2.9", fe80::1,])"},
       in_both("gateways = ['192.0.2.9', 'fe80::1']")},
      {{"device.gateways=192.0.2.9", "device.gateways=[]"}, two_devices()},
      {{"device.routes={to=10.0.0.0/8, via=192.0.2.7},{to='::/0'}"},
       in_both("routes = [{to = '10.0.0.0/8', via = '192.0.2.7'}, {to = '::/0'}]")},
      {{"device.flows=udp actions=tag:7,count", "device.flows+=['tcp actions=tag:7,count']"},
       in_both("flows = ['udp actions=tag:7,count', 'tcp actions=tag:7,count']")},
      {{"device+={name=third, addresses=[192.0.2.3/24, 2001:db8::3/64]}", "device.third.mtu=600"},
       two_devices() + "[[device]]\nname = 'third'\nmtu = 600\n"
                       "addresses = ['192.0.2.3/24', '2001:db8::3/64']"},
      {{"device={interface=eth0}"}, "[[device]]\ninterface = 'eth0'"},
  };
  for (const auto& [assignments, file] : cases) {
    EXPECT_EQ(settings_text(parse(two_devices(), assignments)), settings_text(parse(file)))
        << assignments.back();
  }
}

TEST(ConfigSet, ReplacesOrExtendsWhatTheFileSays) {
  const Config config = parse(two_devices("", "mtu = 1"),
                              {"device.urnic0.mtu=600", "device.urnic0.addresses=10.0.0.1/8",
                               "device.urnic1.addresses+=10.0.0.2/8"});
  EXPECT_EQ(settings_text(config),
            settings_text(parse("[[device]]\nmtu = 600\naddresses = ['10.0.0.1/8']\n"
                                "[[device]]\naddresses = ['192.0.2.2/24', '10.0.0.2/8']")));
}

TEST(ConfigSet, AValueStaysAValue) {
  for (const std::string value :
       {"a\nlog_level = 'off'", "a'\n[access]\nmode = '0666'\n#", "a, log_level=off", "a # b",
        "[a]", "{a=b}", R"(a\n"b")", "1", "a=b", "é"}) {
    Config expected = parse(two_devices());
    expected.socket = value;
    const Config config = parse(two_devices(), {"socket=" + value});
    EXPECT_EQ(settings_text(config), settings_text(expected));
    EXPECT_EQ(settings_text(parse(list_config(config))), settings_text(expected));
  }
}

TEST(ConfigSet, AMistakeIsNamedWithTheNearestRightKeyOrValue) {
  const std::pair<std::string, std::string> cases[] = {
      {"device.mut=1", "unknown key; the nearest is device.mtu"},
      {"mtu=1", "unknown key; the nearest is device.mtu"},
      {"lcores=1", "unknown key; the nearest is dataplane.lcores"},
      {"device.dma=copy", "unknown key; the nearest is dataplane.dma"},
      {"dataplane.mtu=1", "unknown key; the nearest is device.mtu"},
      {"log-level=off", "unknown key; the nearest is log_level"},
      {"log.level=off", "unknown key; the nearest is log_level"},
      {"device.addr=1", "unknown key; the nearest is device.addresses"},
      {"device.line_rate=1", "unknown key; the nearest is device.congestion.line_rate"},
      {"device.brodcast.mtu=1", "unknown key; the nearest is device.broadcast.mtu"},
      {"device.routes.via=1", "unknown key; the nearest is device.routes"},
      {"urnic1.mtu=1", "unknown key; the nearest is device.urnic1.mtu"},
      {"device.urnic1.mut=1", "unknown key; the nearest is device.urnic1.mtu"},
      {"device.urnic1.lcores=1", "unknown key; the nearest is dataplane.lcores"},
      {"device.1.mtu=1", "no device is called \"1\"; the nearest key is device.urnic1.mtu"},
      {"dataplane={cores=1}", "unknown key \"cores\"; the nearest is dataplane.lcores"},
      {"device.mtu", "expected device.mtu=VALUE"},
      {"=1", "expected KEY=VALUE, such as device.mtu=1500"},
      {"device.mtu=15000", "found 15000; the nearest is 9216"},
      {"device.mtu=-1", "found -1; the nearest is 576"},
      {"device.mtu=99999999999999999999", "the nearest is 9216"},
      {"device.mtu=1500 # a", "expected an integer from 576 to 9216, found \"1500 # a\""},
      {"device.mtu=", "expected an integer from 576 to 9216, found \"\""},
      {"device.broadcast.rate=90.5", "found 90.5; the nearest is 100"},
      {"device.offloads=no", "expected true or false, found \"no\""},
      {"device.offloads=False", "expected true or false, found \"False\""},
      {"device.offloads=0", "expected true or false, found 0"},
      {"device.offloads='false'", "found \"false\"; remove the quotes"},
      {"device.offload=false", "unknown key; the nearest is device.offloads"},
      {"dataplane.dma=map", "found \"map\"; the nearest is \"mapped\""},
      {"log_level=DEBUG", "found \"DEBUG\"; the nearest is \"debug\""},
      {"device.addresses=", "the value is missing; an empty list is []"},
      {"device.addresses=10.0.0.1/8", "with --set device.NAME.addresses=..."},
      {"device.mtu+=1", "+= adds to a list, and device.mtu is not one; use ="},
      {"dataplane=1", "such as dataplane.poll, or write {KEY=VALUE, ...}"},
      {"device.routes={to=::/0, to=::/1}", "\"to\" is given twice; remove one"},
      {"device.routes=[{to=::/0]", "the brackets or braces are not in pairs"},
      {"device.gateways='a", "a quote is not closed"},
      {"socket='a' # b", "a value that starts with a quote must be one TOML string"},
      {"socket=\xff", "expected UTF-8 text"},
  };
  for (const auto& row : cases) {
    const std::string error = error_from([&] { parse(two_devices(), {row.first}); });
    EXPECT_THAT(error, testing::StartsWith("--set " + row.first + ": "));
    EXPECT_THAT(error, testing::EndsWith(row.second));
  }
}

TEST(ConfigSet, AnErrorStaysOnOneLine) {
  EXPECT_EQ(error_from([] { parse(two_devices(), {"device.dscp=1\nmtu=600"}); }),
            R"(--set device.dscp=1\u000amtu=600: expected an integer from 0 to 63, )"
            R"(found "1\nmtu=600")");
}

TEST(ConfigSet, CannotReplaceWhatAnOptionGave) {
  const auto error_with = [](const std::string& assignment) {
    return error_from(
        [&] { config_for_interface("eth0", fake_interface, {.assignments = {assignment}}); });
  };
  for (const char* assignment :
       {"device.interface=eth1", "device.urnic0={interface=eth1}", "device={}"}) {
    EXPECT_THAT(error_with(assignment), testing::HasSubstr("conflicts with --interface eth0"));
  }
  EXPECT_EQ(error_with("device.interface=eth0"), "no error");
  EXPECT_EQ(error_with("device+={interface=eth1}"), "no error");
}

TEST(ConfigSet, ARefusedKeyIsRefusedInEveryForm) {
  for (const std::string assignment :
       {"access.mode=0666", "access={mode=0666}", "device.tap=a", "device.urnic1.tap=a",
        "device.urnic1={tap=a}", "device+={tap=a}"}) {
    const Overrides overrides{.assignments = {assignment},
                              .refusals = {{"access", "not here"}, {"device.tap", "not here"}}};
    EXPECT_EQ(error_from([&] { parse_config(two_devices(), "a.toml", fake_interface, overrides); }),
              "--set " + assignment + ": not here");
  }
}

}  // namespace
}  // namespace urnic::config
