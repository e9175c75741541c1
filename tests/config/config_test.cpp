#include "config/config.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <infiniband/verbs.h>

#include "config_support.h"

namespace urnic::config {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

DeviceSettings device_with(const std::string& keys) {
  return parse("[[device]]\n" + keys).dataplane.devices.at(0);
}

std::vector<std::string> addresses_of(const DeviceSettings& device) {
  std::vector<std::string> texts;
  texts.reserve(device.addresses.size());
  for (const Address& address : device.addresses) {
    texts.push_back(fmt::format("{}/{}{}", address.ip.to_string(), address.prefix_length,
                                address.shared_with_kernel ? " shared" : ""));
  }
  return texts;
}

TEST(Config, BareDevicesGetDefaultsAndDistinctIdentities) {
  const Config config = parse("[[device]]\n[[device]]\n");
  EXPECT_EQ(config.socket, "/run/urnic/control.sock");
  EXPECT_EQ(config.log_level, "info");
  EXPECT_EQ(config.dataplane.poll, PollMode::kAuto);
  EXPECT_THAT(config.dataplane.cpus, ElementsAre());
  const auto& devices = config.dataplane.devices;
  ASSERT_EQ(devices.size(), 2U);
  EXPECT_EQ(devices[1].name, "urnic1");
  EXPECT_EQ(devices[1].mtu, 4200);
  EXPECT_NE(devices[0].mac, devices[1].mac);
  EXPECT_FALSE(devices[1].administrator);
  EXPECT_EQ(devices[1].netdev, "");
}

TEST(Config, ReadsEveryKey) {
  const Config config = parse(R"(
    version = 1
    socket = "/tmp/s"
    log_level = "debug"
    dataplane = { poll = "never", cpu = 3 }
    [[device]]
    name = "left"
    mac = "02-AB-00-00-00-01"
    mtu = 9000
    vlan = 100
    addresses = ["2001:db8::1/64", "192.0.2.1/24"]
    part_id = 0x1234)");
  EXPECT_EQ(config.socket, "/tmp/s");
  EXPECT_EQ(config.log_level, "debug");
  EXPECT_EQ(config.dataplane.poll, PollMode::kNever);
  EXPECT_THAT(config.dataplane.cpus, ElementsAre(3));
  const auto& device = config.dataplane.devices.at(0);
  EXPECT_EQ(device.name, "left");
  EXPECT_EQ(device.mac.to_string(), "02:ab:00:00:00:01");
  EXPECT_EQ(device.mtu, 9000);
  EXPECT_EQ(device.vlan, 100);
  EXPECT_EQ(device.part_id, 0x1234U);
  EXPECT_THAT(addresses_of(device), ElementsAre("2001:db8::1/64", "192.0.2.1/24"));
}

TEST(Config, ReadsTheManagementKeys) {
  const auto device = device_with(R"(
    addresses = ["192.0.2.1/24"]
    administrator = "192.0.2.7"
    netdev = "lab0.100"
    [device.broadcast]
    service_level = 3
    flow_label = 0xfffff
    hop_limit = 9
    traffic_class = 104
    mtu = 1024
    rate = 100
    packet_lifetime = 31)");
  EXPECT_EQ(device.administrator, wire::IpAddress::parse("192.0.2.7"));
  EXPECT_EQ(device.netdev, "lab0.100");
  EXPECT_EQ(device.broadcast.service_level, 3);
  EXPECT_EQ(device.broadcast.flow_label, 0xfffffU);
  EXPECT_EQ(device.broadcast.hop_limit, 9);
  EXPECT_EQ(device.broadcast.traffic_class, 104);
  EXPECT_EQ(device.broadcast.mtu, IBV_MTU_1024);
  EXPECT_EQ(device.broadcast.rate, IBV_RATE_100_GBPS);
  EXPECT_EQ(device.broadcast.packet_lifetime, 31);
}

TEST(Config, BroadcastKeysThatAreLeftOutKeepTheirDefaults) {
  const mad::BroadcastGroup group = device_with("broadcast.rate = 2.5").broadcast;
  EXPECT_EQ(group.rate, IBV_RATE_2_5_GBPS);
  EXPECT_EQ(group.mtu, IBV_MTU_4096);
  EXPECT_EQ(group.hop_limit, 64);
  EXPECT_EQ(group.packet_lifetime, 16);
}

TEST(Config, AnAdministratorIsReachedFromAnInterfacesOrTheLinkLocalAddress) {
  EXPECT_TRUE(device_with("interface = 'eth0'\nadministrator = '192.0.2.1'").administrator);
  EXPECT_TRUE(device_with("administrator = 'fe80::1'").administrator);
}

TEST(Config, DerivesTheMacFromTheFirstIpv4Address) {
  EXPECT_EQ(device_with("addresses = ['2001:db8::1/64', '192.0.2.1/24']").mac.to_string(),
            "02:75:c0:00:02:01");
}

TEST(Config, AcceptsAByteOrderMarkAndCrlf) {
  EXPECT_EQ(parse("\xef\xbb\xbf[[device]]\r\nmtu = 1500\r\n").dataplane.devices.at(0).mtu, 1500);
}

TEST(Config, ADeviceTakesItsInterfacesIdentity) {
  for (const auto& device :
       {device_with("interface = 'eth0'"),
        config_for_interface("eth0", fake_interface).dataplane.devices.at(0)}) {
    EXPECT_EQ(device.name, "urnic0");
    EXPECT_EQ(device.interface, "eth0");
    EXPECT_EQ(device.mac.to_string(), "02:00:00:00:00:09");
    EXPECT_EQ(device.mtu, 1500);
    EXPECT_THAT(addresses_of(device),
                ElementsAre("192.0.2.9/24 shared", "fe80::ff:fe00:9/64 shared"));
  }
}

TEST(Config, AnInterfacesMtuIsCappedAndCanBeLowered) {
  EXPECT_EQ(device_with("interface = 'jumbo'").mtu, kMaxEthernetMtu);
  EXPECT_EQ(device_with("interface = 'jumbo'\nmtu = 1200").mtu, 1200);
}

TEST(Config, OwnAddressesAreSharedOnlyIfTheKernelHasThemToo) {
  EXPECT_THAT(addresses_of(
                  device_with("interface = 'eth0'\naddresses = ['192.0.2.9/24', '192.0.2.10/24']")),
              ElementsAre("192.0.2.9/24 shared", "192.0.2.10/24", "fe80::ff:fe00:9/64 shared"));
}

TEST(Config, NothingOnAVlanIsShared) {
  EXPECT_THAT(
      addresses_of(device_with("interface = 'eth0'\nvlan = 5\naddresses = ['192.0.2.9/24']")),
      ElementsAre("192.0.2.9/24"));
}

TEST(Config, ErrorsNameTheLineTheKeyAndWhatWasExpected) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "a.toml: no device is defined"},
      {"\nsocket = /tmp/s", "a.toml:2: not valid TOML"},
      {"version = 2\nnew_key = 1", "a.toml:1: version: expected 1, found 2"},
      {"\nsockett = 'x'", "a.toml:2: sockett: unknown key; the nearest is socket"},
      {"socket = 5", "a.toml:1: socket: expected a path of up to 107 bytes in quotes, found 5"},
      {"socket = '" + std::string(200, 'x') + "'", "a.toml:1: socket: socket path"},
      {"log_level = 'loud'", "a.toml:1: log_level: expected one of \"trace\", \"debug\""},
      {"dataplane = 1", "a.toml:1: dataplane: expected a table, found 1"},
      {"[dataplane]\npoll = true", "a.toml:2: dataplane.poll: expected one of \"auto\""},
      {"[dataplane]\nlcores = 2\ncpu = 1",
       "a.toml:3: dataplane.cpu: expected a CPU for each lcore"},
      {"[access]\nmode = 660",
       "a.toml:2: access.mode: expected an octal mode such as 0660 in quotes"},
      {"[access]\nmode = '0680'", "a.toml:2: access.mode: expected an octal mode"},
      {"[access]\noperators = 'no such'", "a.toml:2: access.operators: expected a group that"},
      {"[access]\nuser = 'no such'", "a.toml:2: access.user: expected a user that"},
      {"[[device]]\ninterface = 'a'\ndpdk = 'b'", "a.toml:3: device.dpdk: a device has one link"},
      {"[[device]]\ninterface = 'a'\ntap = 'b'", "a.toml:3: device.tap: the kernel already sees"},
      {"[[device]]\ndpdk = 'net_tap0,a=1'\n[[device]]\ndpdk = 'net_tap0'",
       "a.toml:4: device.dpdk: net_tap0 is taken by the earlier device urnic0"},
      {"[[device]]\npriority = 3", "a.toml:2: device.priority: a priority travels in the VLAN tag"},
      {"[[device]]\ninterface = 'a'\ngateways = ['198.51.100.1']",
       "a.toml:3: device.gateways: 198.51.100.1 is in none of the networks of urnic0"},
      {"[[device]]\ninterface = 'a'\ngateways = ['192.0.2.1', '192.0.2.2']",
       "a.toml:3: device.gateways: there can be one default gateway"},
      {"[[device]]\ninterface = 'a'\nroutes = [{to = '::/0', via = '192.0.2.1'}]",
       "a.toml:3: device.routes.via: expected an address of the same IP version"},
      {"[[device]]\nneighbours = [{address = 'fe80::1'}]",
       "a.toml:2: device.neighbours: `mac` is missing"},
      {"[[device]]\nvxlan = {underlay = 'urnic0'}",
       "a.toml:2: device.vxlan.underlay: expected the name of an earlier"},
      {"[[device]]\n[[device]]\nvxlan = {underlay = 'urnic0', vni = 1, remotes = []}",
       "a.toml:3: device.vxlan.remotes: expected at least one"},
      {"[[device]]\naddresses = ['10.0.0.1/8']\n[[device]]\naddresses = ['10.0.0.1/8']\n"
       "vxlan = {underlay = 'urnic0', vni = 1, remotes = ['10.0.0.2']}",
       "a.toml:3: device: urnic0 has 10.0.0.1 too, and rdma_cm could not tell the two apart"},
      {"[[device]]\ncongestion = {line_rate = 1, min_rate = 2}",
       "a.toml:2: device.congestion.min_rate: expected a number from 0.001 to 1"},
      {"[dataplane]\ncpu = -1", "a.toml:2: dataplane.cpu: expected an integer from 0 to"},
      {"[device]", "a.toml:1: device: expected [[device]] tables"},
      {"[[device]]\nname = 'urnic1'\n[[device]]", "a.toml:3: device: this name is taken"},
  };
  for (const auto& row : cases) {
    EXPECT_THAT(error_from([&] { parse(row.first); }), StartsWith(row.second)) << row.first;
  }
}

