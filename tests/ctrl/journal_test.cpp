#include "ctrl/journal.h"

#include <gtest/gtest.h>

namespace urnic::ctrl {
namespace {

TEST(Journal, AProgramsWordsCannotDriveTheTerminalOrForgeALine) {
  Journal journal(/*logs_only_unseen=*/true);
  journal.add({.kind = Journal::Kind::kRefusal, .text = "there is no device '\033[2J\n\x9b~'"});
  EXPECT_EQ(journal.after(0).at(0).text, "there is no device '?[2J??~'");
}

}  // namespace
}  // namespace urnic::ctrl
