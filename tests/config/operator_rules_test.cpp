#include "config/operator_rules.h"

#include <gmock/gmock.h>

#include <filesystem>

#include "config/config.h"
#include "steering/language/language.h"

namespace urnic::config {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

fs::path sample(const char* name) { return fs::path(URNIC_RULE_SAMPLES) / name; }

std::vector<std::string> texts_of(const OperatorRules& rules) {
  std::vector<std::string> texts;
  for (const steering::Rule& rule : rules.rules()) texts.push_back(to_string(rule));
  return texts;
}

auto parsing(const std::string& keys) {
  return [=] { parse_config("[[device]]\n" + keys, "a.toml"); };
}

TEST(OperatorRules, AConfigurationLoadsHoweverItWasSaved) {
  for (const char* name : {"plain.toml", "windows.toml"}) {
    EXPECT_THAT(texts_of(load_config(sample(name)).flows.at("urnic0")),
                ElementsAre("priority=1 vxlan.vni=42 inner.udp.dport=53 actions=tag:7,qp:0x12",
                            "priority=2 ipv4.src=10.1.0.0/16 bth actions=tag:9,roce",
                            "priority=0 tcp.dport=23 actions=drop"))
        << name;
  }
}

TEST(OperatorRules, ErrorsInAConfigurationNameTheLine) {
  const std::pair<std::string, std::string> rows[] = {
      {"flows = 'tcp actions=drop'", "a.toml:2: device.flows: expected a list"},
      {"flows = [1]", "a.toml:2: device.flows: expected a rule in quotes"},
      {"flows = [\n'tcp actions=drop',\n'vlan.id=x actions=drop']", "a.toml:4: vlan.id: expected"},
      {"flows = ['tcp actions=tag:1',\n'tcp actions=tag:2']", "a.toml:3: the rule at a.toml:2 has"},
      {"flow_file = '/nonexistent'", "a.toml:2: device.flow_file: cannot read the rule file"},
  };
  for (const auto& [keys, error] : rows) {
    EXPECT_THAT(parsing(keys), ThrowsMessage<abi::Error>(StartsWith(error)));
  }
}

TEST(OperatorRules, AFileThatIsNotUtf8IsRefused) {
  EXPECT_THAT([] { read_rule_file(sample("utf16.rules")); },
              ThrowsMessage<abi::Error>(HasSubstr("utf16.rules: it is UTF-16; save it as UTF-8")));
}

TEST(OperatorRules, AProgramsCountersAreNotAdopted) {
  EXPECT_EQ(parse_operator_rule("tcp actions=count:5,qp:17 # id 3 owner pid:9\n"),
            steering::parse_rule("tcp actions=qp:17"));
  OperatorRules rules;
  rules.add_file("tcp actions=count:5,qp:17", "a.rules");
  EXPECT_EQ(rules.rules().at(0).counters, 0);
}

std::string repeated_line(std::string_view line, size_t times) {
  std::string text;
  for (size_t i = 0; i < times; ++i) text.append(line).push_back('\n');
  return text;
}

TEST(OperatorRules, TooManyRulesAreRefusedBeforeAnyIsParsed) {
  constexpr size_t kMost = steering::FlowTable::kMaxRules;
  const std::string text = " # a comment\n\t\n" + repeated_line("nonsense", kMost);
  OperatorRules rules;
  const auto add_file = [&] { rules.add_file(text, "a.rules"); };
  EXPECT_THAT(add_file, ThrowsMessage<abi::Error>(StartsWith("a.rules:3: unknown field")));
  rules.add_rule("tcp actions=drop", "first");
  EXPECT_THAT(add_file,
              ThrowsMessage<abi::Error>(StartsWith(
                  "a.rules:131074: the flow table already has its limit of 131072 rules")));
}

TEST(OperatorRules, ASingleRulePastTheLimitIsRefusedUnparsed) {
  OperatorRules rules;
  rules.add_file(repeated_line("actions=drop", steering::FlowTable::kMaxRules), "a.rules");
  EXPECT_THAT([&] { rules.add_rule("nonsense", "last"); },
              ThrowsMessage<abi::Error>(StartsWith("last: the flow table already has its limit")));
}

TEST(OperatorRules, EachRuleKeepsThePlaceOfItsOwnSource) {
  OperatorRules rules;
  rules.add_file("udp actions=drop", "a.rules");
  rules.add_rule("tcp actions=tag:1", "single");
  rules.add_file("\ntcp actions=tag:2", "b.rules");
  EXPECT_THAT([&] { rules.check(); },
              ThrowsMessage<abi::Error>(StartsWith("b.rules:2: the rule at single has")));
}

}  // namespace
}  // namespace urnic::config
