#include "ctrl/explain/journal.h"

#include <gmock/gmock.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <sstream>

namespace urnic::ctrl {
namespace {

TEST(Journal, AProgramsWordsCannotDriveTheTerminalOrForgeALine) {
  Journal journal(config::LoggedExplanations::kUnseen);
  journal.add({.kind = Journal::Kind::kRefusal, .text = "there is no device '\033[2J\n\x9b~'"});
  EXPECT_EQ(journal.after(0).at(0).text, "there is no device '?[2J??~'");
}

TEST(Journal, RulesOnlyForTheProgramsOfOneRun) {
  using enum abi::Ruling;
  const transport::Recipient once{.verbosity = abi::Verbosity::kEachCauseOnce};
  const transport::Recipient everything{.verbosity = abi::Verbosity::kEverything};
  EXPECT_EQ(Journal(config::LoggedExplanations::kUnseen).rule_on({"a"}, once), kNone);
  EXPECT_EQ(Journal(config::LoggedExplanations::kOnly).rule_on({"a"}, everything), kWithhold);
  Journal journal(config::LoggedExplanations::kOnce);
  // A process that prints nothing does not use up the cause's one line.
  EXPECT_EQ(journal.rule_on({"a"}, {}), kWithhold);
  EXPECT_EQ(journal.rule_on({"a", abi::Weight::kMinor}, once), kWithhold);
  EXPECT_EQ(journal.rule_on({"a"}, once), kPrint);
  EXPECT_EQ(journal.rule_on({"a"}, once), kWithhold);
  EXPECT_EQ(journal.rule_on({"a", abi::Weight::kMinor}, everything), kPrint);
}

TEST(Journal, AFailingLoopDoesNotGrowTheLogFileWithoutEnd) {
  std::ostringstream file;
  const auto usual_logger = spdlog::default_logger();
  spdlog::set_default_logger(std::make_shared<spdlog::logger>(
      "file", std::make_shared<spdlog::sinks::ostream_sink_st>(file)));
  const transport::Recipient recipient{.verbosity = abi::Verbosity::kEachCauseOnce};
  Journal journal(config::LoggedExplanations::kOnly);
  for (int i = 0; i < 1200; ++i) {
    journal.rule_on({"refused " + std::to_string(i)}, recipient);
    journal.add(
        {.kind = Journal::Kind::kDrop, .device = "d", .recipient = recipient, .text = "lost"});
  }
  journal.rule_on({"another cause"}, recipient);
  journal.log_counts();
  spdlog::set_default_logger(usual_logger);

  const std::string text = file.str();
  EXPECT_EQ(std::ranges::count(text, '\n'), 1000 + 1000 + 1 + 2);
  EXPECT_THAT(text, testing::HasSubstr("another cause"));
  EXPECT_THAT(text, testing::HasSubstr("1200 times in all: refused 1199"));
  EXPECT_THAT(text, testing::HasSubstr("1200 times in all: d: lost"));
}

TEST(Causes, NumbersAndAddressesMakeNoDifference) {
  const std::pair<const char*, const char*> pairs[] = {
      {"urnic0: QP 0x11 SEND (wr_id 0x3) failed: lkey 0xab is wrong",
       "urnic1: QP 0x2f SEND (wr_id 0xffe0) failed: lkey 0x5d1e is wrong"},
      {"post_send 0x11: 111 inline bytes are too many",
       "post_send 0x1a: 9 inline bytes are too many"},
      {"rdma_cm: 127.9.4.2:7471 is in use", "rdma_cm: fd75:726e::1 is in use"},
      {"no route to fe80::: give up", "no route to ::ffff:10.0.0.1: give up"}};
  for (const auto& [one, other] : pairs) EXPECT_EQ(abi::cause_of(one), abi::cause_of(other));
}

TEST(Causes, WordsAndCodesDo) {
  const std::pair<const char*, const char*> pairs[] = {
      {"modify_qp 0x11 INIT->RTR: missing IBV_QP_AV",
       "modify_qp 0x11 INIT->RTR: missing IBV_QP_PORT"},
      {"post_send 0x11: the QP is in RESET", "post_recv 0x11: the QP is in RESET"},
      {"urnic0: the port is down", "urnic1: the port is down"},
      {"post_send 0x11: opcode 9 is not supported", "post_send 0x11: opcode 10 is not supported"},
      {"create_flow: comp_mask is 0x1; expected 0", "create_flow: comp_mask is 0x2; expected 0"},
      {"bits that are not supported: 0x4", "bits that are not supported: 0x8"}};
  for (const auto& [one, other] : pairs) EXPECT_NE(abi::cause_of(one), abi::cause_of(other));
}

TEST(Causes, AFullTallyHidesNoNewCauseAndStillCounts) {
  abi::CauseTally tally;
  for (size_t i = 0; i <= abi::CauseTally::kMaxCauses; ++i) {
    EXPECT_TRUE(tally.add("opcode " + std::to_string(i)));
  }
  EXPECT_TRUE(tally.add("opcode " + std::to_string(abi::CauseTally::kMaxCauses)));
  EXPECT_FALSE(tally.add("opcode 7"));
  EXPECT_THAT(tally.counts(), testing::ElementsAre("2 times in all: opcode 7"));
}

TEST(Causes, TheCountShowsTheLineThatWasNotPrinted) {
  abi::CauseTally tally;
  EXPECT_TRUE(tally.add("the message has 17 bytes"));
  EXPECT_FALSE(tally.add("the message has 99 bytes"));
  EXPECT_THAT(tally.counts(), testing::ElementsAre("2 times in all: the message has 99 bytes"));
}

TEST(Causes, OnlyTheLastWithheldOnesAreKept) {
  abi::WithheldLines withheld;
  for (int i = 0; i < 100; ++i) EXPECT_TRUE(withheld.add("opcode " + std::to_string(i)));
  EXPECT_FALSE(withheld.add("opcode 95"));
  ASSERT_EQ(withheld.lines().size(), abi::WithheldLines::kMaxCauses);
  EXPECT_THAT(withheld.lines().back(), testing::EndsWith("opcode 95"));
}

TEST(LineLimit, PassesABurstAndThenOneForEachInterval) {
  using namespace std::chrono_literals;
  LineLimit limit(3, 1s);
  const LineLimit::Clock::time_point start(1h);
  for (const bool passes : {true, true, true, false, false}) EXPECT_EQ(limit.admit(start), passes);
  EXPECT_EQ(limit.take_withheld(), 2);
  for (const bool passes : {true, false}) EXPECT_EQ(limit.admit(start + 1s), passes);
}

}  // namespace
}  // namespace urnic::ctrl
