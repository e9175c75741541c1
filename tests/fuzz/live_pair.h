// Two engines with a connected queue pair, whose programs do as the input says.
#pragma once

#include "fuzzer.h"
#include "transport/harness.h"

namespace urnic::fuzz {

class LivePair {
 public:
  static constexpr size_t kMemoryBytes = 8192;

  explicit LivePair(Input& input);

  test::Endpoint& end(bool second) { return second ? b_ : a_; }
  /// A program does one thing that the verbs allow, or time passes.
  void act();
  /// Returns the entry.
  wire::MutableBytes post_send(test::Endpoint& end);
  wire::MutableBytes post_receive(test::Endpoint& end);
  /// One burst, in which each RoCE frame is checked.
  std::vector<Data> transmit(bool from_second, size_t limit);
  /// Takes, as one burst, the frames that a device would give to its engine.
  void receive(bool at_second, const std::vector<Data>& frames);
  /// A burst each way.
  void exchange();
  void run_next_timer();

  /// Work requests sometimes use this key, which is not theirs.
  uint32_t foreign_key = 0;

 private:
  uint32_t make_key(test::Host& host);
  uint64_t make_address();
  std::vector<ibv_sge> make_list(test::Host& host);
  void change_state(test::Endpoint& end);
  void toggle_hold(bool second);
  void poll(test::Cq& cq);

  Input& input_;
  test::Options options_;
  test::Host first_{1, kMemoryBytes};
  test::Host second_{2, kMemoryBytes};
  test::Endpoint a_;
  test::Endpoint b_;

  struct Hold {
    std::shared_ptr<transport::MemoryHold> state = std::make_shared<transport::MemoryHold>();
    Data memory_at_start;
  };
  std::array<Hold, 2> holds_;
};

}  // namespace urnic::fuzz