TEST(Config, RejectsBadDeviceValues) {
  const std::pair<std::string, std::string> cases[] = {
      {"address = []", "2: device.address: unknown key"},
      {"name = '../x'", "2: device.name: expected a name"},
      {"name = ''", "2: device.name: expected a name"},
      {"mtu = '1500'", "2: device.mtu: expected an integer from 576 to 9216, found \"1500\""},
      {"mtu = 67036", "2: device.mtu: expected an integer from 576 to 9216, found 67036"},
      {"vlan = 4095", "2: device.vlan: expected an integer from 1 to 4094"},
      {"mac = '01:00:5e:00:00:01'", "2: device.mac: expected a unicast MAC"},
      {"addresses = '192.0.2.1/24'", "2: device.addresses: expected a list"},
      {"addresses = [\n'192.0.2.1']", "3: device.addresses: expected an address and prefix"},
      {"addresses = ['::ffff:192.0.2.1/24']", "2: device.addresses: expected an address and"},
      {"addresses = ['192.0.2.1/33']",
       "2: device.addresses: expected a prefix length from 0 to 32"},
      {"addresses = ['192.0.2.1/']", "2: device.addresses: expected a prefix length"},
      {"addresses = ['ff02::1/64']", "2: device.addresses: expected a unicast address"},
      {"addresses = ['::2/64', '0::2/8']", "2: device.addresses: ::2 is listed twice"},
      {"interface = 'missing'", "2: device.interface: interface 'missing' does not exist"},
      {"interface = 'tiny'", "2: device.interface: interface 'tiny' has MTU 500"},
      {"interface = 'crowded'", "2: device.interface: interface 'crowded' has more than 31"},
      {"interface = 'eth0'\nmtu = 1501", "3: device.mtu: expected an integer from 576 to 1500"},
      {"interface = 'eth0'\nmac = '02:00:00:00:00:01'", "3: device.mac: a device on an interface"},
      {"interface = 'eth0'\nvlan = 5", "3: device.vlan: a VLAN needs addresses"},
      {"administrator = '192.0.2.1/24'", "2: device.administrator: expected a unicast address"},
      {"administrator = '239.1.2.3'", "2: device.administrator: expected a unicast address"},
      {"administrator = '::'", "2: device.administrator: expected a unicast address"},
      {"administrator = '192.0.2.1'", "2: device.administrator: urnic0 has no IPv4 address"},
      {"addresses = ['192.0.2.1/24']\nadministrator = '2001:db8::1'",
       "3: device.administrator: urnic0 has no IPv6 address"},
      {"netdev = '..'", "2: device.netdev: expected an interface name"},
      {"netdev = 'a/b'", "2: device.netdev: expected an interface name"},
      {"netdev = 'sixteen-letters-'", "2: device.netdev: expected an interface name of up to 15"},
      {"interface = 'eth0'\nnetdev = 'eth0'", "3: device.netdev: a device on an interface"},
      {"broadcast = 1", "2: device.broadcast: expected a table"},
      {"broadcast.sl = 1", "2: device.broadcast.sl: unknown key"},
      {"broadcast.service_level = 16", "2: device.broadcast.service_level: expected an integer"},
      {"broadcast.flow_label = 0x100000", "2: device.broadcast.flow_label: expected an integer"},
      {"broadcast.hop_limit = 0", "2: device.broadcast.hop_limit: expected an integer from 1"},
      {"broadcast.traffic_class = 256", "2: device.broadcast.traffic_class: expected an integer"},
      {"broadcast.packet_lifetime = 32", "2: device.broadcast.packet_lifetime: expected an"},
      {"broadcast.mtu = 1500",
       "2: device.broadcast.mtu: expected one of 256, 512, 1024, 2048, 4096 (bytes), found 1500"},
      {"broadcast.rate = 2", "2: device.broadcast.rate: expected one of 2.5, 5, 10, 14"},
      {"broadcast.rate = '25'", "2: device.broadcast.rate: expected one of"},
  };
  for (const auto& row : cases) {
    EXPECT_THAT(error_from([&] { device_with(row.first); }), StartsWith("a.toml:" + row.second));
  }
}

