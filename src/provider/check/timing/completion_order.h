// Under --check=timing, when and in which order a CQ's completions are handed out. Those of one QP
// keep their order.
#pragma once

#include <random>

#include "provider/verbs/cq.h"

namespace urnic::provider::check {

class CompletionOrder {
 public:
  explicit CompletionOrder(uint32_t seed) : random_(seed) {}

  /// Returns how many of the CQ's completions to hand out now, up to `wanted`, and puts those
  /// first. It needs the CQ's lock, and the CQ must not be empty.
  uint32_t choose(Cq& cq, uint32_t wanted);
  /// The program has been told that completions have come, so those in the CQ must not be delayed.
  void promise_completions() { has_new_promise_ = true; }

 private:
  void bring_forward(Cq& cq, uint32_t position);

  std::minstd_rand random_;
  uint32_t empty_polls_left_ = 1;
  bool has_new_promise_ = false;
  uint32_t promised_ = 0;  ///< how many of the oldest completions are neither delayed nor passed
};

}  // namespace urnic::provider::check
