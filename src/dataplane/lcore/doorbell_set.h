// The doorbells that one lcore answers. A pass reads only those that have rung lately. The others
// are parked: their programs are told that the lcore is asleep, and so write to an eventfd as they
// next ring. The cost of a pass therefore follows the active contexts, and not the open ones.
#pragma once

#include <vector>

#include "dataplane/lcore/doorbells.h"
#include "dataplane/lcore/task.h"

namespace urnic::dataplane {

class DoorbellSet {
 public:
  void add(Doorbells& doorbells);
  void remove(Doorbells& doorbells);

  /// False if there was no post. `goes_on_polling` is for Doorbells::answer().
  bool answer(Time now, bool goes_on_polling);
  [[nodiscard]] bool has_parked() const { return active_.size() != all_.size(); }
  /// For doorbells whose eventfd has been written to.
  void unpark(Doorbells& doorbells);

  /// False if there has been a post, so that the lcore must stay awake.
  bool announce_sleep();
  void announce_waking();
  void announce_contention(abi::Contention contention);
  /// Wakes the threads that nap on a CQ with news. That takes at most one system call for each CQ.
  /// False if there was no nap to end.
  bool end_naps();

 private:
  struct Active {
    Doorbells* doorbells;
    bool has_rung;  ///< since the last review
  };

  void park_idle();

  std::vector<Doorbells*> all_;
  std::vector<Active> active_;
  Time next_review_{};
  abi::Contention contention_ = abi::Contention::kNone;
  transport::CompletionQueue::NewsList news_;
};

}  // namespace urnic::dataplane
