// What `urnicd --check` prints loads to the same settings, and a release's files keep their
// meaning.
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "config/keys/keys.h"
#include "config_support.h"
#include "support/settings_text.h"

namespace urnic::config {
namespace {

const std::filesystem::path kCheckout = URNIC_CHECKOUT;

/// One assignment for each key, with a value that is not its default. Their order is a valid one.
const std::vector<std::string> kEveryKey{
    "socket=/run/a b.sock",
    "log_level=trace",
    "log_explanations=unseen",
    "dataplane.poll=never",
    "dataplane.dma=copy",
    "dataplane.lcores=2",
    "dataplane.cpu=5,3",
    "dataplane.huge_pages=always",
    "dataplane.telemetry=lab",
    "access.user=urnic",
    "access.owner=17",
    "access.group=rdma",
    "access.mode=0644",
    "access.operators=netadm",
    "access.operators_see_all=true",
    "device.urnic0.interface=eth0",
    "device.urnic0.addresses=192.0.2.9/24,2001:db8::9/64",
    "device.urnic0.vlan=7",
    "device.urnic0.priority=3",
    "device.urnic0.gateways=192.0.2.254,fe80::1",
    "device.urnic0.routes={to=10.0.0.0/8,via=192.0.2.7},{to=2001:db8:1::/48}",
    "device.urnic0.neighbours={address=192.0.2.2,mac=02:00:00:00:00:02}",
    "device.urnic0.administrator=fe80::2",
    "device.urnic1.dpdk=net_memif0,role=\"server\"\n",
    "device.urnic1.tap=tap0",
    "device.urnic1.mac=02:00:00:00:00:07",
    "device.urnic1.mtu=1400",
    "device.urnic1.name=second",
    "device.urnic2.vxlan={underlay=urnic0,vni=9,remotes=fe80::5}",
    "device.urnic2.verbs_name=mlx5_0",
    "device.urnic2.netdev=lab.0",
    "device.urnic2.socket=/run/third.sock",
    "device.dscp=26",
    "device.offloads=false",
    "device.part_id=4119",
    "device.flow_file=" + (kCheckout / "config/example.rules").string(),
    "device.flows+=priority=9 udp.dport=53 actions=tag:1,count",
    "device.congestion.algorithm=off",
    "device.congestion.line_rate=0.123456789012",
    "device.congestion.min_rate=0.001",
    "device.congestion.cnp_interval=4",
    "device.congestion.cnp_dscp=5",
    "device.broadcast.service_level=1",
    "device.broadcast.flow_label=2",
    "device.broadcast.hop_limit=3",
    "device.broadcast.traffic_class=4",
    "device.broadcast.mtu=512",
    "device.broadcast.rate=2.5",
    "device.broadcast.packet_lifetime=6"};
constexpr std::string_view kThreeDevices = "device = [{}, {}, {}]";

std::vector<std::filesystem::path> configurations_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(kCheckout / folder)) {
    const bool is_fabric = entry.path().filename().string().starts_with("fabric-");
    if (entry.path().extension() == ".toml" && !is_fabric) files.push_back(entry.path());
  }
  EXPECT_GE(files.size(), 6U);
  return files;
}

std::string settings_after_listing(const Config& config) {
  return test::settings_text(parse(list_config(config)));
}

TEST(ConfigListing, NamesEveryKeyWhetherItIsSetOrNot) {
  const std::string bare = list_config(parse("[[device]]"));
  const Config config = parse(kThreeDevices, kEveryKey);
  const std::string full = list_config(config);
  Draft draft;
  for (const Key& key : keys_of(draft)) {
    if (key.has_members()) continue;
    EXPECT_THAT(bare,
                testing::ContainsRegex(fmt::format("(^|\n)({0} =|# {0}:) [^\n]", key.last_part())));
    // A fabric allows only one lcore, so fabric_file_test.cpp lists it.
    if (key.name == "fabric") continue;
    EXPECT_THAT("\n" + full, testing::HasSubstr(fmt::format("\n{} = ", key.last_part())))
        << "add the key to kEveryKey";
  }
  EXPECT_EQ(settings_after_listing(config), test::settings_text(config));
}

RC_GTEST_PROP(ConfigListing, LoadsToTheSameSettings, ()) {
  Config config = parse(kThreeDevices);
  std::vector<std::string> assignments;
  for (int left = *rc::gen::inRange(1, 20); left > 0; --left) {
    assignments.push_back(*rc::gen::elementOf(kEveryKey));
    // Some keys need others, which may not have been drawn.
    if (error_from([&] { config = parse(kThreeDevices, assignments); }) != "no error") {
      assignments.pop_back();
    }
  }
  RC_ASSERT(settings_after_listing(config) == test::settings_text(config));
}

TEST(ConfigListing, OfEachExampleLoadsToTheSameSettings) {
  for (const std::filesystem::path& file : configurations_in("config")) {
    const Config config = parse_file(file);
    EXPECT_EQ(settings_after_listing(config), test::settings_text(config)) << file;
  }
}

TEST(ConfigListing, AnInterfaceWithNoAddressesOfItsOwnDiffersFromOneThatFollowsTheKernel) {
  const Config config = parse("[[device]]\ninterface = 'eth0'\naddresses = []");
  EXPECT_EQ(settings_after_listing(config), test::settings_text(config));
}

// Each NAME.settings is what the release's own reader made of NAME.toml.
TEST(ConfigOfARelease, KeepsItsMeaning) {
  for (std::filesystem::path file : configurations_in("tests/config/samples/release-f7aaf8e")) {
    Config config = parse_file(file);
    // No file sets these two keys, whose defaults have changed since.
    config.dataplane.dma = DmaMode::kCopy;
    for (DeviceSettings& device : config.dataplane.devices) device.part_id = 4119;
    EXPECT_EQ(test::settings_text(config), contents_of(file.replace_extension("settings"))) << file;
  }
}

}  // namespace
}  // namespace urnic::config
