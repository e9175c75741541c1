#include "dataplane/events/event_pipe.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>

#include <csignal>
#include <optional>
#include <thread>
#include <vector>

namespace urnic::dataplane {
namespace {

using EventKeys = std::vector<std::pair<abi::Handle, uint32_t>>;

EventKeys drain(EventBacklog& backlog) {
  EventKeys keys;
  for (std::array<abi::Event, 7> room{}; !backlog.empty();) {
    const std::span<const abi::Event> events = backlog.peek(room);
    for (const abi::Event& event : events) keys.emplace_back(event.object, event.type);
    backlog.pop(events.size());
  }
  return keys;
}

TEST(EventBacklog, KeepsTheExactOrderWhileItIsShort) {
  EventBacklog backlog;
  EventKeys pushed;
  for (uint32_t run = 0; run < EventBacklog::kOrderedRuns; ++run) {
    pushed.insert(pushed.end(), 1 + run % 11, {run % 3, run % 2});
  }
  for (const auto& [object, type] : pushed) backlog.push({object, type});
  EXPECT_EQ(drain(backlog), pushed);
}

TEST(EventBacklog, CountsRepeatsAndKeepsTheLastStateLast) {
  constexpr int kFlaps = 50'000;
  EventBacklog backlog;
  for (int i = 0; i < kFlaps; ++i) {
    ASSERT_TRUE(backlog.push({0, IBV_EVENT_PORT_ERR}) && backlog.push({0, IBV_EVENT_PORT_ACTIVE}));
  }
  backlog.push({0, IBV_EVENT_PORT_ERR});
  EXPECT_EQ(backlog.runs(), EventBacklog::kOrderedRuns);
  const EventKeys keys = drain(backlog);
  const EventKeys::value_type down{0, IBV_EVENT_PORT_ERR};
  EXPECT_EQ(keys.size(), 2U * kFlaps + 1);
  EXPECT_EQ(std::ranges::count(keys, down), kFlaps + 1);
  EXPECT_EQ(keys.back(), down);
}

TEST(EventBacklog, ForgetsEveryEventOfOneObject) {
  EventBacklog backlog;
  for (uint32_t i = 0; i < 9; ++i) backlog.push({i % 3, i / 6});
  backlog.forget(1);
  EXPECT_EQ(drain(backlog), (EventKeys{{0, 0}, {2, 0}, {0, 0}, {2, 0}, {0, 1}, {2, 1}}));
}

TEST(EventBacklog, DropsTheOldestPastItsLimit) {
  EventBacklog backlog;
  for (uint32_t i = 0; i < EventBacklog::kMaxRuns; ++i) ASSERT_TRUE(backlog.push({i, 0}));
  EXPECT_FALSE(backlog.push({0, 1}));
  EXPECT_EQ(backlog.runs(), EventBacklog::kMaxRuns);
  std::array<abi::Event, 1> first{};
  EXPECT_EQ(backlog.peek(first).front().object, 1U);
}

class EventPipeTest : public testing::Test {
 protected:
  /// More than the pipe holds at its largest.
  static constexpr uint32_t kMany = abi::kMaxCqs + 20'000;

  /// Nothing at the end of the file.
  std::optional<abi::Event> next() {
    pollfd readable{read_end_.get(), POLLIN};
    if (::poll(&readable, 1, 30'000) != 1) throw std::runtime_error("no event came");
    abi::Event event{};
    if (::read(read_end_.get(), &event, sizeof(event)) != sizeof(event)) return std::nullopt;
    return event;
  }

  void post_many() {
    for (uint32_t i = 0; i < kMany; ++i) pipe_->post({i, 0});
  }

  std::unique_ptr<EventPipe> pipe_ = std::make_unique<EventPipe>();
  abi::Fd read_end_ = pipe_->take_read_end();
};

TEST_F(EventPipeTest, DeliversInOrderWhatDidNotFit) {
  post_many();
  for (uint32_t i = 0; i < kMany; ++i) {
    ASSERT_EQ(next().value().object, i);
    if (i == kMany / 2) pipe_->post({kMany, 0});
  }
  EXPECT_EQ(next().value().object, kMany);
}

TEST_F(EventPipeTest, KeepsEachThreadsOrderThroughAPipeThatStaysSmall) {
  constexpr uint32_t kThreads = 3;
  constexpr uint32_t kEach = 20'000;
  // The pipe tries to grow only once, so after that it can be made small for good.
  post_many();
  for (uint32_t i = 0; i < kMany; ++i) next();
  ASSERT_GT(::fcntl(read_end_.get(), F_SETPIPE_SZ, 1), 0);

  std::vector<std::jthread> threads;
  for (uint32_t thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([this, thread] {
      for (uint32_t i = 0; i < kEach; ++i) pipe_->post({i, thread});
    });
  }
  std::array<uint32_t, kThreads> expected{};
  for (uint32_t i = 0; i < kThreads * kEach; ++i) {
    const abi::Event event = next().value();
    ASSERT_EQ(event.object, expected.at(event.type)++);
  }
}

TEST_F(EventPipeTest, LeavesOutAForgottenObject) {
  post_many();
  pipe_->forget(kMany - 2);
  for (uint32_t i = 0; i < kMany - 2; ++i) next();
  EXPECT_EQ(next().value().object, kMany - 1);
}

TEST_F(EventPipeTest, EndsTheFileEvenWithABacklog) {
  post_many();
  pipe_.reset();
  uint32_t count = 0;
  while (const std::optional<abi::Event> event = next()) ASSERT_EQ(event->object, count++);
  EXPECT_GT(count, 0U);
}

TEST_F(EventPipeTest, ServesOthersAfterAReaderLeavesItsBacklog) {
  const auto before = std::signal(SIGPIPE, SIG_IGN);
  {
    EventPipe abandoned;
    for (uint32_t i = 0; i < kMany; ++i) abandoned.post({1, 0});
    abandoned.take_read_end();
    post_many();
    for (uint32_t i = 0; i < kMany; ++i) ASSERT_EQ(next().value().object, i);
  }
  std::signal(SIGPIPE, before);
}

}  // namespace
}  // namespace urnic::dataplane