TEST(Config, OffloadsAreOnUnlessTheKeyIsFalse) {
  for (const auto& [line, is_on] : {std::pair{"", true}, std::pair{"offloads = true", true},
                                    std::pair{"offloads = false", false}}) {
    const Config config = parse(std::string("[[device]]\n") + line);
    EXPECT_EQ(config.dataplane.devices.at(0).offloads, is_on) << line;
    EXPECT_THAT(list_config(config),
                testing::HasSubstr(is_on ? "\noffloads = true\n" : "\noffloads = false\n"));
  }
}

TEST(Config, ABooleanHasOnlyTomlsTwoSpellings) {
  const std::pair<std::string, std::string> cases[] = {
      {"'false'", R"(expected true or false, found "false"; remove the quotes)"},
      {"'no'", R"(expected true or false, found "no")"},
      {"0", "expected true or false, found 0"},
      {"[false]", "expected true or false"},
      // These are not TOML, so the parser refuses them.
      {"no", ""},
      {"False", ""}};
  for (const auto& row : cases) {
    const std::string error = error_from([&] { parse("[[device]]\noffloads = " + row.first); });
    EXPECT_THAT(error, testing::StartsWith("a.toml:2"));
    EXPECT_THAT(error, testing::HasSubstr(row.second));
  }
}

