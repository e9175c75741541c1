#include "ctrl/verbs/liveness_word.h"

#include <spdlog/spdlog.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace urnic::ctrl {

LivenessWord::LivenessWord(std::atomic<uint32_t>& word) : word_(word) {
  word_ = ::gettid();
  head_.list.next = &entry_;
  head_.futex_offset = reinterpret_cast<intptr_t>(&word_) - reinterpret_cast<intptr_t>(&entry_);
  entry_.next = &head_.list;
  size_t size = 0;
  if (::syscall(SYS_get_robust_list, 0, &displaced_, &size) != 0 ||
      ::syscall(SYS_set_robust_list, &head_, sizeof(head_)) != 0) {
    static std::atomic_flag has_warned;
    if (has_warned.test_and_set()) return;
    spdlog::warn(
        "programs that only poll will not notice if urnicd is killed; allow it the system calls "
        "get_robust_list and set_robust_list");
  }
}

LivenessWord::~LivenessWord() {
  word_ = FUTEX_OWNER_DIED;
  if (displaced_ != nullptr) ::syscall(SYS_set_robust_list, displaced_, sizeof(*displaced_));
}

}  // namespace urnic::ctrl
