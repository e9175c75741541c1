// When a thread that polls in vain yields or naps, in virtual time.

#include "provider/datapath/spin.h"

#include <gtest/gtest.h>

#include <set>
#include <vector>

namespace urnic::provider {
namespace {

using namespace std::chrono_literals;
using abi::Contention;

/// A thread that polls its CQs in turn, and to which nothing ever comes.
struct Poller {
  using Time = Spin::Time;

  void poll_for(Time length) {
    for (const Time end = now + length; now < end;) poll();
  }

  void poll() {
    const char* cq = &cqs[polls++ % cqs.size()];
    now += gap;
    switch (spin.after_empty_poll(cq, contention, [&] { return now; })) {
      case Spin::Step::kGoOn: break;
      case Spin::Step::kYield:
        ++yields;
        spin.note_yield(now += yield_length, [&](Time) { return work_keeps_flowing; });
        break;
      case Spin::Step::kAnnounceNap:
        announced.insert(cq);
        polls_at_announcement = polls;
        break;
      case Spin::Step::kNap: nap(); break;
    }
  }

  void nap() {
    EXPECT_EQ(std::exchange(announced, {}).size(), cqs.size());
    EXPECT_EQ(spin.lap_size(), cqs.size());
    EXPECT_GE(polls - polls_at_announcement, cqs.size()) << "the program's loop must run again";
    ++naps;
    now += nap_length;
    if (nap_length == Spin::kLongestNap) spin.note_nap_ran_out();
  }

  std::vector<char> cqs{0};
  Contention contention = Contention::kNap;
  Time gap = 50ns;
  Time yield_length = 4ms;
  Time nap_length = 100us;
  bool work_keeps_flowing = false;

  Spin spin;
  Time now = 1h;
  std::set<const char*> announced;
  size_t polls = 0;
  size_t polls_at_announcement = 0;
  int yields = 0;
  int naps = 0;
};

TEST(Spinning, YieldsOnceInEachLapAmongThreadsThatYieldBack) {
  Poller poller{.cqs = std::vector<char>(4), .contention = Contention::kYield, .yield_length = 9us};
  poller.poll_for(10ms);
  EXPECT_EQ(poller.yields, poller.polls / 4 - 1);
  EXPECT_EQ(poller.naps, 0);
}

TEST(Spinning, NapsOnAllOfItsCqsBesideAThreadThatKeepsTheCore) {
  for (const Contention contention : {Contention::kYield, Contention::kNap}) {
    for (const size_t cqs : {1, 2, 8, 31}) {
      Poller poller{.cqs = std::vector<char>(cqs), .contention = contention};
      poller.poll_for(1s);
      EXPECT_GT(poller.naps * poller.nap_length, 900ms);
      EXPECT_LT(poller.yields * poller.yield_length, 50ms);
    }
  }
}

TEST(Spinning, TriesShortYieldsOnlyForAWhileIfTheLcoreHasLostTimeSlices) {
  Poller poller{.yield_length = 1us};
  poller.poll_for(100us);
  EXPECT_EQ(poller.naps, 0);
  poller.poll_for(200us);
  EXPECT_EQ(poller.naps, 1);
}

TEST(Spinning, DoesNotNapOnMoreCqsThanItCanWatch) {
  Poller many{.cqs = std::vector<char>(Spin::kMostCqsInLap + 1)};
  Poller on_old_kernel{.cqs = std::vector<char>(2)};
  on_old_kernel.spin.nap_on_one_cq_only();
  for (Poller* poller : {&many, &on_old_kernel}) {
    poller->poll_for(20ms);
    EXPECT_EQ(poller->naps, 0);
    EXPECT_GT(poller->yields, 0);
  }
}

TEST(Spinning, SpendsHalfOfItsTimeAwakeIfTheDaemonNeverEndsANap) {
  Poller poller{.gap = 500ns, .nap_length = Spin::kLongestNap};
  poller.poll_for(1s);
  EXPECT_NEAR(poller.naps, 500, 20);
}

TEST(Spinning, IsNotWhatAThreadDoesThatWorksBetweenPolls) {
  for (const size_t cqs : {1, 8}) {
    Poller poller{.cqs = std::vector<char>(cqs), .gap = 3us};
    poller.poll_for(1s);
    EXPECT_EQ(poller.naps, 0);
    EXPECT_GT(poller.yields, 0) << "it may only be slow";
    EXPECT_LT(poller.yields * poller.yield_length, 50ms);
  }
}

TEST(Spinning, IsNotWhatAThreadDoesThatDrainsItsCqs) {
  Poller poller{.cqs = std::vector<char>(2)};
  for (int event = 0; event < 1000; ++event) {
    poller.spin.note_progress();
    poller.poll();
    poller.poll();
  }
  EXPECT_EQ(poller.naps + poller.yields, 0);
}

TEST(Spinning, ALongYieldIsNoReasonToNapIfWorkKeptFlowing) {
  for (const bool keeps_flowing : {true, false}) {
    Poller poller{.contention = Contention::kYield, .work_keeps_flowing = keeps_flowing};
    poller.poll_for(100ms);
    EXPECT_NE(poller.yields, 0);
    EXPECT_EQ(poller.naps == 0, keeps_flowing);
  }
}

/// How long the ban lasts for a thread that keeps asking.
Spin::Time length_of(abi::YieldBan& ban, Spin::Time& now) {
  const Spin::Time start = now;
  while (ban.is_in_force(now += 10us)) continue;
  return now - start;
}

TEST(YieldBan, GrowsToALimitAndShrinksOnceYieldsHavePaid) {
  abi::YieldBan ban;
  Spin::Time now{};
  for (const auto expected : {1ms, 4ms, 16ms, 32ms, 32ms}) {
    ban.note_yield(1ms);
    EXPECT_EQ(length_of(ban, now), expected);
  }
  for (const auto& [turns, expected] : {std::pair(100, 32ms), std::pair(1000, 1ms)}) {
    for (int turn = 0; turn < turns; ++turn) ban.note_yield(3us);
    EXPECT_FALSE(ban.is_in_force(now));
    ban.note_yield(1ms);
    EXPECT_EQ(length_of(ban, now), expected);
  }
}

TEST(YieldBan, IsNotShrunkByYieldsThatOnlyUsedUpTheThreadsOwnShare) {
  abi::YieldBan ban;
  Spin::Time now{};
  ban.note_yield(1ms);
  for (int i = 0; i < 2000; ++i) ban.note_yield(500ns);
  ban.note_yield(1ms);
  EXPECT_EQ(length_of(ban, now), 4ms);
}

TEST(YieldBan, OutlastsAPauseInTheTraffic) {
  abi::YieldBan ban;
  ban.note_yield(1ms);
  EXPECT_TRUE(ban.is_in_force(1h));
}

}  // namespace
}  // namespace urnic::provider