TEST(Config, ErrorsEndWithTheNearestRightKeyOrValue) {
  const std::pair<std::string, std::string> cases[] = {
      {"[[device]]\nMTU = 1500", "a.toml:2: device.MTU: unknown key; the nearest is device.mtu"},
      {"[[device]]\nneighbors = []", "the nearest is device.neighbours"},
      {"[[devices]]", "a.toml:1: devices: unknown key; the nearest is device"},
      {"[congestion]", "the nearest is device.congestion"},
      {"mtu = 1500", "the nearest is device.mtu, which goes under [[device]]"},
      {"[[device]]\nlcores = 2", "the nearest is dataplane.lcores, which goes under [dataplane]"},
      {"[[device]]\nlog_level = 'off'",
       "the nearest is log_level, which goes above the first table"},
      {"'dataplane.lcores' = 2",
       "a.toml:1: \"dataplane.lcores\": unknown key; the nearest is "
       "dataplane.lcores, which goes under [dataplane]"},
      {"[[device]]\nroutes = [{too = '::/0'}]", "unknown key \"too\"; the nearest is to"},
      {"log_level = 'warning'", "found \"warning\"; the nearest is \"warn\""},
      {"[[device]]\nmtu = 15000",
       "a.toml:2: device.mtu: expected an integer from 576 to 9216, "
       "found 15000; the nearest is 9216"},
      {"[[device]]\ninterface = 'eth0'\nmtu = 15000", "the nearest is 1500"},
      {"[[device]]\nmtu = 1500.0", "found 1500.0; the nearest is 1500"},
      {"[[device]]\nmtu = '1500'", "found \"1500\"; remove the quotes"},
      {"[[device]]\ncongestion.line_rate = nan", "found nan"},
      {"[[device]]\nbroadcast.mtu = 1500", "the nearest is 1024"},
      {"[[device]]\nbroadcast.rate = inf", "the nearest is 1200"},
  };
  for (const auto& row : cases) {
    EXPECT_THAT(error_from([&] { parse(row.first); }), testing::EndsWith(row.second));
  }
}

