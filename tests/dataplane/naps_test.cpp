// How an lcore ends the naps of programs that poll.

#include <gtest/gtest.h>
#include <sys/syscall.h>

#include <thread>

#include "dataplane/lcore/doorbell_set.h"
#include "dataplane/lcore/reply_watch.h"

namespace urnic::dataplane {
namespace {

class Naps : public testing::Test {
 protected:
  Naps() { set_.add(doorbells_); }

  static std::shared_ptr<abi::Mapping> map_new_file(size_t bytes) {
    const abi::Fd file(::memfd_create("test", 0));
    EXPECT_EQ(::ftruncate(file.get(), static_cast<off_t>(bytes)), 0);
    return std::make_shared<abi::Mapping>(file, bytes);
  }
  static transport::Mapped<abi::CompletionRing> new_ring() {
    abi::CompletionRing ring(8);
    const auto memory = map_new_file(ring.bytes());
    ring.place_at(memory->bytes().data());
    return {ring, memory};
  }

  abi::NapWord& word() { return cq_.setup().memory.ring.record().nap_word; }
  void complete() {
    cq_.push({}, false);
    cq_.announce();
  }

  std::shared_ptr<abi::Mapping> page_ = map_new_file(sizeof(abi::DoorbellPage));
  Doorbells doorbells_{page_, *reinterpret_cast<abi::DoorbellPage*>(page_->bytes().data())};
  DoorbellSet set_;
  transport::CompletionQueue cq_{{new_ring()}};
  uint32_t slot_ = doorbells_.assign(&cq_);
};

TEST_F(Naps, ACompletionWakesEveryThreadOnItsCq) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([this, value = word().announce_nap()] {
      const timespec patience{.tv_sec = 20};
      // A thread that was not yet asleep finds that the value has changed.
      EXPECT_TRUE(::syscall(SYS_futex, &word(), FUTEX_WAIT, value, &patience) == 0 ||
                  errno == EAGAIN);
    });
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  complete();
  EXPECT_TRUE(set_.end_naps());
}

TEST_F(Naps, AWakeUpTakesBothNewsAndAnAnnouncement) {
  complete();
  EXPECT_FALSE(set_.end_naps());
  word().announce_nap();
  EXPECT_FALSE(set_.end_naps());
  complete();
  EXPECT_TRUE(set_.end_naps());
  complete();
  EXPECT_FALSE(set_.end_naps());
}

TEST_F(Naps, ALaterAnnouncementDoesNotReviveAnEndedNap) {
  const uint32_t first = word().announce_nap();
  complete();
  set_.end_naps();
  EXPECT_NE(word().announce_nap(), first);
}

TEST_F(Naps, AreEndedByTheLcoreThatTheQueuesHaveMovedTo) {
  DoorbellSet other;
  set_.remove(doorbells_);
  other.add(doorbells_);
  word().announce_nap();
  complete();
  EXPECT_FALSE(set_.end_naps());
  EXPECT_TRUE(other.end_naps());
}

TEST_F(Naps, ADestroyedCqIsLeftAlone) {
  word().announce_nap();
  complete();
  doorbells_.release(slot_);
  EXPECT_FALSE(set_.end_naps());
}

TEST(ReplyWatch, BecomesRareWhileNoReplyComesAndReturnsWithOne) {
  ReplyWatch watch;
  Time now = std::chrono::hours(1);
  const auto count_watches = [&](int naps, bool is_answered) {
    int watches = 0;
    while (naps-- != 0) {
      watch.note_nap_ended(now);
      if (watch.goes_on(now)) ++watches;
      if (is_answered) watch.note_post();
      EXPECT_FALSE(watch.goes_on(now += std::chrono::milliseconds(1)));
    }
    return watches;
  };
  EXPECT_LT(count_watches(200, false), 20);
  EXPECT_GT(count_watches(200, true), 180);
}

}  // namespace
}  // namespace urnic::dataplane
