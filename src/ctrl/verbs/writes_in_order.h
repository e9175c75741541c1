// Under `--check=timing` a responder may keep back part of a WRITE (transport/check/late_write.h).
// A command that takes away the QP or the memory must first have those bytes land.
#pragma once

#include "ctrl/verbs/context_group.h"

namespace urnic::ctrl {

/// While this lives, nothing is kept back for the QPs and regions of the context with that check,
/// unless their memory is held or stalled. It is for the holder of the control lock.
class WritesInOrder {
 public:
  /// Does nothing if `check` is null, or reorders no writes.
  WritesInOrder(ContextGroup& group, std::shared_ptr<transport::ContextCheck> check) {
    if (!check || !check->reorders_writes()) return;
    check_ = std::move(check);
    check_->is_reordering_paused = true;
    group.land_late_writes(*check_);
  }
  WritesInOrder(const WritesInOrder&) = delete;
  WritesInOrder& operator=(const WritesInOrder&) = delete;
  ~WritesInOrder() {
    if (check_) check_->is_reordering_paused = false;
  }

 private:
  std::shared_ptr<transport::ContextCheck> check_;
};

}  // namespace urnic::ctrl