TEST(Config, AKeyWithAnyNumberOfPartsIsRefused) {
  const auto repeated = [](std::string_view part) {
    std::string key;
    for (int count = 0; count < 200'000; ++count) key += part;
    return key + "a";
  };
  const std::string plain = repeated("a.");
  for (const std::string& line :
       {plain + " = 1", "[" + plain + "]", "[[" + plain + "]]", "a = {" + plain + " = 1}",
        repeated("'='.") + " = 1", repeated(R"("\",#".)") + " = 1",
        "a = ['''x'''', {" + plain + " = 1}]", R"(a = ["""\"""#""", {)" + plain + " = 1}]"}) {
    EXPECT_THAT(error_from([&] { parse("# it's\n" + line); }),
                StartsWith("a.toml:2: a key has more than 16 dotted parts"))
        << line.substr(0, 40);
  }
}

TEST(Config, DotsInCommentsAndStringsAreNotPartsOfAKey) {
  const std::string dots(40, '.');
  for (const char* quote : {"'", "\"", "'''", R"(""")"}) {
    EXPECT_EQ(parse(fmt::format("#{0}\nsocket = {1}{0}{1}\n[[device]]", dots, quote)).socket, dots);
  }
}

TEST(Config, TwoDevicesCannotShareAnIdentity) {
  for (const std::string line : {"name = 'a'", "interface = 'eth0'", "mac = '02:00:00:00:00:01'",
                                 "addresses = ['192.0.2.1/24']"}) {
    const std::string error =
        error_from([&] { parse(fmt::format("[[device]]\n{0}\n[[device]]\n{0}", line)); });
    EXPECT_THAT(error, StartsWith("a.toml:4: device." + line.substr(0, line.find(' '))));
    EXPECT_THAT(error, HasSubstr("is taken by the earlier device"));
  }
}

TEST(Config, UnreadableFilesAreNamed) {
  EXPECT_THAT(error_from([] { load_config("/nonexistent.toml"); }),
              HasSubstr("/nonexistent.toml: No such file"));
  EXPECT_THAT(error_from([] { load_config("/"); }), HasSubstr("Is a directory"));
  EXPECT_THAT(error_from([] { load_config("/dev/zero"); }), HasSubstr("over the limit"));
}

TEST(HostInterface, RefusesInterfacesThatCannotCarryRoce) {
  EXPECT_THAT(error_from([] { read_host_interface("lo"); }), HasSubstr("'lo' is not Ethernet"));
  EXPECT_THAT(error_from([] { read_host_interface("no-such"); }), HasSubstr("does not exist"));
}

}  // namespace
}  // namespace urnic::config
