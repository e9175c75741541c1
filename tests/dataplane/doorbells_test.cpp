// No post goes unnoticed as an lcore changes between doorbells and following a send queue.

#include "dataplane/lcore/doorbell_set.h"

#include <gtest/gtest.h>

#include <list>
#include <random>

namespace urnic::dataplane {
namespace {

std::shared_ptr<abi::Mapping> shared_memory(size_t bytes) {
  const abi::Fd file(::memfd_create("test", 0));
  EXPECT_EQ(::ftruncate(file.get(), static_cast<off_t>(bytes)), 0);
  return std::make_shared<abi::Mapping>(file, bytes);
}

/// A QP and the program's end of it. It stays in RESET, so that it has only counts and no entries.
struct Poster {
  Poster(transport::Engine& engine, Doorbells& doorbells) : doorbells(doorbells) {
    const auto memory = shared_memory(ring.bytes());
    ring.place_at(memory->bytes().data());
    qp.emplace(engine, transport::QueuePair::Setup{.send_memory = {ring, memory}});
    slot = doorbells.assign(&*qp);
  }
  ~Poster() { doorbells.release(slot); }

  /// True if it had to ring.
  bool post() {
    ++ring.record().posted;
    if (ring.record().wants_doorbell == 0) return false;
    std::ignore = doorbells.page().ring(slot);
    return true;
  }

  Doorbells& doorbells;
  abi::SendRing ring{{.max_send_wr = 8192}};
  std::optional<transport::QueuePair> qp;
  uint32_t slot;
};

class Following : public testing::Test {
 protected:
  /// One pass of an lcore. True if it gave a QP a turn.
  bool pass(bool polls = true) {
    doorbells_.answer(polls);
    if (!engine_.has_work()) return false;
    const std::array<uint8_t*, 1> unused{};
    transport::TxBatch batch(unused);
    while (engine_.has_work()) engine_.poll_transmit(batch);
    return true;
  }

  void ring_twice(Poster& poster, bool polls = true) {
    for (int i = 0; i < 2; ++i) EXPECT_TRUE(poster.post() && pass(polls));
  }

  transport::DeviceTables tables_{{}};
  transport::Engine engine_{{}, tables_};
  std::shared_ptr<abi::Mapping> page_ = shared_memory(sizeof(abi::DoorbellPage));
  Doorbells doorbells_{page_, *reinterpret_cast<abi::DoorbellPage*>(page_->bytes().data())};
  Poster first_{engine_, doorbells_};
  Poster second_{engine_, doorbells_};
};

TEST_F(Following, SparesTheDoorbellUntilTheLcoreSleeps) {
  ring_twice(first_);
  EXPECT_FALSE(first_.post());
  EXPECT_TRUE(pass());
  EXPECT_FALSE(pass());
  EXPECT_TRUE(doorbells_.announce_sleep());
  EXPECT_TRUE(first_.post());
}

TEST_F(Following, IsNotBegunByAnLcoreThatDoesNotPoll) {
  ring_twice(first_, false);
  EXPECT_TRUE(first_.post());
}

TEST_F(Following, KeepsTheLcoreAwakeForAPostThatSomethingElseHasSeen) {
  ring_twice(first_);
  first_.post();
  EXPECT_TRUE(first_.qp->send_queue().has(2));
  EXPECT_FALSE(doorbells_.announce_sleep());
  EXPECT_TRUE(pass());
}

TEST_F(Following, PassesToTheNextBusyQp) {
  ring_twice(first_);
  ring_twice(second_);
  EXPECT_TRUE(first_.post());
  EXPECT_FALSE(second_.post());
}

TEST_F(Following, EndsWithTheQp) {
  ring_twice(*std::make_unique<Poster>(engine_, doorbells_));
  EXPECT_FALSE(pass());
  EXPECT_TRUE(doorbells_.announce_sleep());
}

TEST_F(Following, LosesNoPostInAnyOrderOfEvents) {
  std::mt19937 random(1);
  bool is_owed = false;
  for (int step = 0; step < 8000; ++step) {
    const unsigned choice = random() % 8;
    if (choice < 3) {
      (choice == 0 ? second_ : first_).post();
      is_owed = true;
    } else if (choice == 3) {
      ASSERT_EQ(doorbells_.announce_sleep() && !engine_.has_work(), !is_owed) << step;
      doorbells_.page().announce_waking();
    } else {
      ASSERT_EQ(pass(choice != 4), std::exchange(is_owed, false)) << step;
    }
  }
}

/// Contexts with a QP each, of which an lcore parks the idle ones.
class Parking : public testing::Test {
 protected:
  struct Context {
    explicit Context(transport::Engine& engine) : poster(engine, doorbells) {}

    /// True if the program would have to write to the eventfd.
    bool post() {
      ++poster.ring.record().posted;
      return doorbells.page().ring(poster.slot);
    }

    std::shared_ptr<abi::Mapping> page = shared_memory(sizeof(abi::DoorbellPage));
    Doorbells doorbells{page, *reinterpret_cast<abi::DoorbellPage*>(page->bytes().data())};
    Poster poster;
  };

  void open(size_t count) {
    while (count-- != 0) set_.add(contexts_.emplace_back(engine_).doorbells);
  }
  bool pass_after_a_second() { return set_.answer(now_ += std::chrono::seconds(1), false); }

  transport::DeviceTables tables_{{}};
  transport::Engine engine_{{}, tables_};
  std::list<Context> contexts_;
  DoorbellSet set_;
  Time now_{};
};

TEST_F(Parking, SparesAFewContexts) {
  open(2);
  for (int i = 0; i < 3; ++i) pass_after_a_second();
  EXPECT_FALSE(contexts_.front().post());
  EXPECT_TRUE(pass_after_a_second());
}

TEST_F(Parking, LeavesTheBusyAndHasTheIdleAnnounceTheirNextPost) {
  open(20);
  Context& busy = contexts_.front();
  Context& idle = contexts_.back();
  for (int i = 0; i < 3; ++i) {
    EXPECT_FALSE(busy.post());
    EXPECT_TRUE(pass_after_a_second());
  }
  ASSERT_TRUE(set_.has_parked());
  EXPECT_TRUE(idle.post());
  EXPECT_FALSE(pass_after_a_second());
  set_.unpark(idle.doorbells);
  EXPECT_TRUE(pass_after_a_second());
}

TEST_F(Parking, LosesNoPostThatComesJustBeforeIt) {
  open(20);
  pass_after_a_second();
  EXPECT_FALSE(contexts_.back().post());
  EXPECT_TRUE(pass_after_a_second());
}

}  // namespace
}  // namespace urnic::dataplane
